"""The shapes: ladders of sizes, thinned until they are few enough to warm."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.specs import DeviceSpec, ModelSpec, RunnerKind

MAX_MODEL_BUCKETS = 64
# Tokens of context, on average over a step: those of a benchmark, and a little more than those of a chat.
_SHORT, _USUAL = 256, 768

# The fallback runner copies its rows out of the pool, and this keeps the copy to a part of the pool's size.
_DENSE_DIVISOR = 2

BucketKind = Literal["prefill", "decode", "sample"]


class Bucket(Struct, frozen=True, order=True):
    """
    prefill: `tokens` of any number of prompts, packed, and `blocks` of context cached before them.
    decode: `tokens` rows of one token, and the `blocks` of all their contexts in one list.
    sample: `tokens` rows through the head and the sampler.

    For the fallback runner a prefill is of one prompt, and `blocks` is each row's width, new tokens included.
    """

    kind: BucketKind
    tokens: int
    blocks: int = 0

    def __str__(self) -> str:
        text = f"{self.kind} {self.tokens}"
        return text if self.kind == "sample" else f"{text} x {self.blocks} blocks"


class Buckets(Struct, frozen=True, kw_only=True):
    """Each list ascends, and its last shape covers every step that the limits admit."""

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


def bucket_sizes(limit: int, multiple: int, thinning: int) -> list[int]:
    """Multiples of `multiple` below `limit`, from the first, and then `limit` itself.

    Thinning n gives the powers of 2**n times the multiple. 0 has two sizes in each doubling (4, 6, 8 ...),
    and -1 has four (4, 5, 6, 7, 8, 10 ...).
    """
    powers = [1 << exponent for exponent in range(0, limit.bit_length(), max(thinning, 1))]
    leads = range(1, 2 << (1 - thinning)) if thinning < 1 else [1]
    factors = sorted({lead * power for lead in leads for power in powers})
    return [factor * multiple for factor in factors if factor * multiple < limit] + [limit]


def training_lengths(model: ModelSpec, device: DeviceSpec) -> list[int]:
    """Of a micro-batch. Where each costs a compilation, they are few."""
    multiple, thinning = (16, -1) if device.attends_in_place else (128, 1)
    return (
        bucket_sizes(model.adapters.training_tokens, multiple, thinning)
        if model.adapters.training_tokens
        else []
    )


def multiples(config: Config, limits: Limits) -> tuple[int, int]:
    """Of a prefill's tokens, and of a decode's rows."""
    return config.buckets.pad_sequence_to_multiple_of or min(
        limits.block_size, 32
    ), config.buckets.batch_bucket_size or 1


def most_blocks(limits: Limits, rows: int) -> int:
    return min(rows * limits.blocks_per_request, limits.pool_blocks)


def dense_blocks(limits: Limits) -> int:
    """The most that the rows of one of the fallback runner's steps take, padding included."""
    return max(most_blocks(limits, limits.decode_rows) // _DENSE_DIVISOR, limits.blocks_per_request)


def with_shapes(buckets: Buckets, shapes: Sequence[Bucket]) -> Buckets:
    """These in place of all but the largest. They may be from a launch with other limits."""

    def within(largest: Bucket) -> tuple[Bucket, ...]:
        fitting = (
            Bucket(shape.kind, min(shape.tokens, largest.tokens), min(shape.blocks, largest.blocks))
            for shape in shapes
            if shape.kind == largest.kind and shape.tokens > 0 and shape.blocks >= (shape.kind == "decode")
        )
        return tuple(sorted({*fitting, largest}))

    return replace(buckets, prefill=within(buckets.prefill[-1]), decode=within(buckets.decode[-1]))


def _in_place_shapes(limits: Limits, multiples: tuple[int, int], thinning: int) -> set[Bucket]:
    """Padding blocks cost nothing there, so each size needs one shape."""
    sizes = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], max(thinning, 0))
    rows = bucket_sizes(limits.decode_rows, multiples[1], max(thinning, 0))
    prefill = {Bucket("prefill", tokens, limits.pool_blocks) for tokens in sizes}
    return prefill | {Bucket("decode", count, most_blocks(limits, count)) for count in rows}


def _flat_shapes(limits: Limits, multiples: tuple[int, int], thinning: int) -> set[Bucket]:
    """Fine sizes for the usual context, and coarse ones for the others.

    Long contexts also use the fine shapes, with rows to spare: a padded row costs less than its blocks.
    """
    longest, coarse = limits.blocks_per_request, max(thinning, 0) + 2
    short, usual = (min(ceil_div(tokens, limits.block_size), longest) for tokens in (_SHORT, _USUAL))

    def prefill(thinning: int, *contexts: int) -> set[Bucket]:
        sizes = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], thinning)
        return {Bucket("prefill", tokens, blocks) for tokens in sizes for blocks in contexts}

    def decode(thinning: int, context: int) -> set[Bucket]:
        rows = bucket_sizes(limits.decode_rows, multiples[1], thinning)
        return {Bucket("decode", count, min(count * context, limits.pool_blocks)) for count in rows}

    rows, most = limits.decode_rows, most_blocks(limits, limits.decode_rows)
    shapes = prefill(thinning, usual) | prefill(coarse, longest) | prefill(coarse + 1, 0)
    if longest // 4 > 2 * usual:
        shapes |= prefill(coarse + 1, longest // 4)
    shapes |= decode(thinning, usual) | decode(coarse, short) | decode(coarse, longest)
    return shapes | {
        Bucket("decode", rows, blocks) for blocks in bucket_sizes(most, rows * usual, coarse - 1)
    }


def _dense_shapes(limits: Limits, multiples: tuple[int, int], thinning: int, whole: bool) -> set[Bucket]:
    """With `whole`, a prompt is read from its start, in one step."""
    size, thinning = limits.block_size, thinning + 2
    widths = bucket_sizes(limits.blocks_per_request, ceil_div(multiples[0], size), thinning)
    lengths = {blocks: limits.row_width(blocks) for blocks in widths}
    chunks = bucket_sizes(limits.max_batch_prefill_tokens, multiples[0], thinning + 1)
    prefill = {
        Bucket("prefill", length if whole else min(tokens, length), blocks)
        for blocks, length in lengths.items()
        for tokens in chunks
    }
    rows = {1, *bucket_sizes(limits.decode_rows, multiples[1], thinning)}
    decode = {Bucket("decode", count, blocks) for count in rows for blocks in widths}
    return prefill | {shape for shape in decode if shape.tokens * shape.blocks <= dense_blocks(limits)}


def plan_buckets(
    config: Config, limits: Limits, attends_in_place: bool, runner: RunnerKind = "paged"
) -> Buckets:
    draw = _in_place_shapes if attends_in_place else _flat_shapes
    if runner != "paged":
        draw = partial(_dense_shapes, whole=runner == "optimum-habana")
    thinning, steps = -1, multiples(config, limits)
    while len(shapes := sorted(draw(limits, steps, thinning))) > MAX_MODEL_BUCKETS:
        thinning += 1
    prefill, decode = ([shape for shape in shapes if shape.kind == kind] for kind in ("prefill", "decode"))
    prompt_rows_multiple = config.buckets.prefill_batch_bucket_size or 1
    sample_rows = set(bucket_sizes(limits.decode_rows, steps[1], max(thinning, 0)))
    sample_rows.update(bucket_sizes(limits.max_batch_size, prompt_rows_multiple, max(thinning, 1)))
    return Buckets(
        prefill=tuple(prefill),
        decode=tuple(decode),
        sample=tuple(Bucket("sample", rows) for rows in sorted(sample_rows)),
        prompt_rows_multiple=prompt_rows_multiple,
    )
