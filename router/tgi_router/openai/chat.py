"""POST /v1/chat/completions."""

from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tgi_protocol.errors import RequestError, ValidationError
from tgi_protocol.messages import ScoredToken
from tgi_router.bodies import json_response, read_json
from tgi_router.errors import describe, refuse_unsupported
from tgi_router.event_stream import EventStream, event
from tgi_router.generation import Choice, Generation
from tgi_router.headers import final_headers
from tgi_router.openai.errors import use_older_errors
from tgi_router.openai.schema import (
    AssistantMessage,
    ChatChoice,
    ChatDeltaChoice,
    ChatLogprobs,
    ChatRequest,
    Envelope,
    Message,
    TokenLogprob,
    TopLogprob,
)
from tgi_router.openai.shared import FINISH_REASONS, Reply, read_counts, read_options, token_label
from tgi_router.service import service_of
from tgi_text.answer import Piece
from tgi_text.options import Dialect
from tgi_text.validation import Chat

_DIALECT = Dialect(prompt_field="messages", top_n_field="top_logprobs", min_new_tokens=1)
_NO_TOOL_NEEDED = (None, "auto", "none")
_ROLE = "assistant"


async def chat_completions(request: Request) -> Response:
    return await answer(request, await read_json(request, ChatRequest))


async def answer(request: Request, body: ChatRequest) -> Response:
    from_text_generation = body.model == "tgi" and body.repetition_penalty is not msgspec.UNSET
    if from_text_generation:
        use_older_errors(request, as_event=bool(body.stream))
    generation, n = _prepare(request, body)
    reply = (_OlderReply if from_text_generation else _ChatReply)(generation, body)
    if body.stream:
        return EventStream(generation, reply)
    await reply.complete(n)
    return json_response(reply.whole(), headers=final_headers(generation))


async def chat_text(request: Request, body: ChatRequest) -> str:
    """A whole answer, for the routes that have room for one text only."""
    generation, _ = _prepare(request, body)
    await generation.complete()
    generation.keep_best(1)
    return generation.choices[0].answer.text


def chat_prompt(request: Request, body: ChatRequest) -> Chat:
    """More than its `messages` shapes the prompt: `prompt_text` renders all of it."""
    refuse_unsupported(
        tools=body.tools,
        tool_choice=body.tool_choice not in _NO_TOOL_NEEDED,
        functions=body.functions,
        function_call=body.function_call not in _NO_TOOL_NEEDED,
    )
    return Chat([_template_message(message) for message in body.messages])


def prompt_text(request: Request, body: ChatRequest) -> str:
    """What generation would read, tools included. It runs the template, so call it off the loop."""
    return service_of(request).ready_model().validator.template.render(chat_prompt(request, body).messages)


def _prepare(request: Request, body: ChatRequest) -> tuple[Generation, int]:
    dialect, max_tokens = _DIALECT, body.max_tokens
    if body.max_completion_tokens is not None:
        dialect = msgspec.structs.replace(dialect, length_field="max_completion_tokens")
        max_tokens = body.max_completion_tokens
    with service_of(request).metrics.counting_refusal():
        n, best_of = read_counts(body)
        options = read_options(body, max_tokens=max_tokens, top_n_tokens=body.top_logprobs)
        chat = chat_prompt(request, body)
    return Generation(request, [chat], options, dialect, copies=best_of), n


def _template_message(message: Message) -> dict[str, Any]:
    refuse_unsupported(tool_calls=message.tool_calls)
    if message.content is None:
        raise ValidationError("each of `messages` needs `content`")
    if isinstance(message.content, list):
        for part in message.content:
            if part.type != "text":
                raise ValidationError(f"`content` must be text. Given: a part of type `{part.type:.40}`")
            if part.text is None:
                raise ValidationError("a `content` part of type `text` needs `text`")
    return msgspec.to_builtins(message) | {"tool_calls": None}


class _ChatReply(Reply):
    # openai's stream helper joins the roles of all deltas, and TGI's schema needs the key in each.
    _later_role = ""

    def __init__(self, generation: Generation, body: ChatRequest) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(generation, body, id_prefix="chatcmpl", kind=kind)
        self._with_logprobs = bool(body.logprobs or body.top_logprobs)
        self._begun: set[int] = set()

    def whole(self) -> Envelope[ChatChoice]:
        choices = [
            ChatChoice(
                choice.index,
                AssistantMessage(_ROLE, choice.answer.text),
                self._logprobs(choice.answer.tokens) if self._with_logprobs else None,
                FINISH_REASONS[choice.answer.ending],
            )
            for choice in self._generation.choices
        ]
        return self._envelope(choices, self._usage())

    def piece(self, choice: Choice, piece: Piece) -> bytes:
        delta = AssistantMessage(self._later_role if choice.index in self._begun else _ROLE, piece.released)
        self._begun.add(choice.index)
        logprobs = self._logprobs([piece.token]) if self._with_logprobs and piece.token else None
        chunk = ChatDeltaChoice(choice.index, delta, logprobs, FINISH_REASONS[piece.ending])
        return event(self._envelope([chunk]))

    def _logprobs(self, tokens: Iterable[ScoredToken]) -> ChatLogprobs:
        content = []
        for token in tokens:
            chosen = self._logprob(token.id, token.logprob)
            top = list(map(self._logprob, token.top_ids, token.top_logprobs))
            content.append(TokenLogprob(chosen.token, chosen.logprob, chosen.bytes, top))
        return ChatLogprobs(content)

    def _logprob(self, token_id: int, logprob: float) -> TopLogprob:
        tokenizer = self._generation.tokenizer
        return TopLogprob(token_label(tokenizer, token_id), logprob, list(tokenizer.token_bytes(token_id)))


class _OlderReply(_ChatReply):
    """The text-generation client fails on `[DONE]`, and reads only TGI's own errors."""

    _later_role = _ROLE

    def end(self) -> bytes:
        return b""

    def error(self, error: RequestError) -> bytes:
        return event(describe(error)[1])
