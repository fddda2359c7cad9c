"""`text-generation-server download-weights`: fetches what a launch needs, so that it can run offline."""

import argparse
import logging
from typing import Any

from tgi_protocol import environment
from tgi_protocol.logs import log_as_shard
from tgi_protocol.settings import configure
from tgi_protocol.sizes import format_bytes

logger = logging.getLogger(__name__)

# The launcher's other variables, which a container may well have, play no part in a download.
_VARIABLES = (
    *("MODEL_ID", "REVISION", "TRUST_REMOTE_CODE", "HUGGINGFACE_HUB_CACHE", "WEIGHTS_CACHE_OVERRIDE"),
    *("JSON_OUTPUT", "LOG_LEVEL", *environment.HUB_TOKEN_NAMES),
)


def add_command(commands: Any) -> None:
    summary = "fetch a model into the Hub cache, so that a launch needs no network"
    parser = commands.add_parser("download-weights", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("model_id", metavar="MODEL_ID", help="Hub id or local folder of the model")
    parser.add_argument("--revision", help="Hub branch, tag or commit")
    parser.add_argument(
        "--extension",
        choices=(".safetensors", ".bin"),
        default=".safetensors",
        help="the format to prefer (default: %(default)s)",
    )
    parser.add_argument(
        "--logger-level", dest="log_level", metavar="LEVEL", help="debug, info, warn or error"
    )
    for flag, text in (
        ("--json-output", "log JSON lines, in the form that TGI's launcher reads"),
        ("--trust-remote-code", "fetch the model's Python files too; they are not run"),
        ("--auto-convert", "no effect: pickled weights are served as they are"),
        ("--merge-lora", "no effect: an adapter is merged into its base as it loads"),
    ):
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    given = {name: str(value) for name, value in vars(flags).items() if value is not None}
    variables = {name: text for name, text in environment.variables().items() if name in _VARIABLES}
    log_as_shard(json_output=bool(flags.json_output))
    config = configure(argparse.Namespace(**given), variables)
    if flags.auto_convert is not None:
        logger.info("--auto-convert has no effect: pickled weights are served as they are.")
    environment.prepare_hub_client()
    from tgi_server.model.repository import PICKLE, SAFETENSORS, Repository

    repository = Repository(config)
    if flags.merge_lora:
        logger.info("--merge-lora has no effect: an adapter is merged into its base as it loads.")
    files = repository.weight_files(
        (PICKLE, SAFETENSORS) if flags.extension == ".bin" else (SAFETENSORS, PICKLE)
    )
    size = format_bytes(sum(path.stat().st_size for path in files.paths))
    logger.info("The weights of %s, %s, are in %s.", config.model_id, size, files.folder)
