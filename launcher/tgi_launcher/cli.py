"""text-generation-launcher."""

import argparse
import logging
import sys

from tgi_launcher.supervisor import supervise
from tgi_protocol import VERSION, environment
from tgi_protocol.child import EXPLAINED_FAILURE
from tgi_protocol.errors import StartupError
from tgi_protocol.logs import configure_logging
from tgi_protocol.settings import add_flags, configure

logger = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="text-generation-launcher", description="Serve a language model over TGI's and OpenAI's APIs."
    )
    parser.add_argument("--version", "-V", action="version", version=f"%(prog)s {VERSION}")
    add_flags(parser)
    flags = parser.parse_args()
    configure_logging()
    try:
        config = configure(flags, environment.variables())
        sys.exit(supervise(config))
    except StartupError as error:
        logger.error("%s", error)
        sys.exit(EXPLAINED_FAILURE)
