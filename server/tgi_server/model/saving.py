"""Writes a checkpoint in transformers' layout, a shard at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from tgi_server.model.repository import SAFETENSORS, SMALL_FILES, Repository

_SHARD_BYTES = 2**31
_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*tokens*.json",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
)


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
    (folder / f"{SAFETENSORS}.index.json").write_text(json.dumps(index, indent=1))


def save_description(folder: Path, repository: Repository, config_json: dict[str, Any]) -> None:
    """All but the weights. Without its config.json, which comes last, nothing takes a folder for a model."""

    def files(source: Path, patterns: Iterable[str]) -> set[Path]:
        return {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}

    own = files(repository.folder, [*SMALL_FILES, "*.py"]) - files(repository.folder, _TOKENIZER_FILES)
    for path in own | files(repository.tokenizer_folder, _TOKENIZER_FILES):
        if path.name not in ("config.json", "quantize_config.json") and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config_json, indent=2))
