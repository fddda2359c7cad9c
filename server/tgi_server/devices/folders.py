"""Where compiled code is kept."""

import logging
import os
import tempfile
from pathlib import Path

from tgi_protocol import environment
from tgi_protocol.config import Config

logger = logging.getLogger(__name__)


def configured_cache(config: Config) -> Path:
    given = config.compile_cache
    return Path(given).expanduser().absolute() if given else environment.default_cache_folder()


def compile_cache(config: Config) -> Path:
    folder = configured_cache(config)
    if make_writable(folder):
        return folder
    # Not an error: the image names a folder in /data, which may well be mounted read-only.
    logger.warning("%s cannot be written, so each start compiles anew. Set --compile-cache.", folder)
    return Path(tempfile.mkdtemp(prefix="tgi-compiled-"))


def make_writable(folder: Path) -> bool:
    """Creates the folder if it is missing, and says whether it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
