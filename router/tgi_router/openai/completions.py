"""POST /v1/completions."""

from collections.abc import Sequence
from typing import cast

from starlette.requests import Request
from starlette.responses import Response

from tgi_protocol.errors import ValidationError
from tgi_protocol.messages import ScoredToken
from tgi_router.bodies import json_response, read_json
from tgi_router.errors import BatchSizeError, SuffixError
from tgi_router.event_stream import EventStream, event
from tgi_router.generation import Choice, Generation
from tgi_router.headers import final_headers
from tgi_router.openai.schema import CompletionChoice, CompletionLogprobs, CompletionRequest, Envelope
from tgi_router.openai.shared import FINISH_REASONS, Reply, read_counts, read_options, token_label
from tgi_router.service import service_of
from tgi_text.answer import Ending, Piece
from tgi_text.options import Dialect
from tgi_text.validation import Prompt

_DIALECT = Dialect()


async def completions(request: Request) -> Response:
    return await answer(request, await read_json(request, CompletionRequest))


async def answer(request: Request, body: CompletionRequest) -> Response:
    service = service_of(request)
    with service.metrics.counting_refusal():
        if body.suffix:
            raise SuffixError("`suffix` is not supported by this server; leave it out")
        prompts = _prompts(body, service.config.max_client_batch_size)
        n, best_of = read_counts(body)
        score_prompt = bool(body.echo) and body.logprobs is not None
        options = read_options(
            body, max_tokens=body.max_tokens, top_n_tokens=body.logprobs, score_prompt=score_prompt
        )
    generation = Generation(request, prompts, options, _DIALECT, copies=best_of)
    reply = _CompletionReply(generation, body)
    if body.stream:
        return EventStream(generation, reply)
    await reply.complete(n)
    return json_response(reply.whole(), headers=final_headers(generation))


def _prompts(body: CompletionRequest, limit: int) -> list[Prompt]:
    """`prompt` is a string, a list of token ids, or a list of those."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    prompts: list[Prompt] = [item for item in body.prompt if not isinstance(item, int)]
    if not prompts:
        return [cast(list[int], body.prompt)]
    if len(prompts) < len(body.prompt):
        raise ValidationError("`prompt` cannot mix token ids with whole prompts")
    if len(prompts) > limit:
        raise BatchSizeError(f"`prompt` must list at most {limit} prompts. Given: {len(prompts)}")
    return prompts


class _CompletionReply(Reply):
    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, body, id_prefix="cmpl", kind="text_completion")
        self._echo = bool(body.echo)
        self._with_logprobs = body.logprobs is not None
        self._text_offsets: dict[int, int] = {}  # of the next token, for each choice that has begun

    def whole(self) -> Envelope[CompletionChoice]:
        choices = [
            self._choice(choice, choice.answer.pieces, choice.answer.ending)
            for choice in self._generation.choices
        ]
        return self._envelope(choices, self._usage())

    def piece(self, choice: Choice, piece: Piece) -> bytes:
        if self._echo or self._with_logprobs:
            part = self._choice(choice, (piece,), piece.ending)
        else:
            part = CompletionChoice(choice.index, piece.released, None, FINISH_REASONS[piece.ending])
        return event(self._envelope([part]))

    def _choice(self, choice: Choice, pieces: Sequence[Piece], ending: Ending | None) -> CompletionChoice:
        """The next part of a choice. With `echo`, the first part starts with the prompt."""
        logprobs = CompletionLogprobs() if self._with_logprobs else None
        offset = self._text_offsets.get(choice.index)
        text = self._echoed_prompt(choice, logprobs) if self._echo and offset is None else ""
        offset = offset or len(text)
        for piece in pieces:
            if logprobs is not None and piece.token is not None:
                self._add_token(logprobs, piece.token.id, piece.token, offset)
            offset += len(piece.text)
            text += piece.released
        self._text_offsets[choice.index] = offset
        return CompletionChoice(choice.index, text, logprobs, FINISH_REASONS[ending])

    def _echoed_prompt(self, choice: Choice, logprobs: CompletionLogprobs | None) -> str:
        tokens = choice.answer.prompt_tokens()
        names = self._generation.tokenizer.special_tokens
        text = choice.answer.valid.prompt_text or "".join(names.get(token.id, token.text) for token in tokens)
        if logprobs is not None:
            offset = 0
            for token in tokens:
                self._add_token(logprobs, token.id, token.score, offset)
                # What the tokenizer added itself, such as a start token, is not in the text.
                spelling = names.get(token.id, token.text)
                if token.id not in names or text.startswith(spelling, offset):
                    offset = min(offset + len(spelling), len(text))
        return text

    def _add_token(
        self, logprobs: CompletionLogprobs, token_id: int, score: ScoredToken | None, offset: int
    ) -> None:
        tokenizer = self._generation.tokenizer
        logprobs.tokens.append(token_label(tokenizer, token_id))
        logprobs.text_offset.append(offset)
        if score is None:
            logprobs.token_logprobs.append(None)
            logprobs.top_logprobs.append(None)
            return
        # As OpenAI does, list the token itself even when it is not among the likeliest.
        top: dict[str, float] = {}
        for top_id, logprob in (
            *zip(score.top_ids, score.top_logprobs, strict=True),
            (score.id, score.logprob),
        ):
            top.setdefault(token_label(tokenizer, top_id), logprob)
        logprobs.token_logprobs.append(score.logprob)
        logprobs.top_logprobs.append(top)
