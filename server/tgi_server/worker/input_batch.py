"""The host's side of a step: one array goes to the device, and one list comes back.

Integers travel as float32, which is exact below 2**24.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import ChunkResult, Step
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.planner.planner import Plan
from tgi_server.protocol.messages import ScoredToken
from tgi_server.worker.sampling.settings import RowInputs

_NOT_FINITE = "The model produced NaN or infinity for this request. If --dtype is float16, try bfloat16."


class Transfers:
    def __init__(self, plan: Plan, attention: AttentionBackend) -> None:
        self._attention = attention
        self._rows = RowInputs(plan.model.vocab_size, spare_slot=plan.limits.max_batch_size)
        self._most_rows = plan.buckets.sample[-1].tokens
        self._max_tokens = plan.buckets.max_tokens

    def pack(self, step: Step) -> NDArray[np.float32]:
        """Per token: id, position and slot; the attention's part; the sampled rows, and one of padding."""
        chunks, layout = step.chunks, TokenLayout.of(step)
        tokens = np.zeros((3, step.bucket.tokens), np.float32)
        live = tokens[:, : len(layout.owners)]
        live[0] = [token_id for chunk in chunks for token_id in chunk.token_ids]
        live[1] = layout.positions
        live[2] = np.array([chunk.slot for chunk in chunks])[layout.owners]
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        last_rows = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.sampling]
        sampled = [chunk for chunk in chunks if chunk.sampling]
        rows = self._rows.table(min(step.bucket.tokens, self._most_rows) + 1, last_rows, sampled)
        parts = tokens.ravel(), self._attention.describe(step, layout), rows.ravel()
        return np.concatenate(parts, dtype=np.float32)

    def unpack(self, step: Step, report: list[float], scorings: Sequence[list[float]]) -> list[ChunkResult]:
        """Without a sampled row, `report` only says which tokens are finite."""
        finite = report[-self._max_tokens :]
        sampled = self.rows_of(report, step.sample_rows)
        scored = (row for each in scorings for row in self.rows_of(each, step.score_rows))
        results, at = [], 0
        for chunk in step.chunks:
            is_sound = all(finite[at : (at := at + len(chunk.token_ids))])
            token, top = None, chunk.top_n_tokens
            scores: tuple[ScoredToken, ...] = ()
            if chunk.sampling:
                token = scored_token(next(sampled), top)
                is_sound = is_sound and math.isfinite(token.logprob)
            if chunk.score_ids:
                scores = tuple(scored_token(row, top) for row in islice(scored, len(chunk.score_ids)))
                is_sound = is_sound and all(math.isfinite(each.logprob) for each in scores)
            results.append(
                ChunkResult(token=token, prompt_scores=scores) if is_sound else ChunkResult(error=_NOT_FINITE)
            )
        return results

    def rows_of(self, report: list[float], rows: int) -> Iterator[list[float]]:
        """Each is an id, its log-probability, and perhaps the top ids and then theirs."""
        end = len(report) - self._max_tokens
        width = end // rows
        for at in range(0, end, width):
            yield report[at : at + width]


def scored_token(row: list[float], top_n_tokens: int) -> ScoredToken:
    if not top_n_tokens:
        return ScoredToken(int(row[0]), row[1])
    logprobs = tuple(each for each in row[len(row) // 2 + 1 :][:top_n_tokens] if each > -math.inf)
    return ScoredToken(int(row[0]), row[1], tuple(map(int, row[2 : 2 + len(logprobs)])), logprobs)
