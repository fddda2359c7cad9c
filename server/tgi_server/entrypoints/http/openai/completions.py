"""POST /v1/completions."""

from collections.abc import Sequence
from typing import cast

from msgspec.structs import astuple, replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import read_generation_body
from tgi_server.entrypoints.http.errors import BatchSizeError, SuffixError
from tgi_server.entrypoints.http.openai.schema import CompletionChoice, CompletionLogprobs, CompletionRequest
from tgi_server.entrypoints.http.openai.shared import (
    FINISH_REASONS,
    Reply,
    read_options,
    top_tokens,
)
from tgi_server.entrypoints.http.responses import EventStream
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.output_processor import FinishReason, OutputProcessor, TokenDelta
from tgi_server.frontend.routing.replica_pool import Model
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import ScoredToken

_DIALECT = Dialect()


async def completions(request: Request) -> Response:
    return await answer(request, await read_generation_body(request, CompletionRequest))


async def answer(request: Request, body: CompletionRequest) -> Response:
    service = service_of(request)
    with service.metrics.counting_refusal():
        prompts, options, dialect = read_request(body, service.config.server.max_client_batch_size)
    generation = service.generate(request, prompts or [new_document(service.ready_model())], options, dialect)
    reply = CompletionReply(generation, body)
    if body.stream:
        return EventStream(generation, reply, echoes_prompt=bool(body.echo))
    return await reply.complete(echoes_prompt=bool(body.echo))


def read_request(body: CompletionRequest, max_prompts: int) -> tuple[list[Prompt], Options, Dialect]:
    """Reads a body without the model. A null `prompt` gives no prompts, and stands for `new_document`."""
    if body.suffix:
        raise SuffixError("`suffix` is not supported by this server; leave it out")
    prompts = _prompts(body, max_prompts)
    score_prompt = bool(body.echo) and body.logprobs is not None
    options = read_options(
        body, max_tokens=body.max_tokens, top_n_tokens=body.logprobs, score_prompt=score_prompt
    )
    if options.temperature is None:
        options = replace(options, temperature=1.0)
    return prompts, options, _DIALECT


def _prompts(body: CompletionRequest, limit: int) -> list[Prompt]:
    """Returns the prompts. `prompt` is a string, a list of token ids, or a list of those."""
    if body.prompt is None:
        return []
    if isinstance(body.prompt, str):
        return [body.prompt]
    prompts: list[Prompt] = [item for item in body.prompt if not isinstance(item, int)]
    if not prompts:
        return [cast(list[int], body.prompt)]
    if len(prompts) < len(body.prompt):
        raise ValidationError("`prompt` cannot mix token ids with whole prompts")
    if len(prompts) > limit:
        raise BatchSizeError(
            f"`prompt` must list at most {limit} prompts. Given: {len(prompts)} (--max-client-batch-size)"
        )
    return prompts


def new_document(model: Model) -> list[int]:
    """Returns the start token, or else the end token, which then lies between the documents of training."""
    info, validator = model
    return validator.tokenizer.encode("")[:1] or list(info.tokenizer.eos_ids[:1])


class CompletionReply(Reply):
    _has_one_prompt = False

    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, body, id_prefix="cmpl", kind="text_completion")
        self._echo = bool(body.echo)
        self._with_logprobs = body.logprobs is not None
        self._text_offsets: dict[int, int] = {}  # of the next token, for each choice that has begun
        self._is_truncated = body.truncate_prompt_tokens is not None
        # Each prompt is echoed once, and is found by its first answer.
        self._echoes: dict[OutputProcessor, tuple[str, CompletionLogprobs]] = {}

    def whole(self, choice: Choice) -> CompletionChoice:
        return self._choice(choice, choice.answer.deltas, choice.answer.finish_reason)

    def delta(self, choice: Choice, delta: TokenDelta) -> bytes:
        if self._echo or self._with_logprobs:
            part = self._choice(choice, (delta,), delta.finish_reason)
        else:
            part = CompletionChoice(choice.index, delta.released, None, FINISH_REASONS[delta.finish_reason])
        return self._event(choice, delta, part)

    def _choice(
        self, choice: Choice, deltas: Sequence[TokenDelta], finish_reason: FinishReason | None
    ) -> CompletionChoice:
        """Returns the next part of a choice. With `echo`, the first part starts with the prompt."""
        logprobs = CompletionLogprobs() if self._with_logprobs else None
        offset = self._text_offsets.get(choice.index)
        text = ""
        if self._echo and offset is None:
            if (first := choice.first_answer) not in self._echoes:
                self._echoes[first] = self._echoed_prompt(first)
            text, of_prompt = self._echoes[first]
            if logprobs is not None:
                logprobs = CompletionLogprobs(*map(list, astuple(of_prompt)))
        offset = offset or len(text)
        for delta in deltas:
            if logprobs is not None and delta.token is not None:
                self._add_token(logprobs, delta.token.id, delta.token, offset)
            offset += len(delta.text)
            text += delta.released
        self._text_offsets[choice.index] = offset
        return CompletionChoice(choice.index, text, logprobs, FINISH_REASONS[finish_reason])

    def _echoed_prompt(self, answer: OutputProcessor) -> tuple[str, CompletionLogprobs]:
        tokens, logprobs = answer.prompt_tokens(), CompletionLogprobs()
        names = self._generation.tokenizer.special_tokens
        original = None if self._is_truncated else answer.valid.prompt_text
        text = original or "".join(names.get(token.id, token.text) for token in tokens)
        if self._with_logprobs:
            offset = 0
            for token in tokens:
                self._add_token(logprobs, token.id, token.score, offset)
                # What the tokenizer added itself, such as a start token, is not in the text.
                spelling = names.get(token.id, token.text)
                if token.id not in names or text.startswith(spelling, offset):
                    offset = min(offset + len(spelling), len(text))
        return text, logprobs

    def _add_token(
        self, logprobs: CompletionLogprobs, token_id: int, score: ScoredToken | None, offset: int
    ) -> None:
        logprobs.tokens.append(self._label(token_id))
        logprobs.text_offset.append(offset)
        if score is None:
            logprobs.token_logprobs.append(None)
            logprobs.top_logprobs.append(None)
            return
        # As OpenAI does, list the token itself even when it is not among the likeliest.
        top: dict[str, float] = {}
        for top_id, logprob in (
            *top_tokens(score, self._generation.options.top_n_tokens),
            (score.id, score.logprob),
        ):
            top.setdefault(self._label(top_id), logprob)
        logprobs.token_logprobs.append(score.logprob)
        logprobs.top_logprobs.append(top)
