"""The results that `LLM` returns, which follow vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.protocol.messages import ScoredToken

Logprobs = dict[int, float]  # by token id: the token that is there, and then the likeliest


@dataclass(frozen=True)
class CompletionOutput:
    """One answer to a prompt. If the engine could not finish it, it has an `error` and the tokens so far."""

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
    """A prompt, and its answers."""

    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None


async def complete(generation: Generation, params: SamplingParams) -> RequestOutput:
    """Runs a generation of one prompt to its end, and returns its result."""
    await generation.complete()
    first, prompt_logprobs = generation.choices[0].first_answer, None
    if params.prompt_logprobs is not None:
        scores = [token.score for token in first.prompt_tokens() if token.score]
        prompt_logprobs = [None, *_logprobs(scores, params.prompt_logprobs)]
    return RequestOutput(
        prompt=first.valid.prompt_text,
        prompt_token_ids=list(first.valid.request.prompt_ids),
        outputs=[_completion(choice, params.logprobs) for choice in generation.choices],
        prompt_logprobs=prompt_logprobs,
    )


def _completion(choice: Choice, top_count: int | None) -> CompletionOutput:
    answer, tokens = choice.answer, choice.answer.tokens
    return CompletionOutput(
        index=choice.index,
        text=answer.text,
        token_ids=[token.id for token in tokens],
        finish_reason="error" if choice.error else "length" if answer.finish_reason == "length" else "stop",
        cumulative_logprob=sum(token.logprob for token in tokens),
        logprobs=None if top_count is None else _logprobs(tokens, top_count),
        score=choice.score,
        error=str(choice.error) if choice.error else None,
    )


def _logprobs(tokens: Sequence[ScoredToken], top_count: int) -> list[Logprobs]:
    return [
        {token.id: token.logprob} | dict(zip(token.top_ids[:top_count], token.top_logprobs, strict=False))
        for token in tokens
    ]
