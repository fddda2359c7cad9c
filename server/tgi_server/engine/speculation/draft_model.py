"""The proposer of --draft-model, which runs steps of its own on the target's buckets."""

import contextlib
import logging
from collections import deque
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.kv_cache.manager import BlockTables, KVCacheManager
from tgi_server.engine.packing import Packed
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.proposer import Draft
from tgi_server.engine.step import PLACEHOLDER, Chunk, Step
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan, draft_plan

logger = logging.getLogger(__name__)


class _Context:
    """What the draft model's cache holds of one sequence."""

    def __init__(self, tables: BlockTables) -> None:
        self.tables = tables
        self.num_read = tables.num_computed_tokens
        self.draft_ids: list[int] = []  # that it read after those, and that the target may not have accepted


class DraftModelProposer:
    """Keeps a KV cache of its own, with its own prefix cache, and reads a sequence only to draft for it.

    Each draft token is sampled with the request's settings, mask and noise, so it is the target's token
    wherever the two models nearly agree.
    """

    def __init__(self, plan: Plan, buckets: BucketManager, executor: Executor, prefix_caching: bool) -> None:
        assert plan.model.draft is not None
        own, is_head = draft_plan(plan), plan.model.draft.head is not None
        self.is_catching_up = False
        self.kv_cache = KVCacheManager(own, prefix_caching)
        self._limits = plan.limits
        self._buckets = buckets
        self._packing = Packed(own, buckets)
        self._executor = executor
        # At each position a head reads the target's feature and the next token, so it skips the first token.
        self._shift = int(is_head)
        self._feature_group = plan.model.feature_group
        self._max_positions = (not is_head and own.model.max_positions) or plan.limits.max_total_tokens
        self._contexts: dict[Sequence, _Context] = {}
        self._in_flight: deque[tuple[list[Draft], Any]] = deque()
        self._has_failed = False

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            draft.room = max(min(draft.room, self._max_positions + 1 - len(draft.sequence.token_ids)), 0)
        drafts = [draft for draft in drafts if draft.room and self._length(draft.sequence)]
        # A decode step has room for so many tokens of each request.
        width = 1 + max((draft.room for draft in drafts), default=0)
        for draft in drafts:
            self._keep_accepted(draft.sequence)
        try:
            self.is_catching_up = self._catch_up([draft.sequence for draft in drafts], width)
            self._draft([draft for draft in drafts if self._prepare(draft, width)])
        except Exception as error:  # the target's step can still run
            self._forget(drafts, error)

    def release(self, sequence: Sequence) -> None:
        if (context := self._contexts.pop(sequence, None)) is not None:
            self.kv_cache.free(context.tables)

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - self._shift

    def _keep_accepted(self, sequence: Sequence) -> None:
        if (context := self._contexts.get(sequence)) is not None:
            matches = map(eq, context.draft_ids, sequence.token_ids[context.num_read : -1])
            self._mark_read(sequence, context.num_read + sum(takewhile(bool, matches)))

    def _mark_read(self, sequence: Sequence, count: int) -> None:
        context = self._contexts[sequence]
        context.num_read, context.draft_ids = count, []
        if count // self._limits.block_size > context.tables.num_cached:
            self.kv_cache.advance(context.tables, count, lambda index: self._block_hash(sequence, index))

    def _block_hash(self, sequence: Sequence, index: int) -> bytes:
        end = (index + 1) * self._limits.block_size
        return sequence.block_hash(index) + repr(sequence.token_ids[end : end + self._shift]).encode()

    def _open(self, sequence: Sequence) -> _Context | None:
        """Returns a sequence's context, which starts from the prefix cache, or None if there is no room."""
        if sequence not in self._contexts:
            length = self._length(sequence)
            full_blocks = range((length - 1) // self._limits.block_size)
            hashes = (self._block_hash(sequence, index) for index in full_blocks)
            if (tables := self.kv_cache.allocate(length, hashes, len(self._contexts))) is not None:
                self._contexts[sequence] = _Context(tables)
        return self._contexts.get(sequence)

    def _grow(self, context: _Context, num_tokens: int) -> int:
        """Returns how many of so many tokens the context has blocks for, after adding any that are free."""
        tables, size = context.tables, self._limits.block_size
        while tables.num_blocks * size < num_tokens and self.kv_cache.append_block(tables):
            pass
        return min(tables.num_blocks * size, num_tokens)

    def _catch_up(self, sequences: list[Sequence], width: int) -> bool:
        """Runs one prefill step, and no more, since the streams wait for it. Returns whether it had to."""
        spans: dict[Sequence, range] = {}
        room = self._limits.max_batch_prefill_tokens
        for sequence in sequences:
            if (context := self._open(sequence)) is None or self._length(
                sequence
            ) - context.num_read <= width:
                continue
            start = context.num_read
            span = range(start, self._grow(context, min(self._length(sequence) - 1, start + room)))
            if spans and not self._packing.can_pack(list(spans.values()), span):
                break
            if span:
                spans[sequence] = span
            if not (room := room - len(span)):
                break
        if not spans:
            return False
        step = Step(
            bucket=self._buckets.fit(self._packing.prefill_size(list(spans.values()))),
            chunks=tuple(
                self._chunk(each, span.start, self._known(each, span)) for each, span in spans.items()
            ),
            sample_rows=0,
            is_for_draft_model=True,
        )
        self._executor.collect(self._executor.submit(step))
        for sequence, span in spans.items():
            self._mark_read(sequence, span.stop)
        return True

    def _prepare(self, draft: Draft, width: int) -> bool:
        """Returns whether the model is up to date with a draft's sequence, and has blocks to extend it."""
        context, length = self._contexts.get(draft.sequence), self._length(draft.sequence)
        if context is None or length - context.num_read > width:
            return False
        draft.room = max(self._grow(context, length + draft.room - 1) - length + 1, 0)
        return draft.room > 0

    def _draft(self, drafts: list[Draft]) -> None:
        """Runs a decode step for each draft token. Where they can, the steps start from placeholders."""
        sequences = [draft.sequence for draft in drafts]
        needs_tokens = any(each.is_masked or each.needs_last_token for each in sequences)
        index, started = 0, []
        while rows := [draft for draft in drafts if draft.room > len(self._in_flight)]:
            chunks = [self._draft_chunk(draft, index) for draft in rows]
            size = self._packing.decode_size(chunks, sum([len(chunk.block_tables[0]) for chunk in chunks]))
            if (bucket := self._buckets.find(size)) is None:
                break
            sample_rows = self._buckets.fit(Bucket("sample", len(chunks))).tokens
            step = Step(bucket=bucket, chunks=tuple(chunks), sample_rows=sample_rows, is_for_draft_model=True)
            self._in_flight.append((rows, self._executor.submit(step)))
            index, started = index + 1, drafts
            if needs_tokens or self._executor.steps_in_flight == 1:
                self._collect()
        self._collect()
        for draft in started:
            self._mark_read(draft.sequence, self._length(draft.sequence))
            if not self._shift:  # a head read its own features, and will read the target's in their place
                self._contexts[draft.sequence].draft_ids = draft.token_ids[:-1]

    def _collect(self) -> None:
        while self._in_flight:
            rows, handle = self._in_flight.popleft()
            for draft, result in zip(rows, self._executor.collect(handle), strict=True):
                if result.token is None:
                    draft.room = 0
                else:
                    draft.add(result.token.id)

    def _draft_chunk(self, draft: Draft, index: int) -> Chunk:
        """Returns the chunk that samples the draft's token of this index."""
        sequence, sampling = draft.sequence, draft.sequence.request.sampling
        length, history = self._length(sequence), None
        if index:
            start, token_ids = length + index - 1, [PLACEHOLDER if self._in_flight else draft.token_ids[-1]]
        else:
            start = self._contexts[sequence].num_read
            token_ids = self._known(sequence, range(start, length))
            history = sequence.history() if sampling.has_penalty else None
        chunk = self._chunk(sequence, start, token_ids)
        if index and self._shift:
            chunk = replace(chunk, feature_blocks=())
        return replace(chunk, sampling=sampling, history=history, token_mask=draft.masks[-1])

    def _known(self, sequence: Sequence, span: range) -> list[int]:
        return sequence.token_ids[span.start + self._shift : span.stop + self._shift]

    def _chunk(self, sequence: Sequence, start: int, token_ids: list[int]) -> Chunk:
        blocks = ceil_div(start + len(token_ids), self._limits.block_size)
        return Chunk(
            request_id=sequence.request.id,
            slot=sequence.slot,
            start=start,
            token_ids=tuple(token_ids),
            block_tables=self._contexts[sequence].tables.ids(blocks),
            feature_blocks=tuple(sequence.block_tables.groups[self._feature_group]) if self._shift else None,
        )

    def _forget(self, drafts: list[Draft], error: Exception) -> None:
        """Drops the contexts that a failed step may have left half written."""
        level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
        logger.log(level, "A step of the draft model failed. The answers do not change.", exc_info=error)
        while self._in_flight:
            with contextlib.suppress(Exception):
                self._executor.collect(self._in_flight.popleft()[1])
        for draft in drafts:
            self.release(draft.sequence)
