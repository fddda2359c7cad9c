"""Starting from an artifact: its settings fill in for those that are not given, and its code is the cache."""

import contextlib
import logging
import os
import shutil
import tempfile
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import msgspec

from tgi_server.config.compile_cache import compile_cache
from tgi_server.config.config import Config, group_settings
from tgi_server.config.parallel import ParallelLayout
from tgi_server.model.artifacts.manifest import COMPILED, MODEL, Manifest, is_artifact, read_manifest, verify
from tgi_server.platforms.hpu.spec import GAUDI_SETTINGS
from tgi_server.platforms.selection import likely_device
from tgi_server.protocol.errors import StartupError
from tgi_server.utils.atomic_files import write_whole

logger = logging.getLogger(__name__)

# All that an artifact may set. Those of the last list depend on one another, and hold together or not at all.
SETTINGS = (
    *("rope_scaling", "rope_factor", "random_weights", "tokenizer_config_path"),
    *("lora_adapters", "max_loras", "max_lora_rank", "max_top_n_tokens"),
)
DEVICE_SETTINGS = (
    *("dtype", "quantize", "kv_cache_dtype", "execution", "disable_custom_kernels", "quant_config"),
    *("speculate", *GAUDI_SETTINGS),
)
PLANNED_LIMITS = (
    *("max_input_tokens", "max_total_tokens", "max_batch_prefill_tokens", "max_batch_total_tokens"),
    *("max_batch_size", "block_size"),
)
LIMITS = (
    *PLANNED_LIMITS,
    *("batch_bucket_size", "prefill_batch_bucket_size", "pad_sequence_to_multiple_of"),
    *("prefill_buckets", "decode_buckets", "minimal_buckets"),
)


def with_artifact(config: Config) -> Config:
    if not is_artifact(folder := Path(config.model.model_id).expanduser().absolute()):
        return config
    verify(folder, manifest := read_manifest(folder))
    given, mesh = config.shown(), ParallelLayout.of(config)
    stored = {
        name: _located(folder, name, manifest.settings[name])
        for name in SETTINGS
        if name in manifest.settings
    }
    if likely_device(config, manifest.device) != manifest.device:
        logger.info("The artifact was compiled for %s, so its plan and code are made anew.", manifest.device)
    else:
        stored |= _only(manifest.device_settings, DEVICE_SETTINGS) | {"device": manifest.device}
        as_stored = msgspec.json.decode(msgspec.json.encode(_only(given, LIMITS)))
        differs = any(value != manifest.limits.get(name) for name, value in as_stored.items())
        if differs or (mesh.tensor, mesh.pipeline) != manifest.replica:
            logger.info("The limits or the ranks are not the artifact's, so its plan is made anew.")
        else:
            stored |= _only(manifest.limits, LIMITS)
    try:
        typed = msgspec.convert(group_settings(stored | {"model_id": config.model.model_id}), Config)
    except msgspec.ValidationError as error:
        raise StartupError(f"The artifact {folder} has a setting that cannot be used: {error}.") from None
    filled = {name: typed.settings()[name] for name in stored if name not in given}
    if typed.sampling.max_top_n_tokens < config.sampling.max_top_n_tokens:
        filled.pop("max_top_n_tokens", None)  # the router, which reads no artifact, offers the default
    cache = _unpack_code(folder, manifest, compile_cache(config))
    if config.model.tokenizer_override is None:
        filled["tokenizer_override"] = _migrated_tokenizer(folder / MODEL, cache / "tokenizer")
    return config.with_settings(**filled, compile_cache=str(cache))


def _migrated_tokenizer(model: Path, target: Path) -> str | None:
    """Release 0.1.0 exported tokenizer files with their byte-order marks, which transformers rejects."""
    marked = (path.read_bytes().startswith(BOM_UTF8) for path in model.glob("*token*.json"))
    if not any(marked):
        return None
    target.mkdir(exist_ok=True)
    for path in model.iterdir():
        if path.is_file() and path.suffix != ".safetensors":
            write_whole(target / path.name, path.read_bytes().removeprefix(BOM_UTF8))
    return str(target)


def _only(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def _located(folder: Path, name: str, value: Any) -> Any:
    """Paths are stored as they are within the folder."""
    if name == "lora_adapters":
        return [entry.replace("=", f"={folder}{os.sep}", 1) for entry in value]
    return str(folder / value) if name == "tokenizer_config_path" else value


def _unpack_code(folder: Path, manifest: Manifest, cache: Path) -> Path:
    """Into a cache of its own: the artifact stays as it is, and its code reaches no other model.

    Each compiler keys its files by release and machine, so it finds what fits, and builds the rest beside it.
    """
    own = cache / "artifacts" / f"{manifest.crc32:08x}"
    if not own.is_dir():
        own.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=own.parent) as scratch:
            (draft := Path(scratch, COMPILED)).mkdir()
            for name in manifest.files:
                if name.startswith(f"{COMPILED}/"):
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder / name, Path(scratch, name))
            with contextlib.suppress(OSError):  # another rank was first
                draft.rename(own)
    return own
