"""`text-generation-server measure`: writes the calibration statistics that QUANT_CONFIG needs for FP8."""

import argparse
import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure
from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.frontend.data_files.prompts_file import Prompt, read_prompts
from tgi_server.planner.limits import requested_context
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.calibration_prompts import tokenize_prompts

logger = logging.getLogger(__name__)

_PROGRESS_LINES = 10


def add_command(commands: Any) -> None:
    summary = "run typical prompts, and write the statistics that QUANT_CONFIG needs for FP8"
    parser = commands.add_parser("measure", help=summary, description=summary)
    parser.add_argument(
        "--prompts", type=Path, required=True, metavar="FILE", help="JSON Lines, ShareGPT, CSV or plain text"
    )
    add_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    config = configure(flags, environment.variables())
    measure(config, read_prompts(flags.prompts.expanduser()))


def measure(config: Config, prompts: list[Prompt]) -> None:
    """Runs `prompts` through the unquantized model, and saves the statistics where QUANT_CONFIG says."""
    if config.model.quant_config is None:
        raise ConfigError(
            "QUANT_CONFIG is not set: name the JSON file that the server will use. It says where the "
            'statistics go, as in {"mode": "QUANTIZE", "dump_stats_path": "./hqt_output/measure"}.'
        )
    engine_config = create_engine_config(_measurement_config(config), dequantizes=True)
    _, checkpoint, structure, device, plan = engine_config
    from tgi_server.model.calibration import run_prompt
    from tgi_server.model.loading import load_model

    calibrator = device.make_calibrator(config.model.quant_config, structure.spec)
    check_compatibility(config, device.spec.name, plan.model)
    # A chunk's attention holds all its scores at once, so the model's whole context would be too long.
    longest = min(
        plan.limits.max_total_tokens, requested_context(config, replace(plan.model, long_context=None))
    )
    chunks = tokenize_prompts(checkpoint.tokenizer(), prompts, longest)
    if (largest := max(map(max, chunks))) >= structure.spec.vocab_size:
        raise ConfigError(f"A prompt has token {largest}, which the model lacks: check its tokenizer.")
    logger.info("Loading the weights.")
    parts = load_model(engine_config, calibrator=calibrator)
    for done, token_ids in enumerate(chunks, 1):
        run_prompt(parts, structure.spec.cache_groups, device, token_ids)
        if done % max(len(chunks) // _PROGRESS_LINES, 1) == 0:
            logger.info("Measured %d/%d.", done, len(chunks))
    logger.info("Wrote the statistics of %d tokens to %s.", sum(map(len, chunks)), calibrator.save())


def _measurement_config(config: Config) -> Config:
    """Turns quantization and graphs off, since a replayed graph would not run the observers.

    The batch limits are dropped too, because there is no KV cache to fit.
    """
    return config.with_settings(
        quant_config=None,
        quantize=None,
        kv_cache_dtype=None,
        execution="eager",
        max_batch_prefill_tokens=None,
        max_batch_total_tokens=None,
        max_batch_size=1,
    )
