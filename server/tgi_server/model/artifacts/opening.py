"""Starts from an exported artifact, whose settings become the defaults and whose code becomes the cache."""

import contextlib
import logging
import os
import shutil
import tempfile
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import msgspec

from tgi_server.config.config import Config, group_settings, settings_tagged
from tgi_server.config.groups import BucketConfig, Tag
from tgi_server.config.parallel import ParallelLayout
from tgi_server.config.paths import compile_cache
from tgi_server.model.artifacts.manifest import COMPILED, MODEL, Manifest, is_artifact, read_manifest, verify
from tgi_server.platforms.selection import likely_device
from tgi_server.protocol.errors import StartupError
from tgi_server.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)

# The settings that an artifact stores, which are the only ones that it may set.
SETTINGS = settings_tagged(Tag.ARTIFACT_MODEL)
DEVICE_SETTINGS = settings_tagged(Tag.ARTIFACT_DEVICE)
LIMITS = settings_tagged(Tag.ARTIFACT_LIMIT)
# The plan gives these limits a value even if the user does not.
PLANNED_LIMITS = tuple(name for name in LIMITS if name not in BucketConfig.__struct_fields__)


def names_artifact(config: Config) -> bool:
    return is_artifact(Path(config.model.model_id).expanduser())


def with_artifact(config: Config) -> Config:
    """Returns the config with the artifact's settings filled in, if --model-id names an artifact."""
    if not names_artifact(config):
        return config
    folder = Path(config.model.model_id).expanduser().absolute()
    verify(folder, manifest := read_manifest(folder))
    explicit, layout = config.non_default_settings(), ParallelLayout.of(config)
    stored = {
        name: _with_absolute_paths(folder, name, manifest.settings[name])
        for name in SETTINGS
        if name in manifest.settings
    }
    if likely_device(config, manifest.device) != manifest.device:
        logger.info("The artifact was compiled for %s, so its plan and code are made anew.", manifest.device)
    else:
        stored |= _only(manifest.device_settings, DEVICE_SETTINGS) | {"device": manifest.device}
        as_stored = msgspec.json.decode(msgspec.json.encode(_only(explicit, LIMITS)))
        differs = any(value != manifest.limits.get(name) for name, value in as_stored.items())
        if differs or (layout.tensor, layout.pipeline) != manifest.replica:
            logger.info("The limits or the ranks are not the artifact's, so its plan is made anew.")
        else:
            stored |= _migrated_limits(manifest)
    try:
        typed = msgspec.convert(group_settings(stored | {"model_id": config.model.model_id}), Config)
    except msgspec.ValidationError as error:
        raise StartupError(f"The artifact {folder} has a setting that cannot be used: {error}.") from None
    filled = {name: typed.settings()[name] for name in stored if name not in explicit}
    if typed.sampling.max_top_n_tokens < config.sampling.max_top_n_tokens:
        filled.pop("max_top_n_tokens", None)  # the router, which reads no artifact, offers the default
    cache = _unpack_code(folder, manifest, compile_cache(config))
    if config.model.tokenizer_override is None:
        filled["tokenizer_override"] = _migrated_tokenizer(folder / MODEL, cache / "tokenizer")
    return config.with_settings(**filled, compile_cache=str(cache))


def _migrated_limits(manifest: Manifest) -> dict[str, Any]:
    """Returns the stored limits, but for a cache size that may have filled the memory without its scales."""
    limits = _only(manifest.limits, LIMITS)
    if manifest.device_settings.get("kv_cache_dtype") and not manifest.counts_cache_scales:
        logger.info("An 8-bit KV cache now has larger scales, so the artifact's cache is sized anew.")
        limits.pop("max_batch_total_tokens", None)
    return limits


def _migrated_tokenizer(model: Path, target: Path) -> str | None:
    """Returns a clean copy of a tokenizer whose files start with byte-order marks, or else None.

    Release 0.1.0 exported the marks, which transformers rejects.
    """
    marked = (path.read_bytes().startswith(BOM_UTF8) for path in model.glob("*token*.json"))
    if not any(marked):
        return None
    target.mkdir(exist_ok=True)
    for path in model.iterdir():
        if path.is_file() and path.suffix != ".safetensors":
            write_atomically(target / path.name, path.read_bytes().removeprefix(BOM_UTF8))
    return str(target)


def _only(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def _with_absolute_paths(folder: Path, name: str, value: Any) -> Any:
    """Resolves the paths in a stored setting, which are relative to the artifact's folder."""
    if name == "lora_adapters":
        return [entry.replace("=", f"={folder}{os.sep}", 1) for entry in value]
    return str(folder / value) if name == "tokenizer_config_path" else value


def _unpack_code(folder: Path, manifest: Manifest, cache: Path) -> Path:
    """Copies the compiled code to a cache for this artifact alone, and returns that cache.

    The artifact stays unchanged, and its code reaches no other model. Each compiler keys its files by release
    and machine, so it uses those that fit and builds the rest beside them.
    """
    target = cache / "artifacts" / f"{manifest.crc32:08x}"
    if not target.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            (staged := Path(scratch, COMPILED)).mkdir()
            for name in manifest.files:
                if name.startswith(f"{COMPILED}/"):
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder / name, Path(scratch, name))
            with contextlib.suppress(OSError):  # another rank was first
                staged.rename(target)
    return target
