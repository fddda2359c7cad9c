"""The shapes: ladders of sizes, thinned until they are few enough to warm."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tgi_protocol.config import Config
from tgi_server.plan.limits import Limits, ceil_div

MAX_MODEL_SHAPES = 64

ShapeKind = Literal["prefill", "decode", "sample"]


class Shape(Struct, frozen=True, order=True):
    """
    prefill: `tokens` of any number of prompts, packed, and `blocks` of context cached before them.
    decode: `tokens` rows of one token, and the `blocks` of all their contexts in one list.
    sample: `tokens` rows through the head and the sampler.
    """

    kind: ShapeKind
    tokens: int
    blocks: int = 0

    def __str__(self) -> str:
        text = f"{self.kind} {self.tokens}"
        return text if self.kind == "sample" else f"{text} x {self.blocks} blocks"


class Buckets(Struct, frozen=True, kw_only=True):
    """Each list ascends, and its last shape covers every step that the limits admit."""

    prefill: tuple[Shape, ...]
    decode: tuple[Shape, ...]
    sample: tuple[Shape, ...]
    prompt_rows_multiple: int

    @property
    def all(self) -> tuple[Shape, ...]:
        return self.prefill + self.decode + self.sample

    @property
    def most_tokens(self) -> int:
        return max(self.prefill[-1].tokens, self.decode[-1].tokens)


def ladder(limit: int, multiple: int, thinning: int) -> list[int]:
    """Multiples of `multiple` below `limit`, from the first, and then `limit` itself.

    Thinning 0 gives 1, 2, 3, 4, 6, 8, 12 ... times the multiple, and thinning n the powers of 2**n.
    """
    powers = [1 << exponent for exponent in range(0, limit.bit_length(), max(thinning, 1))]
    factors = powers if thinning else sorted(powers + [3 * power for power in powers])
    return [factor * multiple for factor in factors if factor * multiple < limit] + [limit]


def multiples(config: Config, limits: Limits) -> tuple[int, int]:
    """Of a prefill's tokens, and of a decode's rows."""
    return config.pad_sequence_to_multiple_of or limits.block_size, config.batch_bucket_size or 1


def most_blocks(limits: Limits, rows: int) -> int:
    return min(rows * limits.blocks_per_request, limits.pool_blocks)


def with_shapes(buckets: Buckets, shapes: Sequence[Shape]) -> Buckets:
    """These in place of all but the largest. They may be from a launch with other limits."""

    def within(largest: Shape) -> tuple[Shape, ...]:
        fitting = (
            Shape(shape.kind, min(shape.tokens, largest.tokens), min(shape.blocks, largest.blocks))
            for shape in shapes
            if shape.kind == largest.kind and shape.tokens > 0 and shape.blocks >= (shape.kind == "decode")
        )
        return tuple(sorted({*fitting, largest}))

    return replace(buckets, prefill=within(buckets.prefill[-1]), decode=within(buckets.decode[-1]))


def plan_buckets(config: Config, limits: Limits, attends_in_place: bool) -> Buckets:
    token_multiple, row_multiple = multiples(config, limits)
    prompt_rows_multiple = config.prefill_batch_bucket_size or 1

    def decode_shapes(row_thinning: int, block_thinning: int) -> list[Shape]:
        shapes, fewest_rows = [], 1
        for rows in ladder(limits.decode_rows, row_multiple, row_thinning):
            most = most_blocks(limits, rows)
            # Every live row lists a block at least, so shorter lists would never be used.
            sizes = [most] if attends_in_place else ladder(most, 1, block_thinning)
            shapes += [Shape("decode", rows, blocks) for blocks in sizes if blocks >= fewest_rows]
            fewest_rows = rows + 1
        return shapes

    def prefill_shapes(token_thinning: int) -> list[Shape]:
        longest = limits.blocks_per_request
        # Three context sizes do: most prompts have none, and a short one is cheap to pad.
        contexts = [limits.pool_blocks] if attends_in_place else sorted({0, ceil_div(longest, 4), longest})
        sizes = ladder(limits.max_batch_prefill_tokens, token_multiple, token_thinning)
        return [Shape("prefill", tokens, blocks) for tokens in sizes for blocks in contexts]

    row_thinning, block_thinning, token_thinning = 0, 1, 0
    while True:
        decode, prefill = decode_shapes(row_thinning, block_thinning), prefill_shapes(token_thinning)
        if len(decode) + len(prefill) <= MAX_MODEL_SHAPES:
            break
        # Decoding takes most of the time, so it keeps about two shapes in three.
        if 2 * len(prefill) > len(decode):
            token_thinning += 1
        elif row_thinning < block_thinning - 1 or row_thinning == 0 or attends_in_place:
            row_thinning += 1
        else:
            block_thinning += 1

    sample_rows = {shape.tokens for shape in decode}
    sample_rows.update(ladder(limits.max_batch_size, prompt_rows_multiple, max(row_thinning, 1)))
    return Buckets(
        prefill=tuple(prefill),
        decode=tuple(decode),
        sample=tuple(Shape("sample", rows) for rows in sorted(sample_rows)),
        prompt_rows_multiple=prompt_rows_multiple,
    )
