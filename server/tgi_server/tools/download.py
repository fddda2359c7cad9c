"""`text-generation-server download-weights`: fetches what a launch needs, so that it can run offline."""

import argparse
import logging
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import configure
from tgi_server.config.config import Config
from tgi_server.config.logs import log_as_shard
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import StartupError, ValidationError
from tgi_server.utils.memory import format_bytes

logger = logging.getLogger(__name__)

# A container may also have the launcher's other variables, which must not affect a download.
_VARIABLES = (
    *("MODEL_ID", "REVISION", "TRUST_REMOTE_CODE", "HUGGINGFACE_HUB_CACHE", "WEIGHTS_CACHE_OVERRIDE"),
    *("JSON_OUTPUT", "LOG_LEVEL", *environment.HUB_TOKEN_NAMES),
)


def add_command(commands: Any) -> None:
    summary = "fetch a model into the Hub cache, so that a launch needs no network"
    parser = commands.add_parser("download-weights", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(
        "model_id", metavar="MODEL_ID", help="Hub id or local folder of a model or an adapter"
    )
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
        ("--merge-lora", "the adapter will be served as the model, so its base model must download too"),
    ):
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    arguments = {name: str(value) for name, value in vars(flags).items() if value is not None}
    variables = {name: text for name, text in environment.variables().items() if name in _VARIABLES}
    log_as_shard(json_output=bool(flags.json_output))
    config = configure(argparse.Namespace(**arguments), variables)
    if flags.auto_convert is not None:
        logger.info("--auto-convert has no effect: pickled weights are served as they are.")
    environment.prepare_hub_client()
    from tgi_server.model.files.weight_files import PICKLE, SAFETENSORS

    formats = (PICKLE, SAFETENSORS) if flags.extension == ".bin" else (SAFETENSORS, PICKLE)
    try:
        _download_model(config, formats)
    except StartupError as error:
        # TGI's launcher also runs this command for each of its --lora-adapters. Such an adapter is applied to
        # the served model, whichever base it names, and the REVISION that it inherits is that model's.
        if flags.merge_lora or not any(
            _download_adapter(config, revision)
            for revision in dict.fromkeys((config.model.revision, flags.revision))
        ):
            raise
        logger.info("The adapter %s is ready for --lora-adapters.", config.model.model_id)
        logger.info("It is not ready to be served as --model-id: %s", error)


def _download_model(config: Config, formats: tuple[str, ...]) -> None:
    from tgi_server.model.files.repository import Repository  # the Hub client must be prepared first
    from tgi_server.model.pooling.sentence_files import fetch_sentence_files

    files = (repository := Repository(config)).weight_files(formats)
    fetch_sentence_files(repository)
    size = format_bytes(sum(path.stat().st_size for path in files.paths))
    logger.info("The weights of %s, %s, are in %s.", config.model.model_id, size, files.folder)


def _download_adapter(config: Config, revision: str | None) -> bool:
    """Downloads the model id as a LoRA adapter. Returns False if it is not one."""
    from tgi_server.model.files.repository import adapter_folder

    try:
        AdapterFiles.read(adapter_folder(config, config.model.model_id, revision))
    except (StartupError, ValidationError):
        return False
    return True
