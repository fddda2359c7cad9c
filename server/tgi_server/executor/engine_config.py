"""Puts an engine together: first the plan, which needs no weights, and then the rest."""

import logging

from msgspec.structs import replace

from tgi_server.config import environment
from tgi_server.config.cards import visible_cards
from tgi_server.config.compatibility import refuse_settings, sharing_settings
from tgi_server.config.config import Config
from tgi_server.config.groups import STORED_QUANTIZATIONS
from tgi_server.config.parallel import SINGLE_RANK, ParallelLayout, RankInfo
from tgi_server.model.artifacts.opening import with_artifact
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.planner import make_plan
from tgi_server.planner.specs import ModelSpec
from tgi_server.planner.tuning.store import with_tuned_shapes
from tgi_server.platforms.hpu.optimum import choose_fallback
from tgi_server.platforms.selection import likely_device, prepare_device
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


def create_engine_config(
    config: Config, *, plan_only: bool = False, rank_info: RankInfo = SINGLE_RANK
) -> EngineConfig:
    """With `plan_only`, --device-memory stands for a card that need not be here."""
    if (mesh := ParallelLayout.of(config)) != rank_info.mesh:
        raise ConfigError(
            "--sharded, --num-shard and the parallel sizes cannot be honoured: this command runs one rank. "
            "Remove them, or use text-generation-launcher."
        )
    environment.prepare_hub_client()
    config = with_artifact(config)
    if stored_as := config.model.quantize if config.model.quantize in STORED_QUANTIZATIONS else None:
        config = config.with_settings(quantize=None)
    if _only_names_fp8_checkpoint(config, plan_only):
        logger.info(
            "--quantize fp8 only says how the checkpoint is stored: this device does not compute in FP8."
        )
        config = config.with_settings(quantize=None)
    cards = visible_cards(config, config.platform.device) if rank_info.local_count > 1 else []
    open_device = prepare_device(config, plan_only, rank_info)
    # These import torch, which must follow the device's preparation.
    from tgi_server.model.checkpoint import Checkpoint
    from tgi_server.model.lora.sources import plan_adapters
    from tgi_server.model.structure import inspect_model

    checkpoint = Checkpoint(config)
    if checkpoint.answers_questions:
        raise ConfigError(
            f"{config.model.model_id} finds answers in a text, and writes none: use tgi_server.LLM.answer."
        )
    if stored_as and stored_as != (checkpoint.scheme and checkpoint.scheme.method):
        refuse_settings({f"--quantize {stored_as}": True}, "the checkpoint is not stored so")
    structure = inspect_model(checkpoint, config, choose_fallback)
    spec = structure.spec
    if checkpoint.vision_config is not None:
        from tgi_server.model.vision.loading import vision_spec

        spec = replace(spec, vision=vision_spec(checkpoint.vision_config))
    check_model(config, spec)
    structure = structure._replace(
        spec=replace(spec, adapters=plan_adapters(config, spec, checkpoint.adapters))
    )
    device = open_device(structure.spec)
    device.spec = device.spec.with_cache(config.cache.kv_cache_dtype)
    if (share := config.platform.cuda_memory_fraction) < 1:
        logger.info("Planning for %g of the memory, as --cuda-memory-fraction asks.", share)
        device.spec = replace(device.spec, available_bytes=int(device.spec.available_bytes * share))
    if config.observability.env:
        logger.info("Hardware: %s", device.spec.name if plan_only else device.hardware())
    if mesh.size == 1:
        plan = make_plan(config, structure.spec, device.spec)
    else:
        from tgi_server.model.parallel.planning import plan_mesh, try_shard

        cards = [] if device.spec.name == "cpu" else cards
        plan = plan_mesh(config, structure, replace(device.spec, cards=tuple(cards)), rank_info)
        if mesh.tensor > 1:
            try_shard(checkpoint.model_config, config, structure, mesh.tensor)
    return EngineConfig(config, checkpoint, structure, device, with_tuned_shapes(plan, config))


def _only_names_fp8_checkpoint(config: Config, plan_only: bool) -> bool:
    """TGI's launcher adds --quantize fp8 for every FP8 checkpoint, whatever the device."""
    if config.model.quantize != "fp8" or likely_device(config, "cpu") == "hpu":
        return False
    if (
        plan_only and config.platform.device == "auto" and config.platform.device_memory is not None
    ):  # that plans for Gaudi
        return False
    from tgi_server.model.files.repository import Repository

    return Repository(config).is_stored_in_fp8


def check_model(config: Config, model: ModelSpec) -> None:
    if model.vision:
        refuse_settings(
            {"--fine-tuning": config.training.fine_tuning}, "a vision model cannot be trained here"
        )
    if model.uses_fallback:
        given = sharing_settings(config) | {
            "--speculate": config.scheduler.speculate,
            "--kv-cache-dtype": config.cache.kv_cache_dtype,
            "--prefill-buckets": config.buckets.prefill_buckets,
            "--decode-buckets": config.buckets.decode_buckets,
            "--minimal-buckets": config.buckets.minimal_buckets,
            "--execution compile": config.platform.execution == "compile",
            "QUANT_CONFIG": config.model.quant_config,
        }
        refuse_settings(given, f"the model runs on {model.runner_reason}")
