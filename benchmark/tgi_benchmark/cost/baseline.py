"""The baseline: vllm-gaudi's default buckets, gather, and one prompt in each step, on our scheduler.

The rules are those of vllm-gaudi at commit 091bbadd, with its default of prefix caching, which rules out its
contiguous decode. In all else the baseline is given what tgi-hpu has: the same KV cache, the same work in
each layer, causal attention without context, and the cheapest of its buckets instead of the first that fits.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from tgi_server.engine.packing import Packed
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket, sorted_buckets
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.planner import Plan

_LONG_CONTEXT = 8192
_REFERENCES_PER_BLOCK = 3  # its decode buckets list up to this many times the blocks of the cache


class OnePromptPacking(Packed):
    """Fills each prefill step with as much of one prompt as the budget allows."""

    def __init__(self, plan: Plan, buckets: BucketManager) -> None:
        super().__init__(plan, buckets)
        self.max_prompts = 1

    def prefill_tokens(self, step: Bucket) -> int:
        return step.tokens


def baseline_plan(plan: Plan) -> Plan:
    limits = replace(plan.limits, compaction_blocks=0)
    rows = _exponential(2, 2, limits.max_batch_size, _doublings(limits.max_batch_size) + 1, first=1)
    buckets = replace(
        plan.buckets,
        prefill=_prefill_buckets(limits),
        decode=_decode_buckets(limits, rows),
        sample=tuple(Bucket("sample", each) for each in rows),
    )
    return replace(plan, limits=limits, buckets=buckets, cost=replace(plan.cost, limits=limits))


def _prefill_buckets(limits: Limits) -> tuple[Bucket, ...]:
    size, budget, length = limits.block_size, limits.max_batch_prefill_tokens, limits.max_total_tokens
    queries = _exponential(size, size, budget, _doublings(budget))
    longest = max((length - (budget if length >= _LONG_CONTEXT else size)) // size, 1)
    contexts = _exponential(1, 1, longest, _doublings(longest) + 1, first=0)
    # It would compile a bucket for a step beyond these while serving. Here that bucket is free.
    contexts.append(limits.max_blocks_per_request)
    return sorted_buckets({Bucket("prefill", tokens, blocks) for tokens in queries for blocks in contexts})


def _decode_buckets(limits: Limits, rows: Sequence[int]) -> tuple[Bucket, ...]:
    longest, batch = ceil_div(limits.max_total_tokens, limits.block_size), limits.max_batch_size
    most = min(longest * batch, _REFERENCES_PER_BLOCK * limits.num_kv_blocks)
    lists = _exponential(batch, batch, most, _doublings(most) + 1, first=1)
    return sorted_buckets(
        {
            Bucket("decode", count, min(blocks, count * longest))
            for count in rows
            for blocks in lists
            if count <= blocks
        }
    )


def _doublings(size: int) -> int:
    return (size - 1).bit_length()


def _exponential(low: int, multiple: int, high: int, count: int, first: int | None = None) -> list[int]:
    """Returns `count` sizes in geometric progression, each rounded up to a multiple, and then `first`."""
    powers = (low * (high / low) ** (index / (count - 1)) for index in range(count - 1))
    sizes = {high, *(min(math.ceil(power / multiple) * multiple, high) for power in powers)}
    return sorted(sizes if first is None else sizes | {first})
