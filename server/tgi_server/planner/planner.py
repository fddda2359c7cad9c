"""Makes the plan, or refuses with the values that would fit."""

from bisect import bisect_left

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config, flag_name
from tgi_server.config.parallel import ParallelLayout
from tgi_server.planner.buckets import Buckets, plan_buckets
from tgi_server.planner.limits import (
    Limits,
    ceil_div,
    derive_limits,
    rows_with_drafts,
    smallest_budget,
    wanted_batch_size,
    wanted_context,
)
from tgi_server.planner.manual_buckets import chosen_by_hand
from tgi_server.planner.memory import Memory, cache_bytes_per_token, plan_memory, weight_bytes
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError
from tgi_server.utils.sizes import format_bytes

_LIMIT_FIELDS = (
    "max_batch_total_tokens",
    "max_total_tokens",
    "max_input_tokens",
    "max_batch_prefill_tokens",
    "max_batch_size",
)
# A cache sized from free memory leaves this share of it alone, as the estimate is not exact.
_RESERVE_DIVISOR = 20


class RankPlan(Struct, frozen=True):
    first_layer: int
    last_layer: int
    memory: Memory


class Plan(Struct, frozen=True, kw_only=True):
    model: ModelSpec
    device: DeviceSpec
    limits: Limits
    buckets: Buckets
    memory: Memory  # like `model`, one rank's
    mesh: ParallelLayout = ParallelLayout()
    ranks: tuple[RankPlan, ...] = ()  # of one replica, in a mesh of more than one rank


class DoesNotFitError(ConfigError):
    def __init__(self, message: str, fitting_values: dict[str, int]) -> None:
        super().__init__(message)
        self.fitting_values = fitting_values  # Config fields; empty when no limits can help


def make_plan(config: Config, model: ModelSpec, device: DeviceSpec) -> Plan:
    budget = config.scheduler.max_batch_total_tokens or _default_budget(config, model, device)
    limits = derive_limits(config, model, device, budget)
    memory = plan_memory(limits, model, device)
    if not memory.fits:
        raise _refusal(config, limits, memory, model, device)
    buckets = chosen_by_hand(
        plan_buckets(config, limits, device.attends_in_place, model.runner), config, limits
    )
    return Plan(model=model, device=device, limits=limits, buckets=buckets, memory=memory)


def _default_budget(config: Config, model: ModelSpec, device: DeviceSpec) -> int:
    block_size = config.cache.block_size or device.default_block_size
    request_blocks = ceil_div(wanted_context(config, model), block_size)
    blocks = rows_with_drafts(wanted_batch_size(config), config.scheduler.speculate) * request_blocks
    if device.default_cache_bytes is not None:
        capped = device.default_cache_bytes // (block_size * cache_bytes_per_token(model, device))
        blocks = max(min(blocks, capped), 1)
    least = smallest_budget(config)
    budget = _largest_budget(config, model, _with_reserve(device), least, blocks * block_size)
    return max((budget or 0) // block_size * block_size, least, block_size)


def _with_reserve(device: DeviceSpec) -> DeviceSpec:
    return replace(
        device, available_bytes=device.available_bytes - device.available_bytes // _RESERVE_DIVISOR
    )


def _largest_budget(config: Config, model: ModelSpec, device: DeviceSpec, low: int, high: int) -> int | None:
    def too_large(budget: int) -> bool:
        return not plan_memory(derive_limits(config, model, device, budget), model, device).fits

    fitting = bisect_left(range(low, high + 1), True, key=too_large)
    return low + fitting - 1 if fitting else None


def _refusal(
    config: Config, limits: Limits, memory: Memory, model: ModelSpec, device: DeviceSpec
) -> DoesNotFitError:
    problem = (
        f"The plan needs {format_bytes(memory.total)} (weights {format_bytes(memory.weights)}, "
        f"KV cache {format_bytes(memory.kv_cache)}, "
        f"the rest {format_bytes(memory.total - memory.weights - memory.kv_cache)}), "
        f"and the {device.name} device has {format_bytes(memory.available)}"
    )
    # Free memory drifts, so values with some to spare are still good when the operator tries them.
    values = _fitting_values(config, limits, model, _with_reserve(device)) or _fitting_values(
        config, limits, model, device
    )
    if values:
        flags = " ".join(f"{flag_name(name)} {value}" for name, value in values.items())
        return DoesNotFitError(f"{problem}. It fits with: {flags}", values)
    halved = replace(device, dtype="bfloat16", linear_dtype="bfloat16")
    could_halve = (
        device.dtype == "float32" and weight_bytes(model, halved) + memory.runtime < memory.available
    )
    fix = (
        "try --dtype bfloat16"
        if could_halve
        else "free some memory, raise --num-shard, or choose a smaller model"
    )
    return DoesNotFitError(f"{problem}. No limits make it fit: {fix}.", {})


def _fitting_values(config: Config, limits: Limits, model: ModelSpec, device: DeviceSpec) -> dict[str, int]:
    """Gives up cache first, then the size of a step, and the context last."""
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
            if budget := _largest_budget(trial, model, device, context, limits.max_batch_total_tokens):
                return _changes(config, limits, derive_limits(trial, model, device, budget))
        context //= 2
    return {}


def _changes(config: Config, old: Limits, new: Limits) -> dict[str, int]:
    values = {}
    for name in _LIMIT_FIELDS:
        value, given = getattr(new, name), config.settings()[name]
        exceeds_budget = given is not None and given > new.max_batch_total_tokens and name != "max_batch_size"
        if value != getattr(old, name) or exceeds_budget or name == "max_batch_total_tokens":
            values[name] = value
    return values
