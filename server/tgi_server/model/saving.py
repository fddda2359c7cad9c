"""Writes a checkpoint in transformers' layout, a shard at a time."""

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
# These describe the weights as the source stored them.
_FILES_NOT_COPIED = ("config.json", CONFIG_NAME, *QUANTIZATION_FILES)
_KEYS_NOT_COPIED = ("transformers_weights", "compression_config")


def save_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    places: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        name = f"model-{len(set(places.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        places.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        shard[name], total = tensor.contiguous(), total + tensor.nbytes
        if total - written >= _SHARD_BYTES:
            flush()
            written = total
    if shard:
        flush()
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / f"{SAFETENSORS}{INDEX_SUFFIX}").write_text(json.dumps(index, indent=1))


def save_description(folder: Path, repository: Repository, config_json: dict[str, Any]) -> None:
    """All but the weights. Without its config.json, which comes last, nothing takes a folder for a model."""

    def files(source: Path, patterns: Iterable[str]) -> set[Path]:
        return {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}

    tokenizer_folder = repository.tokenizer_folder
    own = files(repository.folder, [*SMALL_FILES, "*.py"]) - files(repository.folder, TOKENIZER_FILES)
    tokenizer = files(tokenizer_folder, [*TOKENIZER_FILES, "tokenization*.py"])
    for source, paths in ((repository.folder, own), (tokenizer_folder, tokenizer)):
        for path in paths:
            if path.name not in _FILES_NOT_COPIED and not path.name.endswith(INDEX_SUFFIX):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    described = {key: value for key, value in config_json.items() if key not in _KEYS_NOT_COPIED}
    if isinstance(text_config := described.get("text_config"), dict):
        described["text_config"] = {
            key: text_config[key] for key in text_config if key != "quantization_config"
        }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
