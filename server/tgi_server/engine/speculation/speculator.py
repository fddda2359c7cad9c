"""Adds draft tokens to decode steps.

A draft token runs as one more row, just after its request's. That row is what the next step's row would be if
the draft were right, with the same position, mask and penalties, and so the same randomness. Its result is
used only if the draft was right, so the answer is that of plain decoding.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.packing import Packed
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.count import AdaptiveCount
from tgi_server.engine.speculation.proposer import Draft, Proposer
from tgi_server.engine.step import Chunk, Step, join_drafts
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.protocol.messages import Output


class DecodeRows(NamedTuple):
    """The rows of a decode step. A sequence is listed again for each of its draft tokens."""

    sequences: list[Sequence]
    chunks: list[Chunk]
    size: Bucket
    draft_count: int = 0  # what the proposer was asked for


class Speculator:
    """Asks the proposer for as many draft tokens as pay off at the present load."""

    def __init__(
        self,
        plan: Plan,
        buckets: BucketManager,
        kv_cache: KVCacheManager,
        proposer: Proposer,
        eos_ids: frozenset[int],
    ) -> None:
        limits = plan.limits
        self.proposer = proposer
        self.is_drafting = False  # the last decode step's load has a count
        self.fixed_count: int | None = None  # for a benchmark, in the place of the adaptive one
        # For batches of up to 1, 2, 4 ... requests.
        sizes = (min(1 << bits, limits.max_batch_size) for bits in range(_load(limits.max_batch_size) + 1))
        self._counts = [
            AdaptiveCount(max(min(limits.draft_tokens, limits.max_verify_rows // size - 1), 0))
            for size in sizes
        ]
        self._buckets = buckets
        self._packing = Packed(plan, buckets)
        self._kv_cache = kv_cache
        self._eos_ids = eos_ids

    def add_drafts(self, rows: DecodeRows, *, may_draft: bool, spare_blocks: int) -> DecodeRows:
        """Returns the rows with their draft tokens, which leave `spare_blocks` free."""
        adaptive = self._counts[_load(len(rows.chunks))]
        count = adaptive.count if self.fixed_count is None else min(self.fixed_count, adaptive.maximum)
        self.is_drafting = count > 0
        if not (count and may_draft):
            return rows
        drafts = [
            Draft(sequence, self._make_room(sequence, count, spare_blocks), chunk.token_mask, self._eos_ids)
            for sequence, chunk in zip(rows.sequences, rows.chunks, strict=True)
        ]
        self.proposer.propose([draft for draft in drafts if draft.room])
        chunks = [row for pair in zip(drafts, rows.chunks, strict=True) for row in self._rows(*pair)]
        joined = join_drafts(chunks)
        size = self._packing.decode_size(joined, sum([len(chunk.block_tables[0]) for chunk in joined]))
        if self._buckets.find(size) is None:  # many readers of a long prefix may outgrow every bucket
            return rows._replace(draft_count=count)
        return DecodeRows([draft.sequence for draft in drafts for _ in draft.masks], chunks, size, count)

    def record(self, step: Step, outputs: list[Output], seconds: float) -> None:
        """Takes the outputs and the duration of a decode step."""
        tokens = Counter([output.request_id for output in outputs])
        accepted = [max(tokens[chunk.request_id] - 1, 0) for chunk in step.chunks if not chunk.is_draft]
        self._counts[_load(len(accepted))].record(
            step.draft_count,
            seconds,
            accepted,
            has_drafts=len(step.chunks) > len(accepted),
            is_catching_up=self.proposer.is_catching_up,
        )

    def _make_room(self, sequence: Sequence, count: int, spare_blocks: int) -> int:
        """Gives a sequence blocks for up to `count` draft tokens, and returns how many it can have."""
        if sequence.matcher is not None and sequence.matcher.is_slow:
            return 0
        tables, known, size = sequence.block_tables, len(sequence.token_ids), self._kv_cache.block_size
        end = min(known + count, sequence.max_length - 1)
        while tables.num_blocks * size < end and self._kv_cache.append_block(tables, spare_blocks):
            pass
        return max(min(end, tables.num_blocks * size) - known, 0)

    def _rows(self, draft: Draft, chunk: Chunk) -> Iterator[Chunk]:
        yield chunk
        tables, size = draft.sequence.block_tables, self._kv_cache.block_size
        for index, token_id in enumerate(draft.token_ids):
            yield replace(
                chunk,
                start=chunk.end + index,
                token_ids=(token_id,),
                block_tables=tables.ids(ceil_div(chunk.end + index + 1, size)),
                token_mask=draft.masks[index + 1],
                history=None,
                images=(),
                is_draft=True,
            )


def _load(requests: int) -> int:
    return (requests - 1).bit_length()
