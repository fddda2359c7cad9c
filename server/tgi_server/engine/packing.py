"""The two ways in which a step's requests fill a bucket: packed end to end, or padded to the widest."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Protocol

from tgi_server.engine.step import NULL_BLOCK, Chunk
from tgi_server.planner.attention_shapes import block_list
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.recurrent_shapes import MAX_RECURRENT_PROMPTS

# Every token of a prefill attends to all of the step's context, under a mask. A prompt waits for the next
# step if that makes it cost this much more than a step of its own, which would have padding too.
_MAX_PACKING_LOSS = 1.15


class Packing(Protocol):
    """A prefill's chunks are given as ranges of positions, and a step's unpadded size as a `Bucket`."""

    max_prompts: int  # in one prefill step
    mixes_steps: bool  # whether decode rows cost less in a prefill step than in one of their own

    def prefill_size(self, chunks: Sequence[range]) -> Bucket:
        """Returns the size of a prefill step."""

    def can_pack(self, chunks: Sequence[range], chunk: range) -> bool:
        """Returns whether one more chunk should join a prefill step."""

    def prefill_tokens(self, step: Bucket) -> int:
        """Returns how many of a prefill's tokens to run now. The rest may be cheaper in another step."""

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        """Returns the position at which a chunk must begin in this bucket, which is at most `start`."""

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        """Returns the blocks that a decode step takes with one more row, or None if no bucket holds it."""

    def decode_size(self, chunks: Sequence[Chunk], blocks: int) -> Bucket:
        """Returns the size of a decode step, whose `blocks` are from `add_decode_row`."""


class Packed:
    """The paged path's packing, in which a step lists each request's blocks one after another."""

    def __init__(self, plan: Plan, buckets: BucketManager) -> None:
        self.max_prompts = MAX_RECURRENT_PROMPTS if plan.model.states else plan.limits.max_batch_size
        # Flat attention would score every token of the step against every row's context. A pipeline divides
        # the rows among its steps, and a training pass, a scan or an unsplit image needs the step to itself.
        self.mixes_steps = plan.device.attends_in_place and not (
            plan.parallel.pipeline > 1
            or plan.model.adapters.shares_passes
            or plan.model.states
            or (plan.model.vision and plan.model.vision.unsplit_tokens)
        )
        self._plan = plan
        self._buckets = buckets
        self._block_size = plan.limits.block_size
        self._max_decode_blocks = plan.buckets.decode[-1].blocks
        self._shared_sizes = sorted({bucket.shared for bucket in plan.buckets.decode} - {0})

    def prefill_size(self, chunks: Sequence[range]) -> Bucket:
        blocks = sum([ceil_div(chunk.start, self._block_size) for chunk in chunks])
        # A bucket without blocks has no mask to keep prompts apart.
        return Bucket("prefill", sum(map(len, chunks)), max(blocks, int(len(chunks) > 1)))

    def can_pack(self, chunks: Sequence[range], chunk: range) -> bool:
        plan, size, largest = self._plan, self._block_size, self._plan.buckets.prefill[-1]
        if not largest.holds(packed := self.prefill_size([*chunks, chunk])):
            return False
        if packed.blocks <= 1 or plan.device.attends_in_place:
            return True
        for group in plan.model.cache_groups:
            visible = plan.limits.visible_blocks(group)
            listed = sum([min(ceil_div(each.start, size), visible) for each in (*chunks, chunk)])
            if listed > block_list(largest, group, plan.limits).gathered:
                return False
        apart = sum(plan.cost.seconds(self.prefill_size(each)) for each in (chunks, [chunk]))
        return plan.cost.seconds(packed) <= _MAX_PACKING_LOSS * apart

    def prefill_tokens(self, step: Bucket) -> int:
        if self._plan.device.attends_in_place:  # its kernels skip the padding
            return step.tokens
        buckets, most_blocks = self._buckets, self._plan.buckets.prefill[-1].blocks
        options = {step.tokens: (whole := buckets.seconds[buckets.fit(step)])}
        for first in buckets.warm("prefill"):
            if buckets.seconds[first] >= whole:
                break
            if step.tokens <= 2 * first.tokens and first.blocks >= step.blocks:
                blocks = min(step.blocks + ceil_div(first.tokens, self._block_size), most_blocks)
                second = buckets.fit(Bucket("prefill", step.tokens - first.tokens, blocks))
                options.setdefault(first.tokens, buckets.seconds[first] + buckets.seconds[second])
        return min(options, key=options.__getitem__)

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        return start

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        # A shared block is listed once for each request, so the list can outgrow the pool.
        return blocks + row_blocks if blocks + row_blocks <= self._max_decode_blocks else None

    def decode_size(self, chunks: Sequence[Chunk], blocks: int) -> Bucket:
        limits, groups = self._plan.limits, self._plan.model.cache_groups
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        drafts = limits.draft_tokens if rows > len(chunks) and not self._plan.device.attends_in_place else 0
        if not limits.compaction_blocks:
            return Bucket("decode", rows, blocks, drafts=drafts)
        readers = [
            _readers(chunks, index, limits.visible_blocks(group)) for index, group in enumerate(groups)
        ]

        def size(shared: int) -> Bucket:
            pairs = zip(readers, groups, strict=True)
            lists = [counts[min(shared, limits.visible_blocks(group)) :] for counts, group in pairs]
            listed, repeats = max(map(sum, lists)), max(sum(each) - len(each) for each in lists)
            return Bucket("decode", rows, listed, listed - repeats, shared, drafts)

        if not (plain := size(0)).gathered:
            return plain
        options = ((self._buckets.find(each), each) for each in (plain, *map(size, self._shared_sizes)))
        timed = [(self._buckets.seconds[bucket], each) for bucket, each in options if bucket]
        return min(timed)[1] if timed else plain


def _readers(chunks: Sequence[Chunk], group: int, visible_blocks: int) -> list[int]:
    """Returns how many requests read each block of a layer group, in descending order."""
    # The windows of a request's draft tokens may reach into one more block.
    tables = [chunk.block_tables[group][-visible_blocks - (len(chunk.token_ids) > 1) :] for chunk in chunks]
    counts = Counter(chain.from_iterable(tables))
    del counts[NULL_BLOCK]
    return sorted(counts.values(), reverse=True)


class Padded:
    """The fallback runner's packing, in which every row is as wide as the widest."""

    max_prompts = 1
    mixes_steps = False

    def __init__(self, plan: Plan, buckets: BucketManager) -> None:
        self._limits = plan.limits
        self._buckets = buckets

    def prefill_size(self, chunks: Sequence[range]) -> Bucket:
        (chunk,) = chunks
        return Bucket("prefill", len(chunk), ceil_div(chunk.stop, self._limits.block_size))

    def can_pack(self, chunks: Sequence[range], chunk: range) -> bool:
        return False

    def prefill_tokens(self, step: Bucket) -> int:
        return step.tokens

    def prefill_start(self, start: int, bucket: Bucket) -> int:
        # Where the context and the padding would overflow the row, earlier tokens replace the padding.
        return min(start, self._limits.row_width(bucket.blocks) - bucket.tokens)

    def add_decode_row(self, rows: int, blocks: int, row_blocks: int) -> int | None:
        widest = max(blocks, row_blocks)
        return widest if self._buckets.find(Bucket("decode", rows + 1, widest)) else None

    def decode_size(self, chunks: Sequence[Chunk], blocks: int) -> Bucket:
        return Bucket("decode", len(chunks), blocks)
