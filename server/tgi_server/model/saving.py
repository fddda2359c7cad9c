"""Writes a checkpoint in transformers' layout, one shard at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from tgi_server.model.files.repository import QUANTIZATION_FILES, SMALL_FILES, TOKENIZER_FILES, Repository
from tgi_server.model.files.weight_files import INDEX_SUFFIX, SAFETENSORS
from tgi_server.protocol.adapters import CONFIG_NAME

_SHARD_BYTES = 2**31
# These describe how the source stored its weights, so they would be wrong for the copy.
_FILES_NOT_COPIED = ("config.json", CONFIG_NAME, *QUANTIZATION_FILES)
_KEYS_NOT_COPIED = ("transformers_weights", "compression_config")


def save_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes the tensors as safetensors shards with an index, keeping one shard in memory at a time."""
    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        name = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors makes the file private
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        shard[name], total = tensor.contiguous(), total + tensor.nbytes
        if total - written >= _SHARD_BYTES:
            flush()
            written = total
    if shard:
        flush()
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"{SAFETENSORS}{INDEX_SUFFIX}").write_text(json.dumps(index, indent=1))


def save_config_and_tokenizer(folder: Path, repository: Repository, config_json: dict[str, Any]) -> None:
    """Writes all files but the weights.

    config.json comes last, so that an unfinished folder is not mistaken for a model.
    """

    def files(source: Path, patterns: Iterable[str]) -> set[Path]:
        return {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}

    tokenizer_folder = repository.tokenizer_folder
    model_files = files(repository.folder, [*SMALL_FILES, "*.py"]) - files(repository.folder, TOKENIZER_FILES)
    tokenizer_files = files(tokenizer_folder, [*TOKENIZER_FILES, "tokenization*.py"])
    for source, paths in ((repository.folder, model_files), (tokenizer_folder, tokenizer_files)):
        for path in paths:
            if path.name not in _FILES_NOT_COPIED and not path.name.endswith(INDEX_SUFFIX):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    content = {key: value for key, value in config_json.items() if key not in _KEYS_NOT_COPIED}
    if isinstance(text_config := content.get("text_config"), dict):
        content["text_config"] = {
            key: text_config[key] for key in text_config if key != "quantization_config"
        }
    (folder / "config.json").write_text(json.dumps(content, indent=2))
