"""The flags of `text-generation-server quantize`, which are checked before torch is imported."""

import argparse
import importlib.util
import logging
from pathlib import Path
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import configure
from tgi_server.config.compatibility import refuse_settings
from tgi_server.protocol.errors import ConfigError, StartupError, missing_extra

logger = logging.getLogger(__name__)

_SCHEMES = ("W8A16", "W4A16", "W4A16_ASYM", "FP8_DYNAMIC")
_MODEL_FLAGS = ("model_id", "revision", "trust_remote_code", "log_level", "json_output")


def add_command(commands: Any) -> None:
    summary = "write a model as a compressed-tensors checkpoint, with round-to-nearest quantization"
    parser = commands.add_parser("quantize", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("model_id", metavar="MODEL_ID", help="Hub id or local folder of the model")
    parser.add_argument("folder", type=Path, metavar="OUTPUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--scheme",
        type=str.upper,
        choices=_SCHEMES,
        default=_SCHEMES[0],
        help="the compressed-tensors preset (default: %(default)s)",
    )
    text = "input channels that share a scale, or -1 for all (default: 128 for 4 bits, and otherwise all)"
    parser.add_argument("--groupsize", type=int, metavar="N", help=text)
    parser.add_argument("--revision", help="Hub branch, tag or commit")
    parser.add_argument(
        "--logger-level", dest="log_level", metavar="LEVEL", help="debug, info, warn or error"
    )
    for flag, text in (
        ("--trust-remote-code", "run the model's own code"),
        ("--json-output", "log JSON lines"),
    ):
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    for flag in ("--percdamp", "--upload-to-model-id"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    parser.add_argument("--act-order", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    arguments = {name: str(value) for name in _MODEL_FLAGS if (value := getattr(flags, name)) is not None}
    variable_names = ("HUGGINGFACE_HUB_CACHE", *environment.HUB_TOKEN_NAMES)
    variables = {name: text for name, text in environment.variables().items() if name in variable_names}
    config = configure(argparse.Namespace(**arguments), variables)
    gptq_flags = {"--percdamp": flags.percdamp, "--act-order": flags.act_order}
    refuse_settings(gptq_flags, "it is for GPTQ's calibration, which llm-compressor does and this does not")
    refuse_settings({"--upload-to-model-id": flags.upload_to_model_id}, "`hf upload` does that")
    if flags.groupsize is not None and (flags.groupsize < -1 or not flags.groupsize):
        raise ConfigError("--groupsize must be above 0, or -1.")
    if importlib.util.find_spec("compressed_tensors") is None:
        raise missing_extra("quantize", "compressed-tensors", "quantize")
    folder = flags.folder.expanduser()
    environment.prepare_hub_client()
    environment.export({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty: name a new folder, or remove that one.")
        from tgi_server.tools.quantize.writing import write_quantized

        count = write_quantized(config, folder, flags.scheme, flags.groupsize)
    except OSError as error:
        raise StartupError(f"The checkpoint cannot be written to {folder} ({error.strerror}).") from None
    logger.info("Wrote %s, with %d layers in %s.", folder, count, flags.scheme)
