"""Finds limits that fit, for a plan that needs more memory than the device has."""

import contextlib
from collections.abc import Sequence

from tgi_server.config.config import Config
from tgi_server.planner.limits import ceil_div, requested_batch_size, requested_context
from tgi_server.planner.planner import max_cache_tokens, plan_limits, with_reserve
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

# Steps are tried at these fractions of their size. To keep the context is worth the first three.
_STEP_DIVISORS, _TOLERATED_STEPS = (1, 2, 4, 16, 2**31), 3


def fitting_limits(config: Config, ranks: Sequence[ModelSpec], device: DeviceSpec) -> dict[str, int]:
    """Returns the settings to change so that every rank's part fits, or nothing if no limits would do.

    It shrinks the KV cache first, then the steps a little, and then the context.
    """
    # Free memory drifts, so prefer values with a reserve, which still fit when the operator tries them.
    return _search(config, ranks, with_reserve(device)) or _search(config, ranks, device)


def _search(config: Config, ranks: Sequence[ModelSpec], device: DeviceSpec) -> dict[str, int]:
    context, found = requested_context(config, ranks[0]), []
    for index, divisor in enumerate(_STEP_DIVISORS):
        with contextlib.suppress(ConfigError):  # nothing fits, or the runner's steps cannot shrink
            found.append(_with_smaller_steps(config, ranks, device, divisor))
            if found[-1][0] == context and index < _TOLERATED_STEPS:
                return found[-1][1]
    longest = max((total for total, _ in found), default=0)
    return next((values for total, values in found if 2 * total > longest), {})


def _with_smaller_steps(
    config: Config, ranks: Sequence[ModelSpec], device: DeviceSpec, divisor: int
) -> tuple[int, dict[str, int]]:
    """Returns the longest context that fits, and the settings that give it. Raises ConfigError if none."""
    given, context = config.scheduler, requested_context(config, ranks[0])
    steps = {
        "max_batch_prefill_tokens": given.max_batch_prefill_tokens or device.default_prefill_tokens,
        "max_batch_size": requested_batch_size(config),
    }
    values = {name: ceil_div(size, divisor) for name, size in steps.items() if divisor > 1}
    trial = config.with_settings(
        **values, max_batch_total_tokens=None, max_input_tokens=None, max_total_tokens=context
    )
    high = given.max_batch_total_tokens or context
    cache = max(min(max_cache_tokens(trial, each, device, 2, high) for each in ranks), 2)
    whole_blocks = cache - cache % (config.cache.block_size or device.default_block_size)
    cache = max(whole_blocks, context) if cache >= context else whole_blocks or cache

    ceilings = {"max_total_tokens": cache, "max_input_tokens": cache - 1}
    if given.max_batch_total_tokens:
        ceilings = {"max_batch_total_tokens": cache, **ceilings, "max_batch_prefill_tokens": cache}
    settings = config.settings() | values
    values = values | {name: most for name, most in ceilings.items() if (settings[name] or 0) > most}
    fitting = config.with_settings(**values)
    return min(plan_limits(fitting, each, device).max_total_tokens for each in ranks), values
