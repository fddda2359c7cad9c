"""Makes the plan. If it does not fit in memory, the error gives flag values that would."""

from bisect import bisect_left

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config, flag_name
from tgi_server.config.parallel import ParallelLayout
from tgi_server.planner.buckets import Buckets, apply_manual_buckets, plan_buckets
from tgi_server.planner.limits import (
    Limits,
    ceil_div,
    decode_rows_with_drafts,
    derive_limits,
    min_cache_tokens,
    requested_batch_size,
    requested_context,
)
from tgi_server.planner.memory import MemoryPlan, cache_bytes_per_token, plan_memory, weight_bytes
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError
from tgi_server.utils.memory import format_bytes

_LIMIT_FIELDS = (
    "max_batch_total_tokens",
    "max_total_tokens",
    "max_input_tokens",
    "max_batch_prefill_tokens",
    "max_batch_size",
)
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
    memory: MemoryPlan  # for one rank, as `model` is
    parallel: ParallelLayout = ParallelLayout()
    ranks: tuple[RankPlan, ...] = ()  # one replica's ranks; empty if the server has a single rank


class DoesNotFitError(ConfigError):
    """The plan needs more memory than the device has."""

    def __init__(self, message: str, fitting_values: dict[str, int]) -> None:
        super().__init__(message)
        self.fitting_values = fitting_values  # by setting name; empty if no limits would fit


def make_plan(config: Config, model: ModelSpec, device: DeviceSpec) -> Plan:
    cache_tokens = config.scheduler.max_batch_total_tokens or _default_cache_tokens(config, model, device)
    limits = derive_limits(config, model, device, cache_tokens)
    memory = plan_memory(limits, model, device)
    if not memory.fits:
        raise _does_not_fit_error(config, limits, memory, model, device)
    planned = plan_buckets(config, limits, device.attends_in_place, model.runner)
    buckets = apply_manual_buckets(planned, config, limits)
    return Plan(model=model, device=device, limits=limits, buckets=buckets, memory=memory)


def _default_cache_tokens(config: Config, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns the default --max-batch-total-tokens: enough for a full batch, or else as much as fits."""
    block_size = config.cache.block_size or device.default_block_size
    request_blocks = ceil_div(requested_context(config, model), block_size)
    blocks = (
        decode_rows_with_drafts(requested_batch_size(config), config.scheduler.speculate) * request_blocks
    )
    if device.default_cache_bytes is not None:
        capped = device.default_cache_bytes // (block_size * cache_bytes_per_token(model, device))
        blocks = max(min(blocks, capped), 1)
    min_tokens = min_cache_tokens(config)
    cache_tokens = _max_cache_tokens(config, model, _with_reserve(device), min_tokens, blocks * block_size)
    return max((cache_tokens or 0) // block_size * block_size, min_tokens, block_size)


def _with_reserve(device: DeviceSpec) -> DeviceSpec:
    return replace(
        device, available_bytes=device.available_bytes - device.available_bytes // _RESERVE_DIVISOR
    )


def _max_cache_tokens(
    config: Config, model: ModelSpec, device: DeviceSpec, low: int, high: int
) -> int | None:
    """Returns the largest KV cache from `low` to `high` tokens that fits, or None."""

    def too_large(cache_tokens: int) -> bool:
        return not plan_memory(derive_limits(config, model, device, cache_tokens), model, device).fits

    fitting = bisect_left(range(low, high + 1), True, key=too_large)
    return low + fitting - 1 if fitting else None


def _does_not_fit_error(
    config: Config, limits: Limits, memory: MemoryPlan, model: ModelSpec, device: DeviceSpec
) -> DoesNotFitError:
    problem = (
        f"The plan needs {format_bytes(memory.total)} (weights {format_bytes(memory.weights)}, "
        f"KV cache {format_bytes(memory.kv_cache)}, "
        f"the rest {format_bytes(memory.total - memory.weights - memory.kv_cache)}), "
        f"and the {device.name} device has {format_bytes(memory.available)}"
    )
    # Free memory drifts, so prefer values with a reserve, which still fit when the operator tries them.
    values = _fitting_values(config, limits, model, _with_reserve(device))
    values = values or _fitting_values(config, limits, model, device)
    if values:
        flags = " ".join(f"{flag_name(name)} {value}" for name, value in values.items())
        return DoesNotFitError(f"{problem}. It fits with: {flags}", values)
    in_bfloat16 = replace(device, dtype="bfloat16", linear_dtype="bfloat16")
    fits_in_bfloat16 = (
        device.dtype == "float32" and weight_bytes(model, in_bfloat16) + memory.runtime < memory.available
    )
    fix = (
        "try --dtype bfloat16"
        if fits_in_bfloat16
        else "free some memory, raise --num-shard, or choose a smaller model"
    )
    return DoesNotFitError(f"{problem}. No limits make it fit: {fix}.", {})


def _fitting_values(config: Config, limits: Limits, model: ModelSpec, device: DeviceSpec) -> dict[str, int]:
    """Returns limits that fit. It shrinks the KV cache first, then the step size, and the context last."""
    step_sizes = [(limits.max_batch_prefill_tokens, limits.max_batch_size)]
    while step_sizes[-1] != (1, 1):
        step_sizes.append((ceil_div(step_sizes[-1][0], 2), ceil_div(step_sizes[-1][1], 2)))
    context = limits.max_total_tokens
    while context >= 2:
        for prefill, rows in step_sizes:
            trial = config.with_settings(
                max_batch_total_tokens=None,
                max_total_tokens=context,
                max_input_tokens=min(limits.max_input_tokens, context - 1),
                max_batch_prefill_tokens=prefill,
                max_batch_size=rows,
            )
            if cache_tokens := _max_cache_tokens(
                trial, model, device, context, limits.max_batch_total_tokens
            ):
                return _changed_flags(config, limits, derive_limits(trial, model, device, cache_tokens))
        context //= 2
    return {}


def _changed_flags(config: Config, old: Limits, new: Limits) -> dict[str, int]:
    """Returns the settings that the operator must give to get the `new` limits."""
    values = {}
    for name in _LIMIT_FIELDS:
        value, configured = getattr(new, name), config.settings()[name]
        exceeds_cache = (
            configured is not None and configured > new.max_batch_total_tokens and name != "max_batch_size"
        )
        if value != getattr(old, name) or exceeds_cache or name == "max_batch_total_tokens":
            values[name] = value
    return values
