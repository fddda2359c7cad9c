"""The results that `LLM` returns, which follow vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tgi_server.entrypoints.http.openai.schema import CalledFunction, ToolCall
from tgi_server.entrypoints.llm.lora import LoRARequest
from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.messages import ScoredToken


class Logprob(float):
    """A token's log-probability: a float that also has the attributes of vLLM's class of this name."""

    __slots__ = ("decoded_token", "rank")
    rank: int | None  # from 1; None if the token is not among the likeliest that were asked for
    decoded_token: str | None

    def __new__(cls, logprob: float, rank: int | None = None, decoded_token: str | None = None) -> "Logprob":
        self = super().__new__(cls, logprob)
        self.rank, self.decoded_token = rank, decoded_token
        return self

    @property
    def logprob(self) -> float:
        return float(self)


Logprobs = dict[int, Logprob]  # by token id: the token that is there, and then the likeliest


@dataclass(frozen=True)
class CompletionOutput:
    """One answer to a prompt. If the engine could not finish it, it has an `error` and the tokens so far."""

    index: int
    text: str  # all that the model wrote, with its thinking and its calls
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"]
    cumulative_logprob: float
    logprobs: list[Logprobs] | None = None
    score: float | None = None  # of a beam: `cumulative_logprob` under the length penalty
    error: str | None = None
    stop_reason: str | int | None = None  # the stop string or the stop token that ended it
    # The parts of `text`, in a chat's answer.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's form

    def finished(self) -> bool:
        return True


@dataclass(frozen=True)
class RequestOutput:
    """A prompt, and its answers. Two results are equal if those are."""

    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    request_id: str = field(default="", compare=False)
    num_cached_tokens: int = field(default=0, compare=False)
    lora_request: LoRARequest | None = field(default=None, compare=False)

    @property
    def finished(self) -> bool:
        return True


async def complete(generation: Generation, params: SamplingParams, *, is_chat: bool) -> RequestOutput:
    """Runs a generation of one prompt to its end, and returns its result."""
    await generation.complete()
    first, tokenizer, prompt_logprobs = generation.choices[0].first_answer, generation.tokenizer, None
    if params.prompt_logprobs is not None:
        scores = [token.score for token in first.prompt_tokens() if token.score]
        prompt_logprobs = [None, *_logprobs(scores, params.prompt_logprobs, tokenizer)]
    return RequestOutput(
        prompt=first.valid.prompt_text,
        prompt_token_ids=list(first.valid.request.prompt_ids),
        outputs=[_completion(choice, params.logprobs, tokenizer, is_chat) for choice in generation.choices],
        prompt_logprobs=prompt_logprobs,
        num_cached_tokens=generation.cached_tokens,
    )


def _completion(
    choice: Choice, top_count: int | None, tokenizer: TextTokenizer, is_chat: bool
) -> CompletionOutput:
    answer, tokens = choice.answer, choice.answer.tokens
    return CompletionOutput(
        index=choice.index,
        text=answer.raw_text,
        token_ids=[token.id for token in tokens],
        finish_reason="error" if choice.error else "length" if answer.finish_reason == "length" else "stop",
        cumulative_logprob=sum(token.logprob for token in tokens),
        logprobs=None if top_count is None else _logprobs(tokens, top_count, tokenizer),
        score=choice.score,
        error=str(choice.error) if choice.error else None,
        stop_reason=answer.stop_reason,
        **(_chat_parts(answer) if is_chat else {}),
    )


def _chat_parts(answer: OutputProcessor) -> dict[str, Any]:
    calls = [ToolCall(call.id, CalledFunction(call.name, call.arguments)) for call in answer.calls]
    return {
        "content": answer.text,
        "reasoning": answer.reasoning or None,
        "tool_calls": msgspec.to_builtins(calls) or None,
    }


def _logprobs(tokens: Sequence[ScoredToken], top_count: int, tokenizer: TextTokenizer) -> list[Logprobs]:
    tables = []
    for token in tokens:
        ranks = {token_id: rank for rank, token_id in enumerate(token.top_ids, 1)}
        top = dict(zip(token.top_ids[:top_count], token.top_logprobs, strict=False))
        values = {token.id: token.logprob} | top
        tables.append(
            {each: Logprob(values[each], ranks.get(each), tokenizer.token_text(each)) for each in values}
        )
    return tables
