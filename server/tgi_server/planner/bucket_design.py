"""Chooses a plan's buckets.

For flat attention, the cost model designs them. A grid of step sizes stands for the traffic, and each point
is also a candidate bucket. A search picks the candidates that lose the least time to padding.
The other kinds of attention get evenly spaced buckets.
"""

import math
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.bucket_search import best_additions
from tgi_server.planner.buckets import (
    MAX_MODEL_BUCKETS,
    SHARED_TOKENS,
    Bucket,
    Buckets,
    bucket_multiples,
    bucket_sizes,
    decode_bucket,
    largest_verify_bucket,
    max_context_blocks,
    max_fallback_blocks,
    sorted_buckets,
)
from tgi_server.planner.cost import CostModel
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.specs import RunnerKind

# How much each class of steps counts: those of `_prefill_steps`, and decode steps by their gathered share and
# their shared tokens. Many requests have a system prompt, and few have other prefixes in common.
_PREFILL_WEIGHTS = 0.1, 0.1, 0.7
_DECODE_WEIGHTS = {
    (0, 0): 1.1,
    (0, SHARED_TOKENS[1]): 0.08,
    (0, SHARED_TOKENS[2]): 0.04,
    (1 / 2, 0): 0.01,
    (1, 0): 0.005,
}
_MIN_SAVING = 0.001  # a bucket that lowers the weighted loss by less is not worth its compilation
_WORST_RATIO = 2.5
_MAX_VERIFY_BUCKETS = 24
_TYPICAL_CONTEXT, _TYPICAL_CONTEXTS = 1024, range(256, 5120)  # in tokens, without a shared prefix


def plan_buckets(config: Config, cost: CostModel, runner: RunnerKind = "paged") -> Buckets:
    limits, multiples = cost.limits, bucket_multiples(config, cost.limits)
    spacing, buckets = 0, set()
    if cost.attention == "flat":
        buckets = _flat_buckets(cost, multiples)
    else:
        padded = partial(_fallback_buckets, whole_prompts=runner == "optimum-habana")
        generate, spacing = padded if cost.attention == "padded" else _in_place_buckets, -1
        while len(buckets := generate(limits, multiples, spacing)) > MAX_MODEL_BUCKETS:
            spacing += 1
    prompt_rows_multiple = config.buckets.prefill_batch_bucket_size or 1
    sample_rows = set(bucket_sizes(limits.max_decode_rows, multiples[1], max(spacing, 0)))
    sample_rows.update(bucket_sizes(limits.max_batch_size, prompt_rows_multiple, max(spacing, 1)))
    return Buckets(
        prefill=sorted_buckets(bucket for bucket in buckets if bucket.kind == "prefill"),
        decode=sorted_buckets(bucket for bucket in buckets if bucket.kind == "decode"),
        sample=tuple(Bucket("sample", rows) for rows in sorted(sample_rows)),
        prompt_rows_multiple=prompt_rows_multiple,
        verify=sorted_buckets(_verify_buckets(cost, multiples[1])),
    )


def _flat_buckets(cost: CostModel, multiples: tuple[int, int]) -> set[Bucket]:
    limits, (token_multiple, row_multiple) = cost.limits, multiples
    classes = _prefill_steps(limits, token_multiple)
    classes += [_decode_steps(limits, row_multiple, *each) for each in _DECODE_WEIGHTS]
    required = _required_buckets(limits, token_multiple, row_multiple)
    shares = (*_PREFILL_WEIGHTS, *_DECODE_WEIGHTS.values())
    return _search(cost, zip(shares, classes, strict=True), required, MAX_MODEL_BUCKETS)


def _verify_buckets(cost: CostModel, row_multiple: int) -> set[Bucket]:
    """Returns the buckets for steps with draft tokens. Attention in place runs those on plain buckets."""
    if cost.attention != "flat" or cost.limits.max_verify_rows < 2:
        return set()
    classes = [
        (share, _verify_steps(cost.limits, row_multiple, *each)) for each, share in _DECODE_WEIGHTS.items()
    ]
    return _search(cost, classes, {largest_verify_bucket(cost.limits)}, _MAX_VERIFY_BUCKETS)


def _search(
    cost: CostModel, classes: Iterable[tuple[float, dict[Bucket, float]]], required: set[Bucket], limit: int
) -> set[Bucket]:
    """Returns up to `limit` buckets for classes of weighted steps, each of which has a weight of its own."""
    weights = dict.fromkeys(required, 0.0)
    for weight, steps in classes:
        total = sum(steps.values())
        for step, part in steps.items():
            weights[step] = weights.get(step, 0) + weight * part / total
    seconds, count = {step: cost.seconds(step) for step in weights}, limit - len(required)
    return {*required, *best_additions(weights, seconds, required, count, _WORST_RATIO, _MIN_SAVING)}


def _required_buckets(limits: Limits, token_multiple: int, row_multiple: int) -> set[Bucket]:
    """Returns the largest bucket of each kind, one of the smallest size, and some for whole prompts."""
    sizes, rows = bucket_sizes(limits.max_batch_prefill_tokens, token_multiple, 1), limits.max_decode_rows
    fewest = min(row_multiple, rows)
    blocks = min(fewest * ceil_div(_TYPICAL_CONTEXT, limits.block_size), max_context_blocks(limits, fewest))
    return {
        Bucket("prefill", sizes[-1], limits.max_blocks_per_request),
        Bucket("decode", rows, max_context_blocks(limits, rows)),
        decode_bucket(fewest, blocks, limits),
        # A mask may cost a fused operator more than its bytes, so the longest prompts always go without.
        *(Bucket("prefill", size) for size in (sizes[0], *sizes[-3:])),
    }


def _prefill_steps(limits: Limits, multiple: int) -> list[dict[Bucket, float]]:
    """Returns the weighted steps of whole prompts, of full chunks of long ones, and of later turns."""
    sizes = _log_widths(bucket_sizes(limits.max_batch_prefill_tokens, multiple, -1))
    contexts = _log_widths(bucket_sizes(limits.max_blocks_per_request, 1, 0))
    return [
        {Bucket("prefill", size): width for size, width in sizes},
        {Bucket("prefill", limits.max_batch_prefill_tokens, blocks): height for blocks, height in contexts},
        {
            Bucket("prefill", size, blocks): width * height
            for size, width in sizes
            for blocks, height in contexts
        },
    ]


def _decode_steps(
    limits: Limits, multiple: int, gathered_share: float, shared_tokens: int
) -> dict[Bucket, float]:
    """Returns weighted decode steps. Larger batches count for more, as they serve more tokens."""
    spacing = 0 if gathered_share else -1
    sizes = bucket_sizes(limits.max_decode_rows, multiple, spacing + 1)
    lists = bucket_sizes(max_context_blocks(limits, sizes[-1]), 1, spacing)
    return {
        decode_bucket(rows, blocks, limits, gathered_share, shared_tokens): width * rows**0.75 * height
        for rows, width in _log_widths(sizes)
        for most in [max_context_blocks(limits, rows)]
        for blocks, height in _log_widths([*(each for each in lists if rows <= each < most), most])
        if not shared_tokens or blocks * limits.block_size // rows in _TYPICAL_CONTEXTS
    }


def _verify_steps(
    limits: Limits, multiple: int, gathered_share: float, shared_tokens: int
) -> dict[Bucket, float]:
    """Returns weighted steps with draft tokens. Small batches count as much, since drafts help them most."""
    sizes = [rows for rows in bucket_sizes(limits.max_verify_rows, multiple, 1) if rows > 1]
    steps = {
        decode_bucket(rows, blocks, limits, gathered_share, shared_tokens): width * height
        for rows, width in _log_widths(sizes)
        for blocks, height in _log_widths(bucket_sizes(largest_verify_bucket(limits, rows).blocks, 1, 0))
    }
    return {replace(step, drafts=limits.draft_tokens): weight for step, weight in steps.items()}


def _log_widths(sizes: list[int]) -> list[tuple[int, float]]:
    """Pairs ascending sizes with the logarithmic width of the range that each one ends."""
    return [
        (size, math.log(size / below)) for below, size in zip([sizes[0] / 2, *sizes[:-1]], sizes, strict=True)
    ]


def _in_place_buckets(limits: Limits, multiples: tuple[int, int], spacing: int) -> set[Bucket]:
    """Returns one bucket per size, as padding blocks are free where attention reads the cache in place."""
    sizes = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], max(spacing, 0))
    rows = bucket_sizes(limits.max_decode_rows, multiples[1], max(spacing, 0))
    prefill = {Bucket("prefill", tokens, limits.num_kv_blocks) for tokens in sizes}
    return prefill | {Bucket("decode", count, max_context_blocks(limits, count)) for count in rows}


def _fallback_buckets(
    limits: Limits, multiples: tuple[int, int], spacing: int, whole_prompts: bool
) -> set[Bucket]:
    """Returns the fallback runner's buckets. With `whole_prompts`, each prompt is prefilled in one step."""
    size, spacing = limits.block_size, spacing + 2
    widths = bucket_sizes(limits.max_blocks_per_request, ceil_div(multiples[0], size), spacing)
    lengths = {blocks: limits.row_width(blocks) for blocks in widths}
    chunks = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], spacing + 1)
    prefill = {
        Bucket("prefill", length if whole_prompts else min(tokens, length), blocks)
        for blocks, length in lengths.items()
        for tokens in chunks
    }
    rows = {1, *bucket_sizes(limits.max_decode_rows, multiples[1], spacing)}
    decode = {Bucket("decode", count, blocks) for count in rows for blocks in widths}
    return prefill | {
        bucket for bucket in decode if bucket.tokens * bucket.blocks <= max_fallback_blocks(limits)
    }
