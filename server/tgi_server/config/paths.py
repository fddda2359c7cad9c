"""The paths that a launch uses: the cache of compiled code, and the engine's Unix socket."""

import atexit
import logging
import os
import shutil
import socket
import tempfile
from pathlib import Path

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.config.groups import ServerConfig

logger = logging.getLogger(__name__)

_MIN_FREE_BYTES = 32 * 2**20


def configured_cache(config: Config) -> Path:
    """Returns the folder that the settings name, whether or not it can be written."""
    folder = config.platform.compile_cache
    return Path(folder).expanduser().absolute() if folder else environment.default_cache_folder()


def compile_cache(config: Config) -> Path:
    """Returns the configured folder, or a temporary one if that is read-only or its disk is full."""
    folder = configured_cache(config)
    # Neither is an error: the image names a folder in /data, which may well be mounted read-only.
    if not make_writable(folder):
        logger.warning("%s cannot be written, so each start compiles anew. Set --compile-cache.", folder)
    elif shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
        logger.warning("The disk of %s is full, so each start compiles anew: free some space.", folder)
    else:
        return folder
    if scratch := environment.variables().get(environment.SCRATCH_NAME):
        return Path(scratch, "compiled")
    folder = Path(tempfile.mkdtemp(prefix="tgi-compiled-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def compiled_folder(config: Config, folder: Path) -> Path:
    """Returns one compiler's folder in the cache, after deleting it if --rebuild-compile-cache asks.

    The other compilers' folders and the tuned buckets are kept.
    """
    if config.platform.rebuild_compile_cache and folder.is_dir():
        logger.info("Discarding the compiled code in %s.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def make_writable(folder: Path) -> bool:
    """Creates the folder if it is missing, and returns whether it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


DEFAULT_PREFIX = ServerConfig().shard_uds_path


def socket_path(prefix: str) -> Path:
    """Returns the path of rank 0's socket."""
    return Path(f"{prefix}-0").expanduser().absolute()


def is_served(path: Path) -> bool:
    """Returns whether a process listens on the socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
    return True
