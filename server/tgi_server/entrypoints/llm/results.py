"""What `LLM` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tgi_server.protocol.messages import ScoredToken

Logprobs = dict[int, float]  # by token id: the token that is there, and then the likeliest


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"]
    cumulative_logprob: float
    logprobs: list[Logprobs] | None = None
    score: float | None = None  # of a beam: `cumulative_logprob` under the length penalty
    error: str | None = None


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None


def logprobs_of(tokens: Sequence[ScoredToken], count: int) -> list[Logprobs]:
    return [
        {token.id: token.logprob} | dict(zip(token.top_ids[:count], token.top_logprobs, strict=False))
        for token in tokens
    ]
