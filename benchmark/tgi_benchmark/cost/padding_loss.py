"""Compares the modelled time of steps on a plan's buckets with that of the same steps with no padding."""

import statistics

from tgi_server.engine.packing import Packed
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

_SHORTEST_CONTEXT, _SHORTEST_MESSAGE, _LONGEST_MESSAGE = 256, 16, 2048
# This is no power of two, so that the lengths do not favour round buckets.
_LENGTH_RATIO = 1.07


def padding_loss(plan: Plan) -> dict[str, float]:
    buckets, longest = BucketManager.all_warm(plan), plan.limits.max_input_tokens
    decode = [
        buckets.seconds[buckets.fit(step)] / plan.cost.seconds(step)
        for rows in range(1, plan.limits.max_batch_size + 1)
        for context in _lengths(_SHORTEST_CONTEXT, longest)
        if (blocks := rows * ceil_div(context, plan.limits.block_size)) <= plan.limits.num_kv_blocks
        for step in [Bucket("decode", rows, blocks, sliced=blocks)]
    ]
    prompts = [_prefill_loss(plan, buckets, 0, length) for length in _lengths(_SHORTEST_MESSAGE, longest)]
    turns = [
        _prefill_loss(plan, buckets, start, start + length)
        for history in _lengths(_SHORTEST_CONTEXT, longest)[::2]
        for start in [history - history % plan.limits.block_size]
        for length in _lengths(_SHORTEST_MESSAGE, min(_LONGEST_MESSAGE, longest - start))[::2]
    ]
    return {
        "Decode, geometric mean": statistics.geometric_mean(decode),
        "Decode, worst": max(decode),
        "Whole prompts, mean": statistics.fmean(prompts),
        "Later turns, mean": statistics.fmean(turns),
        "Buckets": len(plan.buckets.prefill + plan.buckets.decode),
    }


def _lengths(shortest: int, longest: int) -> list[int]:
    lengths = [longest]
    while lengths[-1] / _LENGTH_RATIO >= shortest:
        lengths.append(int(lengths[-1] / _LENGTH_RATIO))
    return lengths


def _prefill_loss(plan: Plan, buckets: BucketManager, start: int, end: int) -> float:
    """Returns the time of these positions as the scheduler cuts them, over that in full unpadded chunks."""
    packing, budget = Packed(plan, buckets), plan.limits.max_batch_prefill_tokens
    positions, padded = range(start, end), 0.0
    chunks = (positions[first : first + budget] for first in range(0, len(positions), budget))
    unpadded = sum(plan.cost.seconds(packing.prefill_size([chunk])) for chunk in chunks)
    while positions:
        tokens = packing.prefill_tokens(packing.prefill_size([positions[:budget]]))
        padded += buckets.seconds[buckets.fit(packing.prefill_size([positions[:tokens]]))]
        positions = positions[tokens:]
    return padded / unpadded
