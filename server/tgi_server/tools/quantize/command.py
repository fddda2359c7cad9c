"""The flags of `text-generation-server quantize`, which are checked before torch is imported."""

import argparse
import importlib.util
import logging
from pathlib import Path
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import configure
from tgi_server.config.compatibility import refuse_settings
from tgi_server.frontend.data_files.prompts_file import read_prompts
from tgi_server.protocol.errors import ConfigError, StartupError, missing_extra

logger = logging.getLogger(__name__)

_SCHEMES = ("W8A16", "W4A16", "W4A16_ASYM", "FP8_DYNAMIC", "FP8")
_MODEL_FLAGS = ("model_id", "revision", "trust_remote_code", "log_level", "json_output")


def add_command(commands: Any) -> None:
    summary = "write a model as a compressed-tensors checkpoint, rounded or calibrated on prompts"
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
    text = "typical prompts, on which llm-compressor calibrates with GPTQ (default: round to the nearest)"
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=text)
    text = "with --prompts, GPTQ's dampening, as a fraction of the Hessian's mean diagonal (default: 0.01)"
    parser.add_argument("--percdamp", type=float, metavar="FRACTION", help=text)
    text = "with --prompts, quantize the inputs with the largest activations first (default: on)"
    parser.add_argument("--act-order", action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--revision", help="Hub branch, tag or commit")
    parser.add_argument(
        "--logger-level", dest="log_level", metavar="LEVEL", help="debug, info, warn or error"
    )
    for flag, text in (
        ("--trust-remote-code", "run the model's own code"),
        ("--json-output", "log JSON lines"),
    ):
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--upload-to-model-id", help=argparse.SUPPRESS)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    arguments = {name: str(value) for name in _MODEL_FLAGS if (value := getattr(flags, name)) is not None}
    variable_names = ("HUGGINGFACE_HUB_CACHE", *environment.HUB_TOKEN_NAMES)
    variables = {name: text for name, text in environment.variables().items() if name in variable_names}
    config = configure(argparse.Namespace(**arguments), variables)
    if flags.prompts is None:
        calibrated = {"--percdamp": flags.percdamp, "--act-order": flags.act_order}
        calibrated["--scheme FP8"] = flags.scheme == "FP8"
        refuse_settings(calibrated, "it needs a calibration, on a file of typical text in --prompts")
    if flags.percdamp is not None and not 0 < flags.percdamp <= 1:
        raise ConfigError("--percdamp must be above 0, and at most 1.")
    refuse_settings({"--upload-to-model-id": flags.upload_to_model_id}, "`hf upload` does that")
    if flags.groupsize is not None and (flags.groupsize < -1 or not flags.groupsize):
        raise ConfigError("--groupsize must be above 0, or -1.")
    prompts = None if flags.prompts is None else read_prompts(flags.prompts.expanduser())
    if prompts is not None and importlib.util.find_spec("llmcompressor") is None:
        raise missing_extra("quantize --prompts", "llm-compressor", "calibrate")
    if importlib.util.find_spec("compressed_tensors") is None:
        raise missing_extra("quantize", "compressed-tensors", "quantize")
    folder = flags.folder.expanduser()
    environment.prepare_hub_client()
    environment.export({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty: name a new folder, or remove that one.")
        from tgi_server.tools.quantize.writing import open_job, write_rounded

        job = open_job(config, flags.scheme, flags.groupsize)
        if prompts is None:
            count = write_rounded(job, folder)
        else:
            from tgi_server.tools.quantize.calibration import write_calibrated

            count = write_calibrated(job, folder, prompts, flags.percdamp, flags.act_order is not False)
    except OSError as error:
        raise StartupError(f"The checkpoint cannot be written to {folder} ({error.strerror}).") from None
    logger.info("Wrote %s, with %d layers in %s.", folder, count, flags.scheme)
