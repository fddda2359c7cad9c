"""What --env logs. The engine adds the device, once it has opened it."""

import importlib.metadata
import logging
import platform

import psutil

from tgi_server.config.config import Config
from tgi_server.utils.sizes import format_bytes
from tgi_server.utils.version import VERSION

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "huggingface-hub")


def log_surroundings(config: Config) -> None:
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    logger.info("Versions: tgi-hpu %s, Python %s, %s", VERSION, platform.python_version(), libraries)
    memory = format_bytes(psutil.virtual_memory().total)
    logger.info("Host: %s, %s processors, %s", platform.platform(), psutil.cpu_count(), memory)
    logger.info("Settings: %r", config)
