"""Makes the plan, or refuses one that does not fit in memory."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.planner.bucket_design import plan_buckets
from tgi_server.planner.buckets import Buckets, apply_manual_buckets
from tgi_server.planner.cost import CostModel, cost_model
from tgi_server.planner.host_tier import HostTier, plan_host_tier
from tgi_server.planner.limits import (
    Limits,
    ceil_div,
    derive_limits,
    min_cache_tokens,
    requested_batch_size,
    requested_context,
)
from tgi_server.planner.memory import MemoryPlan, cache_bytes_per_token, plan_memory
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError
from tgi_server.utils.memory import format_bytes

# A cache that is sized from free memory leaves 1/20 of the memory unused, because the estimate is not exact.
_RESERVE_DIVISOR = 20


class RankPlan(Struct, frozen=True):
    """The decoder layers that one rank holds, and its memory."""

    first_layer: int
    last_layer: int
    memory: MemoryPlan


class Plan(Struct, frozen=True, kw_only=True):
    """The limits, buckets, memory and parallelism of a server, all decided before the weights load."""

    model: ModelSpec
    device: DeviceSpec
    limits: Limits
    buckets: Buckets
    cost: CostModel  # the same on all of a replica's ranks, so that they warm up in one order
    memory: MemoryPlan  # for one rank, as `model` is
    parallel: ParallelLayout = ParallelLayout()
    ranks: tuple[RankPlan, ...] = ()  # one replica's ranks; empty if the server has a single rank
    pooling: tuple[PoolingPlan, ...] = ()  # they run on a replica's first rank
    host_tier: HostTier = HostTier()

    @property
    def generates(self) -> bool:
        """Whether the model generates text. If not, it is the first of `pooling`, and `buckets` is empty."""
        return self.model.runner != "pooling"


class DoesNotFitError(ConfigError):
    """The plan needs more memory than the device has."""


def make_plan(config: Config, model: ModelSpec, device: DeviceSpec) -> Plan:
    limits = plan_limits(config, model, device)
    memory = plan_memory(limits, model, device)
    cost = cost_model(model, device, limits, ParallelLayout.of(config).tensor)
    buckets = apply_manual_buckets(plan_buckets(config, cost, model.runner), config, limits)
    host_tier = plan_host_tier(config.cache.kv_offload_size, limits, [model], device)
    return Plan(
        model=model,
        device=device,
        limits=limits,
        buckets=buckets,
        cost=cost,
        memory=memory,
        host_tier=host_tier,
    )


def draft_plan(plan: Plan) -> Plan:
    """Returns the plan of the draft model, which has the target's limits and buckets."""
    model, device = plan.device.with_draft(plan.model)
    cost = cost_model(model, device, plan.limits, plan.parallel.tensor)
    memory = plan_memory(plan.limits, model, device)
    return replace(plan, model=model, device=device, cost=cost, memory=memory, host_tier=HostTier())


def make_pooling_only_plan(config: Config, plans: Sequence[PoolingPlan]) -> Plan:
    """Returns the plan of an engine whose own model is the first of these pooling models."""
    own, others = plans[0], sum(plan.total_bytes for plan in plans[1:])
    model, device = own.spec.model, own.device
    memory = MemoryPlan(
        weights=own.weight_bytes,
        workspace=own.workspace_bytes,
        pooling=others,
        runtime=device.runtime_bytes,
        total=own.total_bytes + others + device.runtime_bytes,
        available=device.available_bytes,
        **dict.fromkeys(("kv_cache", "graphs", "adapters", "training"), 0),
    )
    if not memory.fits:
        raise DoesNotFitError(
            f"The plan needs {format_bytes(memory.total)} (weights {format_bytes(memory.weights)}, workspace "
            f"{format_bytes(memory.workspace)}), and the {device.name} device has "
            f"{format_bytes(memory.available)}. A lower --max-input-tokens makes the workspace smaller."
        )
    step_tokens = max(own.step_tokens, own.max_tokens)
    limits = Limits(
        max_input_tokens=own.max_tokens,
        max_total_tokens=own.max_tokens,
        max_batch_prefill_tokens=step_tokens,
        max_batch_total_tokens=step_tokens,
        max_batch_size=own.rows[-1],
        block_size=device.default_block_size,
        num_kv_blocks=0,
    )
    return Plan(
        model=model,
        device=device,
        limits=limits,
        buckets=Buckets(prefill=(), decode=(), sample=(), prompt_rows_multiple=1),
        cost=cost_model(model, device, limits),
        memory=memory,
        parallel=ParallelLayout.of(config),
        pooling=tuple(plans),
    )


def plan_limits(config: Config, model: ModelSpec, device: DeviceSpec) -> Limits:
    """Returns the limits that the plan would have. Raises DoesNotFitError if they need too much memory."""
    cache_tokens = config.scheduler.max_batch_total_tokens or _default_cache_tokens(config, model, device)
    limits = derive_limits(config, model, device, cache_tokens)
    if not (memory := plan_memory(limits, model, device)).fits:
        parts = {"weights": memory.weights, "KV cache": memory.kv_cache}
        others = {"pooling models": memory.pooling, "draft model": memory.draft}
        parts |= {name: size for name, size in others.items() if size}
        parts["the rest"] = memory.total - sum(parts.values())
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
        raise DoesNotFitError(
            f"The plan needs {format_bytes(memory.total)} ({listed}), "
            f"and the {device.name} device has {format_bytes(memory.available)}."
        )
    return limits


def _default_cache_tokens(config: Config, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns the default --max-batch-total-tokens: enough for a full batch, or else as much as fits."""
    block_size = config.cache.block_size or device.default_block_size
    request_blocks = ceil_div(requested_context(config, model), block_size)
    blocks = requested_batch_size(config) * request_blocks
    if device.default_cache_bytes is not None:
        capped = device.default_cache_bytes // (block_size * cache_bytes_per_token(model, device) or 1)
        blocks = max(min(blocks, capped), 1)
    min_tokens = min_cache_tokens(config)
    cache_tokens = max_cache_tokens(config, model, with_reserve(device), min_tokens, blocks * block_size)
    return max(cache_tokens // block_size * block_size, min_tokens, block_size)


def with_reserve(device: DeviceSpec) -> DeviceSpec:
    return replace(
        device, available_bytes=device.available_bytes - device.available_bytes // _RESERVE_DIVISOR
    )


def max_cache_tokens(config: Config, model: ModelSpec, device: DeviceSpec, low: int, high: int) -> int:
    """Returns the largest KV cache from `low` to `high` tokens that fits, or 0."""

    def too_large(cache_tokens: int) -> bool:
        return not plan_memory(derive_limits(config, model, device, cache_tokens), model, device).fits

    if low > high or too_large(low):
        return 0
    return low + bisect_left(range(low + 1, high + 1), True, key=too_large)
