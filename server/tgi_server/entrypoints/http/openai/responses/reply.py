"""Writes an answer as OpenAI's response, whole or as events."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tgi_server.entrypoints.http.blocks import Block, BlockReply, Piece, encode_thinking
from tgi_server.entrypoints.http.error_responses import error_envelope
from tgi_server.entrypoints.http.errors import describe
from tgi_server.entrypoints.http.openai.responses.request import full_name
from tgi_server.entrypoints.http.openai.responses.schema import (
    EventLogprob,
    IncompleteDetails,
    InputTokensDetails,
    Item,
    ItemPart,
    OutputTokensDetails,
    ReasoningConfig,
    ResponseError,
    ResponseEvent,
    ResponseObject,
    ResponsesRequest,
    ResponseUsage,
    TextConfig,
    TextFormat,
)
from tgi_server.entrypoints.http.openai.responses.store import item_id, new_response_id
from tgi_server.entrypoints.http.openai.schema import TokenLogprob, TopLogprob
from tgi_server.entrypoints.http.openai.shared import token_label
from tgi_server.entrypoints.http.responses import named_event
from tgi_server.frontend.async_llm import Generation
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import ScoredToken

_ITEM_TYPES = {"thinking": "reasoning", "text": "message", "call": "function_call"}
# For each kind of block, the start of the names of its `delta` and `done` events.
_EVENT_NAMES = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply):
    """The reply to a Responses request. `save` stores it, unless the request opts out."""

    _needs_content = True

    def __init__(
        self,
        generation: Generation,
        body: ResponsesRequest,
        save: Callable[[ResponseObject], None] | None = None,
    ) -> None:
        super().__init__(generation)
        include = body.include or ()
        self._save = None if body.store is False else save
        self._with_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in include
        self._encodes_thinking = self._save is None or "reasoning.encrypted_content" in include
        self._namespaced = {
            full_name(group.name, tool.name): (group.name, tool.name)
            for group in body.tools or ()
            for tool in group.tools or ()
        }
        self._sequence_numbers = itertools.count()
        self._initial = initial_response(body, generation.model_name, is_stored=self._save is not None)

    def _final(self) -> ResponseObject:
        generation = self._generation
        usage = ResponseUsage(
            generation.prompt_tokens,
            InputTokensDetails(generation.cached_tokens),
            generation.generated_tokens,
            OutputTokensDetails(generation.reasoning_tokens),
            generation.prompt_tokens + generation.generated_tokens,
        )
        response = replace(self._initial, output=list(map(self._finished_item, self._blocks)), usage=usage)
        if self._is_cut_off():
            return replace(response, status="incomplete", incomplete_details=IncompleteDetails())
        return replace(response, status="completed", completed_at=int(time.time()))

    def _on_success(self, reply: object) -> None:
        assert isinstance(reply, ResponseObject)
        if self._save is not None:
            self._save(reply)

    def _start(self) -> bytes:
        names = ("response.created", "response.in_progress")
        return b"".join(self._event(name, response=self._initial) for name in names)

    def _open(self, block: Block) -> bytes:
        added = self._event(
            "response.output_item.added", output_index=block.index, item=self._new_item(block)
        )
        if block.kind == "call":
            return added
        part = self._part(Block(block.index, block.kind))
        return added + self._block_event("response.content_part.added", block, part=part)

    def _extend(self, piece: Piece) -> bytes:
        block = piece.block
        logprobs = self._event_logprobs(block, piece.tokens)
        name = f"{_EVENT_NAMES[block.kind]}.delta"
        return self._block_event(name, block, delta=piece.text, logprobs=logprobs)

    def _close(self, block: Block) -> bytes:
        item, name = self._finished_item(block), f"{_EVENT_NAMES[block.kind]}.done"
        if isinstance(item.content, list):
            [part] = item.content
            done = self._block_event(
                name, block, text=part.text, logprobs=self._event_logprobs(block, block.tokens)
            )
            done += self._block_event("response.content_part.done", block, part=part)
        else:
            done = self._block_event(name, block, name=item.name, arguments=item.arguments)
        return done + self._event("response.output_item.done", output_index=block.index, item=item)

    def _finish(self) -> bytes:
        self._on_success(response := self._final())
        return self._event(f"response.{response.status}", response=response)

    def _fail(self, error: RequestError) -> bytes:
        detail = error_envelope(*describe(error)).error
        failure = ResponseError(detail.message)
        first = self._event("error", code=failure.code, message=failure.message, param=None, error=detail)
        response = replace(self._initial, status="failed", error=failure, store=False)
        return first + self._event("response.failed", response=response)

    def _is_cut_off(self) -> bool:
        return self._generation.choices[0].answer.finish_reason == "length"

    def _new_item(self, block: Block) -> Item:
        item = Item(_ITEM_TYPES[block.kind], self._item_id(block), "in_progress")
        if block.kind == "thinking":
            return replace(item, summary=[], content=[])
        if block.kind == "text":
            return replace(item, role="assistant", content=[])
        namespace, name = self._namespaced.get(block.name, (None, block.name))
        return replace(item, call_id=block.call_id, namespace=namespace, name=name, arguments="")

    def _finished_item(self, block: Block) -> Item:
        item = self._new_item(block)
        item.status = "incomplete" if block is self._blocks[-1] and self._is_cut_off() else "completed"
        if block.kind == "call":
            return replace(item, arguments=block.text)
        if block.kind == "thinking" and self._encodes_thinking:
            item.encrypted_content = encode_thinking(block.text)
        return replace(item, content=[self._part(block)])

    def _part(self, block: Block) -> ItemPart:
        if block.kind == "thinking":
            return ItemPart("reasoning_text", block.text)
        return ItemPart("output_text", block.text, annotations=[], logprobs=self._logprobs(block.tokens))

    def _logprobs(self, tokens: Iterable[ScoredToken]) -> list[TokenLogprob]:
        if not self._with_logprobs:
            return []
        tokenizer = self._generation.tokenizer

        def fields(token_id: int, logprob: float) -> tuple[str, float, list[int]]:
            return token_label(tokenizer, token_id), logprob, list(tokenizer.token_bytes(token_id))

        return [
            TokenLogprob(
                *fields(token.id, token.logprob),
                [TopLogprob(*each) for each in map(fields, token.top_ids, token.top_logprobs)],
            )
            for token in tokens
        ]

    def _event_logprobs(self, block: Block, tokens: Iterable[ScoredToken]) -> list[EventLogprob] | None:
        if block.kind != "text":
            return None
        return msgspec.convert(self._logprobs(tokens), list[EventLogprob], from_attributes=True)

    def _item_id(self, block: Block) -> str:
        return item_id(self._initial.id, _ITEM_TYPES[block.kind], block.index)

    def _block_event(self, kind: str, block: Block, /, **fields: Any) -> bytes:
        content_index = None if block.kind == "call" else 0
        return self._event(
            kind,
            item_id=self._item_id(block),
            output_index=block.index,
            content_index=content_index,
            **fields,
        )

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event(kind, ResponseEvent(kind, next(self._sequence_numbers), **fields))


def initial_response(body: ResponsesRequest, model: str, *, is_stored: bool) -> ResponseObject:
    text, choice = body.text or TextConfig(), body.tool_choice or "auto"
    if not isinstance(choice, str) and choice.type == "allowed_tools":
        choice = replace(choice, mode=choice.mode or "auto")
    return ResponseObject(
        id=new_response_id(),
        created_at=int(time.time()),
        model=model,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id or None,
        store=is_stored,
        max_output_tokens=body.max_output_tokens,
        tools=body.tools or [],
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        text=replace(text, format=text.format or TextFormat("text")),
        reasoning=ReasoningConfig(body.reasoning.effort if body.reasoning else None),
        temperature=body.temperature,
        top_p=body.top_p,
        top_logprobs=body.top_logprobs or 0,
        metadata=body.metadata or {},
    )
