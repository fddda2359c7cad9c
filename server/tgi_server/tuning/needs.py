"""What a step would need if every shape existed, and what a shape costs."""

from collections import Counter

from tgi_server.engine.step import Step
from tgi_server.plan.buckets import Shape
from tgi_server.plan.limits import ceil_div
from tgi_server.plan.planner import Plan

Needs = Counter[Shape]

# From Gaudi 2's published rates: 432 TFLOP/s over 2.45 TB/s, times two bytes, read twice in the flat form.
_FLOPS_PER_CACHED_VALUE = 700


def exact_need(step: Step, block_size: int) -> Shape:
    if step.shape.kind == "decode":
        return Shape("decode", len(step.chunks), sum([len(chunk.block_ids) for chunk in step.chunks]))
    context = sum(ceil_div(chunk.start, block_size) for chunk in step.chunks)
    return Shape("prefill", step.shape.tokens - step.padding_tokens, context)


def binned(need: Shape) -> Shape:
    """Rounded up to a few significant bits, which bounds both the histogram and the search."""

    def round_up(size: int, bits: int) -> int:
        unit = 1 << max(size.bit_length() - bits, 0)
        return ceil_div(size, unit) * unit

    return Shape(need.kind, round_up(need.tokens, 5), round_up(need.blocks, 4))


def cost(shape: Shape, plan: Plan) -> float:
    """In tokens. A decode step reads each listed block once, and a prefill attends to it from every token."""
    if plan.device.attends_in_place:
        return shape.tokens
    model = plan.model
    flops = _FLOPS_PER_CACHED_VALUE * model.cached_values_per_token
    if shape.kind == "prefill":
        flops += shape.tokens * model.attention_flops_per_pair
    return shape.tokens + shape.blocks * plan.limits.block_size * flops / (2 * model.linear_parameters)
