"""The histogram of unpadded step sizes, and the cost model of a bucket."""

from collections import Counter

from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

# How many steps had each unpadded size.
Needs = Counter[Bucket]

# The FLOPs that take as long as reading one cached value. Gaudi 2's published rates give 432 TFLOP/s over
# 2.45 TB/s; a value has two bytes, and flat attention reads it twice.
_FLOPS_PER_CACHED_VALUE = 700


def binned(step: Bucket) -> Bucket:
    """Rounds a step's size up to a few significant bits, which bounds the histogram and the search."""

    def round_up(size: int, bits: int) -> int:
        unit = 1 << max(size.bit_length() - bits, 0)
        return ceil_div(size, unit) * unit

    return Bucket(step.kind, round_up(step.tokens, 5), round_up(step.blocks, 4))


def cost(bucket: Bucket, plan: Plan) -> float:
    """Returns the cost of a step on `bucket`, in units of one token's pass through the linear layers.

    A decode step reads each block once, and a prefill also attends to each block from every token.
    """
    if plan.device.attends_in_place:
        return bucket.tokens
    model = plan.model
    flops = _FLOPS_PER_CACHED_VALUE * model.cached_values_per_token
    if bucket.kind == "prefill":
        flops += bucket.tokens * model.attention_flops_per_pair
    return bucket.tokens + bucket.blocks * plan.limits.block_size * flops / (2 * model.linear_parameters)
