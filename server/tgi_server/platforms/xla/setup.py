"""Imports and configures JAX and torchax, or says what to install."""

import importlib
import importlib.util
import warnings
from pathlib import Path

from tgi_server.config.config import Config
from tgi_server.config.paths import compiled_folder
from tgi_server.protocol.errors import StartupError, missing_extra


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("jax", "torchax"))


def load(config: Config, cache: Path) -> None:
    if not is_installed():
        raise missing_extra("--device xla", "JAX and torchax", "xla")
    try:
        jax = importlib.import_module("jax")
        importlib.import_module("tgi_patches.torchax_loading").load_torchax()
        jax.config.update("jax_compilation_cache_dir", str(compiled_folder(config, cache / "xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # These caches are for GPUs. They put the folder's path in every key, so the cache could not move.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        warnings.filterwarnings("ignore", message="Explicitly requested dtype .*int64")  # 32 bits hold any id
        jax.devices()
    except Exception as error:
        raise StartupError(f"JAX or torchax does not load ({type(error).__name__}: {error}).") from None
