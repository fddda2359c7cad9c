"""text-generation-launcher."""

import argparse
import logging
import re
import sys
from typing import NoReturn

from tgi_launcher import preflight
from tgi_launcher.supervisor import supervise
from tgi_launcher.surroundings import log_surroundings
from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure, start_logging
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.utils.version import VERSION

logger = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line in the log, like every other refusal."""
        raise ConfigError(f"The command line cannot be read: {message}. --help lists the flags.")


def main() -> None:
    # A blank key is usually a secret that failed to load, so it is refused rather than taken as no key.
    variables = environment.variables(keep_blank=("API_KEY",))
    start_logging(argparse.Namespace(json_output="--json-output" in sys.argv), variables)
    try:
        config = configure(read_flags(sys.argv[1:]), variables)
        if config.observability.env:
            log_surroundings(config)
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
    flags, strays = parser.parse_known_args(arguments)
    if strays:
        # Names alone: what follows a misspelt --api-key is the key.
        names = [match[0] for stray in strays if (match := re.match(r"--[\w-]+|-[a-zA-Z]$", stray))]
        parser.error(f"there is no flag {' or '.join(names)}" if names else "it has a value with no flag")
    return flags
