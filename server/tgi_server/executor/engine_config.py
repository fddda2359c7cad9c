"""Works out all that is known about an engine before its weights load: the device, the model and the plan.

The modules that import torch are imported inside the functions, as `prepare_device` must run before them.
"""

import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tgi_server.config import environment
from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import Config
from tgi_server.config.groups import STORED_QUANTIZATIONS
from tgi_server.config.parallel import SINGLE_RANK, ParallelLayout, RankInfo, visible_cards
from tgi_server.model.artifacts.opening import names_artifact, with_artifact
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.planner import DoesNotFitError, Plan, make_plan
from tgi_server.planner.specs import DeviceSpec, DraftSpec, ModelSpec
from tgi_server.planner.tuning import with_tuned_buckets
from tgi_server.platforms.cpu import host
from tgi_server.platforms.hpu.optimum import choose_fallback
from tgi_server.platforms.selection import likely_device, planned_device, prepare_device
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.pooling import PoolingTask
from tgi_server.utils.memory import format_bytes

if TYPE_CHECKING:
    from tgi_server.model.checkpoint import Checkpoint
    from tgi_server.model.structure import ModelStructure
    from tgi_server.platforms.interface import Device

logger = logging.getLogger(__name__)


def create_engine_config(
    config: Config,
    *,
    plan_only: bool = False,
    rank_info: RankInfo = SINGLE_RANK,
    dequantizes: bool = False,
    may_pool: bool = False,
) -> EngineConfig:
    """Chooses the device, inspects the model without its weights, and plans one rank's buckets and memory.

    With `plan_only`, --device-memory stands for a card that need not be present. With `dequantizes`, a
    quantized checkpoint loads as plain weights. Without `may_pool`, a pooling --model-id is refused, and
    --embedding-model and --reranker-model are not loaded.
    """
    if ParallelLayout.of(config) != rank_info.parallel:
        raise ConfigError(
            "--sharded, --num-shard and the parallel sizes cannot be honoured: this command runs one rank. "
            "Remove them."
        )
    environment.prepare_hub_client()
    config, claimed_format = _split_off_checkpoint_format(with_artifact(config), plan_only)
    # This comes first, as `prepare_device` may hide the other ranks' cards from this process.
    cards = visible_cards(config, config.platform.device) if rank_info.local_count > 1 else []
    open_device = prepare_device(config, plan_only, rank_info)

    from tgi_server.executor.pooling_config import plan_side_models, pooling_engine_config

    def open_for(model: ModelSpec) -> "Device":
        device = open_device(model)
        device.keep_codes(model)
        device.spec = _with_memory_settings(device.spec, config)
        if not plan_only or device.spec.computes_on_host:
            device.spec = _with_room_for_host_tier(device.spec, config, rank_info)
        if config.observability.env:
            logger.info("Hardware: %s", device.spec.name if plan_only else device.hardware())
        return device

    checkpoint = _open_checkpoint(config, claimed_format)
    if (task := _open_pooling_models(config, checkpoint, may_pool)) is not None:
        check_compatibility(config, open_device.name)
        return pooling_engine_config(config, checkpoint, task, open_for)
    structure = _inspect(checkpoint, config)
    if not dequantizes:
        structure = structure._replace(spec=_with_stored_format(checkpoint, config, structure.spec))
    check_compatibility(config, open_device.name, structure.spec)

    device = open_for(structure.spec)
    if config.scheduler.draft_model is not None:
        structure = _with_draft(config, checkpoint, structure, device, rank_info)
    pooling = plan_side_models(config, checkpoint.pooling_models, device)
    device.spec = replace(device.spec, pooling_bytes=sum(plan.total_bytes for plan in pooling))
    try:
        try:
            plan = _plan(config, checkpoint, structure, device.spec, rank_info, cards)
        except DoesNotFitError:
            if not (structure.spec.vision and checkpoint.tower and checkpoint.tower.is_optional):
                raise
            structure = structure._replace(spec=structure.spec.with_vision(None))
            plan = _plan(config, checkpoint, structure, device.spec, rank_info, cards)
            checkpoint.refuse_images("the vision encoder does not fit in memory: lower --max-image-tokens")
    except DoesNotFitError as error:
        from tgi_server.executor.refusal import with_remedies

        raise with_remedies(error, config, checkpoint.model_config, structure, device.spec) from None
    return EngineConfig(
        config, checkpoint, structure, device, with_tuned_buckets(replace(plan, pooling=pooling), config)
    )


def _split_off_checkpoint_format(config: Config, plan_only: bool) -> tuple[Config, str | None]:
    """Clears a --quantize that only says how the checkpoint is stored, and returns the format to verify."""
    if config.model.quantize in STORED_QUANTIZATIONS:
        return config.with_settings(quantize=None), config.model.quantize
    # TGI's launcher adds --quantize fp8 for every FP8 checkpoint, whatever the device.
    if config.model.quantize == "fp8":
        from tgi_server.model.files.repository import Repository

        device = planned_device(config, plan_only) or likely_device(config, "cpu")
        if device != "hpu" and Repository(config).is_stored_in_fp8:
            logger.info(
                "--quantize fp8 only says how the checkpoint is stored: this device does not compute in FP8."
            )
            return config.with_settings(quantize=None), None
    return config, None


def _open_checkpoint(config: Config, claimed_format: str | None) -> "Checkpoint":
    from tgi_server.model.checkpoint import Checkpoint

    checkpoint = Checkpoint(config)
    if claimed_format and claimed_format != (checkpoint.scheme and checkpoint.scheme.method):
        raise ConfigError(
            f"--quantize {claimed_format} cannot be honoured: the checkpoint is not stored so. Remove it."
        )
    return checkpoint


def _open_pooling_models(config: Config, checkpoint: "Checkpoint", may_pool: bool) -> PoolingTask | None:
    """Opens the pooling models beside --model-id, and returns its own task if it is one too."""
    from tgi_server.model.pooling.checkpoint import open_side_models
    from tgi_server.model.task_check import pooling_task

    if not may_pool:
        return None
    checkpoint.pooling_models = open_side_models(config)
    if config.pooling.model_task == "generate":
        return None
    found = pooling_task(checkpoint.full_config, checkpoint.folder)
    return found or ("embed" if config.pooling.model_task == "pooling" else None)


def _inspect(checkpoint: "Checkpoint", config: Config) -> "ModelStructure":
    """Returns the model's structure, with its vision encoder and its LoRA slots in the spec."""
    from tgi_server.model.lora.sources import plan_adapters
    from tgi_server.model.structure import inspect_model

    structure = inspect_model(checkpoint, config, choose_fallback)
    spec = structure.spec.with_adapters(plan_adapters(config, structure.spec, checkpoint.adapters))
    if names_artifact(config):  # without its stored limits, it has the default that it always had
        spec = replace(spec, long_context=None)
    if checkpoint.vision_config is not None:
        from tgi_server.model.vision.planning import with_vision

        spec = with_vision(checkpoint, config, structure._replace(spec=spec))
    return structure._replace(spec=spec)


def _with_stored_format(checkpoint: "Checkpoint", config: Config, spec: ModelSpec) -> ModelSpec:
    """Marks the layers that keep the checkpoint's codes. None does if the settings quantize them anew."""
    scheme = checkpoint.scheme
    if (
        scheme is None
        or config.model.quant_config
        or config.model.quantize not in (None, scheme.format.element)
    ):
        return spec
    if checkpoint.merged_adapter is not None:
        logger.warning(
            "The weights are dequantized as they load, so that the adapter can be merged into them. To keep "
            "them small, serve the base model with --lora-adapters."
        )
        return spec
    names = scheme.quantized_layers(linear.name for linear in spec.quantizable_linears if linear.in_layer)
    linears = tuple(replace(linear, is_stored_quantized=linear.name in names) for linear in spec.linears)
    return replace(spec, linears=linears, stored_format=scheme.format) if names else spec


def _with_draft(
    config: Config,
    checkpoint: "Checkpoint",
    structure: "ModelStructure",
    device: "Device",
    rank_info: RankInfo,
) -> "ModelStructure":
    """Opens --draft-model, and returns the structure with the draft's."""
    from tgi_server.model.draft.checkpoint import draft_errors
    from tgi_server.model.draft.opening import inspect_draft, open_draft
    from tgi_server.model.parallel.partition import draft_rank
    from tgi_server.model.parallel.planning import check_tensor_parallel

    with draft_errors(config):
        draft = checkpoint.draft = open_draft(config, checkpoint, structure)
        own = inspect_draft(draft, structure)
        own = own._replace(spec=_with_stored_format(draft, draft.config, own.spec))
        if (layout := draft_rank(own, rank_info).parallel).tensor > 1:
            check_tensor_parallel(draft.model_config, draft.config, own, layout)
        quantization = device.for_draft(draft.config, own.spec).spec.quantization
    name = str(config.scheduler.draft_model)
    spec = DraftSpec(name=name, model=own.spec, head=draft.head, quantization=quantization)
    return structure._replace(spec=replace(structure.spec, draft=spec), draft=own)


def _with_memory_settings(device: DeviceSpec, config: Config) -> DeviceSpec:
    """Applies --kv-cache-dtype and --cuda-memory-fraction, which mean the same on every device."""
    if (fraction := config.platform.cuda_memory_fraction) < 1:
        logger.info("Planning for %g of the memory, as --cuda-memory-fraction asks.", fraction)
        device = replace(device, available_bytes=int(device.available_bytes * fraction))
    return device.with_cache(config.cache.kv_cache_dtype)


def _with_room_for_host_tier(device: DeviceSpec, config: Config, rank_info: RankInfo) -> DeviceSpec:
    """Checks the host's room for --kv-offload-size, whose pages may be taken only as the tier fills."""
    if (size := config.cache.kv_offload_size) is None:
        return device
    share = size // (replica_size := rank_info.parallel.replica_size)
    # When one replica restarts, the others' tiers are no longer free.
    for ranks, room, label in (
        (min(replica_size, rank_info.local_count), host.free_memory(), "free"),
        (rank_info.local_count, host.total_memory(), "in all"),
    ):
        if ranks * share > room:
            raise ConfigError(
                f"--kv-offload-size needs {format_bytes(ranks * share)} on this host, which has "
                f"{format_bytes(room)} {label}. Lower it, or give the container more memory."
            )
        if device.computes_on_host and config.platform.device_memory is None:
            device = replace(device, available_bytes=min(device.available_bytes, room // ranks - share))
    return device


def _plan(
    config: Config,
    checkpoint: "Checkpoint",
    structure: "ModelStructure",
    device: DeviceSpec,
    rank_info: RankInfo,
    cards: list[str],
) -> Plan:
    if rank_info.parallel.size == 1:
        return make_plan(config, structure.spec, device)
    from tgi_server.model.parallel.planning import check_tensor_parallel, plan_ranks

    if device.name != "cpu":  # there, --device-ids names processors
        device = replace(device, cards=tuple(cards))
    plan = plan_ranks(config, structure, device, rank_info)
    if rank_info.parallel.tensor > 1:
        check_tensor_parallel(checkpoint.model_config, config, structure, rank_info.parallel)
    return plan
