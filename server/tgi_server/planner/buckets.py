"""Buckets: the fixed tensor shapes that steps are padded to.

Each bucket costs a compilation at warmup, so their sizes are spaced out until there are few enough. The
operator may also list them, with --prefill-buckets and --decode-buckets.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.specs import DeviceSpec, ModelSpec, RunnerKind
from tgi_server.protocol.errors import ConfigError

MAX_MODEL_BUCKETS = 64  # prefill and decode buckets together
# A request's average context, in tokens: that of a benchmark, and a little more than that of a chat.
_SHORT_CONTEXT, _TYPICAL_CONTEXT = 256, 768

# The fallback runner copies its rows out of the KV cache. This limits the copy to a fraction of the cache.
_FALLBACK_POOL_DIVISOR = 2

BucketKind = Literal["prefill", "decode", "sample"]


class Bucket(Struct, frozen=True, order=True):
    """The padded size of one step.

    - prefill: `tokens` packed from any number of prompts, after `blocks` of cached context.
    - decode: `tokens` rows of one token each, and the `blocks` of all their contexts in one flat list.
    - sample: `tokens` rows through the LM head and the sampler.

    For the fallback runner, a prefill has one prompt, and `blocks` is the width of each row, including its
    new tokens.
    """

    kind: BucketKind
    tokens: int
    blocks: int = 0

    def __str__(self) -> str:
        text = f"{self.kind} {self.tokens}"
        return text if self.kind == "sample" else f"{text} x {self.blocks} blocks"


class Buckets(Struct, frozen=True, kw_only=True):
    """A plan's buckets. Each list is sorted, and its last bucket holds every step that the limits allow."""

    prefill: tuple[Bucket, ...]
    decode: tuple[Bucket, ...]
    sample: tuple[Bucket, ...]
    prompt_rows_multiple: int

    @property
    def all(self) -> tuple[Bucket, ...]:
        return self.prefill + self.decode + self.sample

    @property
    def max_tokens(self) -> int:
        return max(self.prefill[-1].tokens, self.decode[-1].tokens)


def bucket_sizes(limit: int, multiple: int, spacing: int) -> list[int]:
    """Returns ascending multiples of `multiple` that are below `limit`, and then `limit` itself.

    A larger `spacing` gives fewer sizes. From 1 up, each size is 2**spacing times the one before. 0 gives two
    sizes in each doubling (4, 6, 8 ...), and -1 gives four (4, 5, 6, 7, 8, 10 ...).
    """
    powers = [1 << exponent for exponent in range(0, limit.bit_length(), max(spacing, 1))]
    mantissas = range(1, 2 << (1 - spacing)) if spacing < 1 else [1]
    factors = sorted({mantissa * power for mantissa in mantissas for power in powers})
    return [factor * multiple for factor in factors if factor * multiple < limit] + [limit]


def training_lengths(model: ModelSpec, device: DeviceSpec) -> list[int]:
    """Returns the padded lengths of training micro-batches. There are few where each must be compiled."""
    multiple, spacing = (16, -1) if device.attends_in_place else (128, 1)
    max_tokens = model.adapters.training_tokens
    return bucket_sizes(max_tokens, multiple, spacing) if max_tokens else []


def bucket_multiples(config: Config, limits: Limits) -> tuple[int, int]:
    """Returns the multiples that a prefill's tokens and a decode's rows are rounded up to."""
    token_multiple = config.buckets.pad_sequence_to_multiple_of or min(limits.block_size, 32)
    return token_multiple, config.buckets.batch_bucket_size or 1


def max_context_blocks(limits: Limits, rows: int) -> int:
    """Returns the most blocks that the contexts of `rows` requests can take together."""
    return min(rows * limits.max_blocks_per_request, limits.num_kv_blocks)


def max_fallback_blocks(limits: Limits) -> int:
    """Returns the most blocks that one step of the fallback runner may copy, including padding."""
    return max(
        max_context_blocks(limits, limits.max_decode_rows) // _FALLBACK_POOL_DIVISOR,
        limits.max_blocks_per_request,
    )


def replace_buckets(buckets: Buckets, replacements: Sequence[Bucket]) -> Buckets:
    """Replaces all but the largest prefill and decode buckets.

    `replacements` may come from a launch with other limits, so each is clamped to the largest.
    """

    def within(largest: Bucket) -> tuple[Bucket, ...]:
        fitting = (
            Bucket(bucket.kind, min(bucket.tokens, largest.tokens), min(bucket.blocks, largest.blocks))
            for bucket in replacements
            if bucket.kind == largest.kind
            and bucket.tokens > 0
            and bucket.blocks >= (bucket.kind == "decode")
        )
        return tuple(sorted({*fitting, largest}))

    return replace(buckets, prefill=within(buckets.prefill[-1]), decode=within(buckets.decode[-1]))


def _in_place_buckets(limits: Limits, multiples: tuple[int, int], spacing: int) -> set[Bucket]:
    """Returns one bucket per size, as padding blocks are free where attention reads the cache in place."""
    sizes = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], max(spacing, 0))
    rows = bucket_sizes(limits.max_decode_rows, multiples[1], max(spacing, 0))
    prefill = {Bucket("prefill", tokens, limits.num_kv_blocks) for tokens in sizes}
    return prefill | {Bucket("decode", count, max_context_blocks(limits, count)) for count in rows}


def _flat_buckets(limits: Limits, multiples: tuple[int, int], spacing: int) -> set[Bucket]:
    """Returns buckets for flat attention: finely spaced for the typical context, and coarsely for others.

    Long contexts can also use the fine buckets, with rows to spare, since a padded row costs less than its
    blocks.
    """
    longest, coarse = limits.max_blocks_per_request, max(spacing, 0) + 2
    short, typical = (
        min(ceil_div(tokens, limits.block_size), longest) for tokens in (_SHORT_CONTEXT, _TYPICAL_CONTEXT)
    )

    def prefill(spacing: int, *contexts: int) -> set[Bucket]:
        sizes = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], spacing)
        return {Bucket("prefill", tokens, blocks) for tokens in sizes for blocks in contexts}

    def decode(spacing: int, context: int) -> set[Bucket]:
        rows = bucket_sizes(limits.max_decode_rows, multiples[1], spacing)
        return {Bucket("decode", count, min(count * context, limits.num_kv_blocks)) for count in rows}

    rows, max_blocks = limits.max_decode_rows, max_context_blocks(limits, limits.max_decode_rows)
    buckets = prefill(spacing, typical) | prefill(coarse, longest) | prefill(coarse + 1, 0)
    if longest // 4 > 2 * typical:
        buckets |= prefill(coarse + 1, longest // 4)
    buckets |= decode(spacing, typical) | decode(coarse, short) | decode(coarse, longest)
    return buckets | {
        Bucket("decode", rows, blocks) for blocks in bucket_sizes(max_blocks, rows * typical, coarse - 1)
    }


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


def plan_buckets(
    config: Config, limits: Limits, attends_in_place: bool, runner: RunnerKind = "paged"
) -> Buckets:
    """Returns the most finely spaced buckets that number at most `MAX_MODEL_BUCKETS`."""
    generate = _in_place_buckets if attends_in_place else _flat_buckets
    if runner != "paged":
        generate = partial(_fallback_buckets, whole_prompts=runner == "optimum-habana")
    spacing, multiples = -1, bucket_multiples(config, limits)
    while len(buckets := sorted(generate(limits, multiples, spacing))) > MAX_MODEL_BUCKETS:
        spacing += 1
    prefill, decode = ([each for each in buckets if each.kind == kind] for kind in ("prefill", "decode"))
    prompt_rows_multiple = config.buckets.prefill_batch_bucket_size or 1
    sample_rows = set(bucket_sizes(limits.max_decode_rows, multiples[1], max(spacing, 0)))
    sample_rows.update(bucket_sizes(limits.max_batch_size, prompt_rows_multiple, max(spacing, 1)))
    return Buckets(
        prefill=tuple(prefill),
        decode=tuple(decode),
        sample=tuple(Bucket("sample", rows) for rows in sorted(sample_rows)),
        prompt_rows_multiple=prompt_rows_multiple,
    )


def has_manual_buckets(config: Config) -> bool:
    options = config.buckets
    return bool(options.prefill_buckets or options.decode_buckets or options.minimal_buckets)


def apply_manual_buckets(planned: Buckets, config: Config, limits: Limits) -> Buckets:
    """Applies --prefill-buckets, --decode-buckets and --minimal-buckets.

    The largest bucket of each kind always stays, because it holds every step.
    """
    if not has_manual_buckets(config):
        return planned
    options, largest_prefill = config.buckets, planned.prefill[-1]
    prefill = list(_parse_buckets(options.prefill_buckets, largest_prefill, lambda _: largest_prefill.blocks))
    decode = list(
        _parse_buckets(options.decode_buckets, planned.decode[-1], partial(max_context_blocks, limits))
    )
    keeps_planned = not options.minimal_buckets
    chosen = replace_buckets(
        planned,
        [*(prefill or planned.prefill * keeps_planned), *(decode or planned.decode * keeps_planned)],
    )
    if (count := len(chosen.prefill + chosen.decode)) > MAX_MODEL_BUCKETS:
        raise ConfigError(
            f"--prefill-buckets and --decode-buckets make {count} buckets with the planned ones, and "
            f"{MAX_MODEL_BUCKETS} is the most: give fewer, or add --minimal-buckets."
        )
    if keeps_planned and not decode:
        return chosen
    rows = {bucket.tokens for bucket in (*chosen.decode, planned.sample[-1])}
    return replace(chosen, sample=tuple(Bucket("sample", count) for count in sorted(rows)))


def _parse_buckets(
    entries: tuple[str, ...], largest: Bucket, default_blocks: Callable[[int], int]
) -> Iterator[Bucket]:
    """Parses entries of the form `SIZE` or `SIZExBLOCKS`."""
    for entry in entries:
        size, _, blocks = entry.partition("x")
        bucket = Bucket(largest.kind, int(size), int(blocks) if blocks else default_blocks(int(size)))
        min_blocks = bucket.tokens if bucket.kind == "decode" else 0
        if bucket.tokens > largest.tokens or not min_blocks <= bucket.blocks <= largest.blocks:
            raise ConfigError(
                f"--{largest.kind}-buckets cannot have {entry}: the limits allow sizes up to "
                f"{largest.tokens}, with {min_blocks} to {largest.blocks} blocks."
            )
        yield bucket
