"""The two ways in which a step's requests fill a bucket: packed end to end, or padded to the widest."""

from typing import Protocol

from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan


class Packing(Protocol):
    max_prompts: int  # in one prefill step

    def prefill_blocks(self, start: int, end: int) -> int:
        """Returns how many of a bucket's blocks the chunk of tokens from `start` to `end` takes."""

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        """Returns the position at which a chunk must begin in this bucket, which is at most `start`."""

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        """Returns the blocks that a decode step takes with one more row, or None if no bucket holds it."""


class Packed:
    """The paged path's packing, in which a step lists each request's blocks one after another."""

    def __init__(self, plan: Plan) -> None:
        self.max_prompts = plan.limits.max_batch_size
        self._block_size = plan.limits.block_size
        self._max_decode_blocks = plan.buckets.decode[-1].blocks

    def prefill_blocks(self, start: int, end: int) -> int:
        return ceil_div(start, self._block_size)

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        return start

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        # A shared block is listed once for each request, so the list can outgrow the pool.
        return blocks + row_blocks if blocks + row_blocks <= self._max_decode_blocks else None


class Padded:
    """The fallback runner's packing, in which every row is as wide as the widest."""

    max_prompts = 1

    def __init__(self, plan: Plan, buckets: BucketManager) -> None:
        self._limits = plan.limits
        self._buckets = buckets

    def prefill_blocks(self, start: int, end: int) -> int:
        return ceil_div(end, self._limits.block_size)

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        # Where the context and the padding would overflow the row, earlier tokens replace the padding.
        return min(start, self._limits.row_width(bucket.blocks) - bucket.tokens)

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        widest = max(blocks, row_blocks)
        return widest if self._buckets.find("decode", rows + 1, widest) else None
