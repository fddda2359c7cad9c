"""What a step would need if every shape existed, and what a shape costs."""

from collections import Counter

from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

Needs = Counter[Bucket]

# From Gaudi 2's published rates: 432 TFLOP/s over 2.45 TB/s, times two bytes, read twice in the flat form.
_FLOPS_PER_CACHED_VALUE = 700


def binned(need: Bucket) -> Bucket:
    """Rounded up to a few significant bits, which bounds both the histogram and the search."""

    def round_up(size: int, bits: int) -> int:
        unit = 1 << max(size.bit_length() - bits, 0)
        return ceil_div(size, unit) * unit

    return Bucket(need.kind, round_up(need.tokens, 5), round_up(need.blocks, 4))


def cost(shape: Bucket, plan: Plan) -> float:
    """In tokens. A decode step reads each listed block once, and a prefill attends to it from every token."""
    if plan.device.attends_in_place:
        return shape.tokens
    model = plan.model
    flops = _FLOPS_PER_CACHED_VALUE * model.cached_values_per_token
    if shape.kind == "prefill":
        flops += shape.tokens * model.attention_flops_per_pair
    return shape.tokens + shape.blocks * plan.limits.block_size * flops / (2 * model.linear_parameters)
