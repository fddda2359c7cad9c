"""Works out the `ModelIdentity` of the model that an engine has loaded."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import file_record
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.files.repository import read_json
from tgi_server.protocol.model_identity import ModelIdentity

_TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
)
# These record how config.json was saved, and change no result.
_IGNORED_KEYS = ("transformers_version", "_name_or_path")
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def identify_model(engine_config: EngineConfig) -> ModelIdentity:
    """Digests every weight file, since sizes and dates can miss a change and differ between copies."""
    config, checkpoint = engine_config.config, engine_config.checkpoint
    tokenizer = {path for pattern in _TOKENIZER_FILES for path in checkpoint.tokenizer_folder.glob(pattern)}
    others = [checkpoint.folder / "generation_config.json"]
    if config.model.tokenizer_config_path is not None:
        others.append(Path(config.model.tokenizer_config_path).expanduser())
    overrides = filter(None, (config.model.chat_template, config.model.default_chat_template_kwargs))
    return ModelIdentity(
        commit=checkpoint.sha,
        weights=_digest(_checksums(_weight_paths(config, checkpoint)), _merged_version(checkpoint)),
        config=_config_digest(config, checkpoint),
        tokenizer=_digest(_checksums([*sorted(tokenizer), *others]), *overrides),
        dtype=engine_config.plan.device.dtype,
        quantize=config.model.quantize
        if config.model.quant_config is None
        else _describe_fp8(config.model.quant_config),
        kv_cache_dtype=config.cache.kv_cache_dtype,
        adapters={name: files.version() for name, files in checkpoint.adapters.items()},
    )


def fingerprint_model(engine_config: EngineConfig) -> str:
    """Tells whether two engines of one launch have the same model, at a cost that every start can bear.

    It reads only samples of large files, so it notices retrained weights, but may miss a few edited values.
    """
    return fingerprint_files(engine_config.config, engine_config.checkpoint)


def fingerprint_files(config: Config, checkpoint: Checkpoint, others: Iterable[Path] = ()) -> str:
    samples = list(map(_sample_checksum, [*_weight_paths(config, checkpoint), *others]))
    return _digest(samples, _merged_version(checkpoint), _config_digest(config, checkpoint))


def _weight_paths(config: Config, checkpoint: Checkpoint) -> list[Path]:
    return [] if config.model.random_weights else checkpoint.weight_files().paths


def _merged_version(checkpoint: Checkpoint) -> str | None:
    merged = checkpoint.merged_adapter
    return None if merged is None else merged.version()


def _config_digest(config: Config, checkpoint: Checkpoint) -> str:
    folder = checkpoint.folder
    described = read_json(folder / "config.json") | json.loads(config.model.config_override or "{}")
    return _digest(
        {key: value for key, value in described.items() if key not in _IGNORED_KEYS},
        read_json(folder / "quantize_config.json"),
        config.model.rope_scaling,
        config.model.rope_factor,
    )


def _sample_checksum(path: Path) -> tuple[int, int]:
    size, crc32 = path.stat().st_size, 0
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            crc32 = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), crc32)
    return size, crc32


def _describe_fp8(quant_config: str) -> str:
    return f"fp8 by QUANT_CONFIG {_digest(_checksums([Path(quant_config).expanduser()]))[:8]}"


def _checksums(paths: Iterable[Path]) -> list[tuple[int, int]]:
    with ThreadPoolExecutor() as pool:
        return [(each.size, each.crc32) for each in pool.map(file_record, filter(Path.is_file, paths))]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
