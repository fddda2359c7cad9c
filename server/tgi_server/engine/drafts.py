"""Speculation: guesses from a request's own text ride along in a decode step, as further rows.

A guess's row is what the next step's row would be if the guess were right, with the same position and so
the same randomness. Its result is used only then, so the tokens are those of plain decoding.
"""

from functools import cached_property
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import Chunk, ChunkResult, Step
from tgi_server.planner.limits import DRAFT_ROWS, ceil_div
from tgi_server.protocol.messages import Output

_MATCH_LENGTHS = (4, 3, 2)


class Matcher:
    """Indexes a text as it grows, so that a guess costs the same however long that is."""

    def __init__(self) -> None:
        self._followed_at: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, token_ids: list[int], count: int) -> list[int]:
        """What followed the last time that the text ended as it does now."""
        for end in range(self._indexed, len(token_ids)):
            for length in _MATCH_LENGTHS:
                if length <= end:
                    self._followed_at[tuple(token_ids[end - length : end])] = end
        self._indexed = len(token_ids)
        for length in _MATCH_LENGTHS:
            if start := self._followed_at.get(tuple(token_ids[-length:])):
                return [token_ids[start + index % (len(token_ids) - start)] for index in range(count)]
        return []


class DraftingScheduler(Scheduler):
    """Guesses take only rows and blocks that no request needs."""

    @cached_property
    def _matchers(self) -> WeakKeyDictionary[Sequence, Matcher]:
        return WeakKeyDictionary()

    def schedule(self) -> Step | None:
        if self._in_flight:  # a guess starts from the last token
            return None
        step = super().schedule()
        if step is None or step.bucket.kind != "decode":
            return step
        chunks = list(step.chunks)
        most_rows = min(max(DRAFT_ROWS, step.bucket.tokens), self._largest_decode.tokens)
        listed = sum(len(chunk.block_ids) for chunk in chunks)
        for chunk, sequence in zip(step.chunks, self._in_flight[0], strict=True):
            for row in self._draft_rows(sequence, chunk, most_rows - len(chunks)):
                if listed + len(row.block_ids) > self._largest_decode.blocks:
                    break
                chunks.append(row)
                listed += len(row.block_ids)
        self.draft_tokens += len(chunks) - len(step.chunks)
        return self._decode_step(tuple(chunks), listed)

    def record(self, step: Step, results: list[ChunkResult]) -> list[Output]:
        plain = len(self._in_flight[0])
        outputs = super().record(replace(step, chunks=step.chunks[:plain]), results[:plain])
        for row, result in zip(step.chunks[plain:], results[plain:], strict=True):
            sequence = self.running.get(row.request_id)
            # After a wrong guess the sequence lags behind its later rows, which then match no more.
            if sequence is not None and tuple(sequence.token_ids[row.start :]) == row.token_ids:
                self.accepted_draft_tokens += 1
                outputs += super().record(replace(step, chunks=self._launch([(sequence, 1)])), [result])
        return outputs

    def _draft_rows(self, sequence: Sequence, chunk: Chunk, spare_rows: int) -> list[Chunk]:
        request = sequence.request
        count = min(self._limits.draft_tokens, spare_rows, request.max_new_tokens - sequence.generated - 1)
        # Penalty counts and grammars advance one token a step.
        if count <= 0 or request.sampling.has_penalty or request.grammar is not None:
            return []
        rows, matcher = [], self._matchers.setdefault(sequence, Matcher())
        for position, token_id in enumerate(matcher.propose(sequence.token_ids, count), chunk.end):
            blocks = ceil_div(position + 1, self._limits.block_size)
            if blocks > len(sequence.blocks):
                if self.pool.available <= len(self.running):
                    break
                sequence.blocks.append(self.pool.allocate())
            block_ids = tuple(sequence.blocks[:blocks])
            rows.append(replace(chunk, start=position, token_ids=(token_id,), block_ids=block_ids))
        return rows
