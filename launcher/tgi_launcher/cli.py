"""The `text-generation-launcher` command."""

import argparse
import importlib.metadata
import logging
import platform
import sys
from typing import NoReturn

import psutil

from tgi_launcher import preflight
from tgi_launcher.supervisor import supervise
from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure, start_logging
from tgi_server.config.command_line import CommandParser
from tgi_server.config.config import Config
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.utils.memory import format_bytes
from tgi_server.utils.version import VERSION

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "huggingface-hub")
_ABOUT = """Serve a model over TGI's, OpenAI's and Anthropic's APIs. Only the model is required.

  %(prog)s HuggingFaceTB/SmolLM2-135M-Instruct --port 8080
  %(prog)s --config server.yaml

`text-generation-server plan` takes the same flags, and tells whether the model fits."""


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        """Raises the error, so that it is logged in one line like every other startup error."""
        raise ConfigError(f"The command line cannot be read: {message}. --help lists the flags.")


def main() -> None:
    # A blank key is usually a secret that failed to load, so it is refused rather than taken as no key.
    variables = environment.variables(keep_blank=("API_KEY", "API_KEYS_FILE"))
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
    parser = _Parser(prog="text-generation-launcher", usage="%(prog)s [MODEL] [FLAGS]", description=_ABOUT)
    parser.add_argument("--version", "-V", action="version", version=f"%(prog)s {VERSION}")
    add_flags(parser)
    if arguments and not arguments[0].startswith("-"):  # as `vllm serve` takes the model
        arguments = ["--model", *arguments]
    return parser.parse_args(arguments)


def _log_environment(config: Config) -> None:
    """Logs what --env asks for. The engine adds the device, once it has opened it."""
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    logger.info("Versions: tgi-hpu %s, Python %s, %s", VERSION, platform.python_version(), libraries)
    memory = format_bytes(psutil.virtual_memory().total)
    logger.info("Host: %s, %s processors, %s", platform.platform(), psutil.cpu_count(), memory)
    logger.info("Settings: %r", config)
