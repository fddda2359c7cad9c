"""The `text-generation-launcher` command."""

import argparse
import importlib.metadata
import logging
import platform
import re
import sys
from typing import NoReturn

import psutil

from tgi_launcher import preflight
from tgi_launcher.supervisor import supervise
from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure, start_logging
from tgi_server.config.config import Config
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.utils.memory import format_bytes
from tgi_server.utils.version import VERSION

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "huggingface-hub")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises the error, so that it is logged in one line like every other startup error."""
        raise ConfigError(f"The command line cannot be read: {message}. --help lists the flags.")


def main() -> None:
    # A blank key is usually a secret that failed to load, so it is refused rather than taken as no key.
    variables = environment.variables(keep_blank=("API_KEY",))
    start_logging(argparse.Namespace(json_output="--json-output" in sys.argv), variables)
    try:
        config = configure(read_flags(sys.argv[1:]), variables)
        if config.observability.env:
            _log_environment(config)
        preflight.check(config)
        sys.exit(supervise(config))
    except StartupError as error:
        logger.error("%s", error)
        sys.exit(EXPLAINED_FAILURE)
    except Exception:
        logger.exception("The launcher failed.")
        sys.exit(1)


def read_flags(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="text-generation-launcher", description="Serve a language model over TGI's and OpenAI's APIs."
    )
    parser.add_argument("--version", "-V", action="version", version=f"%(prog)s {VERSION}")
    add_flags(parser)
    flags, unknown = parser.parse_known_args(_with_our_spelling(arguments))
    if unknown:
        # Only the flags are quoted, because the word after a misspelt --api-key is the key.
        names = [match[0] for word in unknown if (match := re.match(r"--[\w-]+|-[a-zA-Z]$", word))]
        parser.error(f"there is no flag {' or '.join(names)}" if names else "it has a value with no flag")
    return flags


def _with_our_spelling(arguments: list[str]) -> list[str]:
    """Takes two habits of `vllm serve`: the model as the first word, and underscores in flags."""
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--model", *arguments]
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]


def _log_environment(config: Config) -> None:
    """Logs what --env asks for. The engine adds the device, once it has opened it."""
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    logger.info("Versions: tgi-hpu %s, Python %s, %s", VERSION, platform.python_version(), libraries)
    memory = format_bytes(psutil.virtual_memory().total)
    logger.info("Host: %s, %s processors, %s", platform.platform(), psutil.cpu_count(), memory)
    logger.info("Settings: %r", config)
