"""Reads a step's results on the host, from the one list of floats that the device sends back."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from tgi_server.engine.step import ChunkResult, Step
from tgi_server.protocol.messages import ScoredToken

_NOT_FINITE = "The model produced NaN or infinity for this request. If --dtype is float16, try bfloat16."


def read_results(
    step: Step, report: list[float], prompt_reports: Sequence[list[float]], max_tokens: int
) -> list[ChunkResult]:
    """Returns each chunk's result. A report has the sampled rows, and then `max_tokens` finiteness flags."""
    is_finite = report[-max_tokens:]
    sampled = report_rows(report, step.sample_rows, max_tokens)
    scored = (row for each in prompt_reports for row in report_rows(each, step.score_rows, max_tokens))
    results, end = [], 0
    for chunk in step.chunks:
        is_valid = all(is_finite[end : (end := end + len(chunk.token_ids))])
        token, top_n = None, chunk.top_n_tokens
        scores: tuple[ScoredToken, ...] = ()
        if chunk.sampling:
            token = scored_token(next(sampled), top_n)
            is_valid = is_valid and math.isfinite(token.logprob)
        if chunk.score_ids:
            scores = tuple(scored_token(row, top_n) for row in islice(scored, len(chunk.score_ids)))
            is_valid = is_valid and all(math.isfinite(each.logprob) for each in scores)
        results.append(
            ChunkResult(token=token, prompt_scores=scores) if is_valid else ChunkResult(error=_NOT_FINITE)
        )
    return results


def report_rows(report: list[float], num_rows: int, max_tokens: int) -> Iterator[list[float]]:
    """Yields each row: a token id and its log-probability, then any top ids and their log-probabilities."""
    end = len(report) - max_tokens
    width = end // num_rows
    for start in range(0, end, width):
        yield report[start : start + width]


def scored_token(row: list[float], top_n_tokens: int) -> ScoredToken:
    if not top_n_tokens:
        return ScoredToken(int(row[0]), row[1])
    logprobs = tuple(each for each in row[len(row) // 2 + 1 :][:top_n_tokens] if each > -math.inf)
    return ScoredToken(int(row[0]), row[1], tuple(map(int, row[2 : 2 + len(logprobs)])), logprobs)
