"""The sampling parameters, declared and checked once for every entry point.

To add one, give it a field in `SamplingFields` and a line in `to_sampling`. The HTTP bodies inherit the
field, and `LLM` and `batch` pass on the field of the same name in `SamplingParams`.
"""

import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Sampling

logger = logging.getLogger(__name__)

MAX_TOP_K = 2**31 - 1
MAX_SEED = 2**64 - 1
# On TGI's routes, a request that sets one of these samples even without `do_sample`.
FILTERS = ("top_k", "top_p", "typical_p")

# The sampler computes in float32. Past these bounds a value chooses the same tokens, but could overflow.
_MIN_FACTOR = 1e-12
_MAX_FACTOR = 1e12


class SamplingFields(Struct, frozen=True, kw_only=True):
    """The sampling parameters that have the same name in every API. None means that no value was given."""

    temperature: float | None = None  # 0 is greedy; each API has a default of its own
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None  # None draws a random one


def sampling_fields(source: object, **overrides: Any) -> dict[str, Any]:
    """Returns the attributes of `source` that are sampling parameters, by name."""
    return {name: getattr(source, name) for name in SamplingFields.__struct_fields__} | overrides


def to_sampling(fields: SamplingFields, *, strict_ranges: bool) -> Sampling:
    """Checks the parameters in TGI's order, and returns them in the form that the engine takes."""
    # Each comparison is written so that NaN fails it.
    temperature = fields.temperature or 0.0
    if not 0 <= temperature < math.inf:
        raise invalid_value("temperature", "finite and >= 0", temperature)
    repetition_penalty = 1.0 if fields.repetition_penalty is None else fields.repetition_penalty
    if not 0 < repetition_penalty < math.inf:
        raise invalid_value("repetition_penalty", "finite and strictly positive", repetition_penalty)
    greedy = Sampling(
        repetition_penalty=_clamp(repetition_penalty),
        frequency_penalty=check_range("frequency_penalty", fields.frequency_penalty, -2, 2),
        presence_penalty=check_range("presence_penalty", fields.presence_penalty, -2, 2),
    )
    keeps_only_likeliest = fields.top_p == 0 and not strict_ranges
    sampled = replace(
        greedy,
        temperature=_clamp(temperature),
        top_p=_MIN_FACTOR if keeps_only_likeliest else _probability("top_p", fields.top_p, strict_ranges),
        min_p=check_range("min_p", fields.min_p, 0, 1),
        typical_p=_probability("typical_p", fields.typical_p, strict_ranges),
        top_k=max(int(check_range("top_k", fields.top_k, 1 if strict_ranges else -1, MAX_TOP_K)), 0),
    )
    check_range("seed", fields.seed, 0 if strict_ranges else -(2**63), MAX_SEED)
    if temperature == 0:
        return greedy
    return replace(sampled, seed=secrets.randbits(64) if fields.seed is None else fields.seed & MAX_SEED)


def usable_defaults(recommended: Mapping[str, int | float]) -> dict[str, int | float]:
    """Returns the values of a generation_config.json that a request could have sent itself."""
    usable = {}
    for name, value in recommended.items():
        try:
            to_sampling(msgspec.convert({name: value}, SamplingFields), strict_ranges=False)
        except (ValidationError, msgspec.ValidationError) as error:
            logger.warning("generation_config.json's %s is ignored: %s.", name, error)
        else:
            usable[name] = value
    if usable:
        logger.info("Chats take their default sampling parameters from generation_config.json: %s.", usable)
    return usable


def check_range(field: str, value: float | None, low: int, high: int, flag: str = "") -> float:
    """Refuses a value outside the closed range. Returns the value, or 0 if none was given."""
    if value is not None and not low <= value <= high:
        raise invalid_value(field, f">= {low} and <= {high}", value, flag)
    return value or 0.0


def invalid_value(field: str, rule: str, value: float, flag: str = "") -> ValidationError:
    return ValidationError(f"`{field}` must be {rule}. Given: {value}" + (f" ({flag})" if flag else ""))


def _probability(field: str, value: float | None, strict_ranges: bool) -> float:
    if value is None or (value == 1 and not strict_ranges):
        return 1.0
    if not 0 < value < 1:
        raise invalid_value(field, f"> 0.0 and {'<' if strict_ranges else '<='} 1.0", value)
    return _clamp(value)


def _clamp(factor: float) -> float:
    return min(max(factor, _MIN_FACTOR), _MAX_FACTOR)
