"""The shapes: ladders of sizes, thinned until they are few enough to warm."""

from typing import Literal

from msgspec import Struct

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


def ladder(limit: int, multiple: int, thinning: int) -> list[int]:
    """Multiples of `multiple` below `limit`, from the first, and then `limit` itself.

    Thinning 0 gives 1, 2, 3, 4, 6, 8, 12 ... times the multiple, and thinning n the powers of 2**n.
    """
    powers = [1 << exponent for exponent in range(0, limit.bit_length(), max(thinning, 1))]
    factors = powers if thinning else sorted(powers + [3 * power for power in powers])
    return [factor * multiple for factor in factors if factor * multiple < limit] + [limit]


def plan_buckets(config: Config, limits: Limits, attends_in_place: bool) -> Buckets:
    row_multiple = config.batch_bucket_size or 1
    token_multiple = config.pad_sequence_to_multiple_of or limits.block_size
    prompt_rows_multiple = config.prefill_batch_bucket_size or 1

    def decode_shapes(row_thinning: int, block_thinning: int) -> list[Shape]:
        shapes, fewest_rows = [], 1
        for rows in ladder(limits.decode_rows, row_multiple, row_thinning):
            most = min(rows * limits.blocks_per_request, limits.pool_blocks)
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
