"""Splits an answer into blocks of thinking, text and tool calls, as Responses and Messages return it."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.responses import EventStream, build_reply, final_headers
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.output_processor import TokenDelta
from tgi_server.protocol.errors import RequestError, ValidationError
from tgi_server.protocol.messages import ScoredToken

BlockKind = Literal["thinking", "text", "call"]

_THINKING_PREFIX = "tgi1:"


class Block(Struct):
    """A run of thinking, a run of text, or one tool call."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool
    pieces: list[str] = []
    tokens: list[ScoredToken] = []

    @property
    def text(self) -> str:
        """The block's text, which for a call is its arguments in JSON."""
        return "".join(self.pieces)


class Piece(Struct, frozen=True):
    """What one delta adds to a block."""

    block: Block
    text: str
    tokens: Sequence[ScoredToken]  # with those whose text was held back until now
    is_first: bool


class BlockSplitter:
    """Builds the blocks of one answer from its deltas."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._held: list[ScoredToken] = []

    def push(self, delta: TokenDelta) -> Iterator[Piece]:
        in_thinking = self._is_open("thinking")
        if in_thinking:
            self._held.clear()  # the tokens that end the thinking are no part of the text
        if delta.token is not None:
            self._held.append(delta.token)
        if delta.reasoning:
            yield self._add("thinking", delta.reasoning, is_first=not in_thinking)
        if delta.released:
            yield self._add("text", delta.released, is_first=not self._is_open("text"))
        for each in delta.calls:
            yield self._add("call", each.arguments, each.call.id, each.call.name, is_first=each.is_first)

    def add_empty_text(self) -> Piece:
        self._held.clear()
        return self._add("text", "", is_first=True)

    def _is_open(self, kind: BlockKind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _add(self, kind: BlockKind, text: str, call_id: str = "", name: str = "", *, is_first: bool) -> Piece:
        if is_first:
            self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        block, tokens, self._held = self.blocks[-1], self._held, []
        block.pieces.append(text)
        block.tokens += tokens
        return Piece(block, text, tokens, is_first)


class BlockReply(ABC):
    """Writes the one answer of a generation, whole or as events. A subclass gives each step its API's form.

    A stream starts with its first token, when the number of cached tokens is known.
    """

    _needs_content = False  # an answer that ends with neither text nor a call gets an empty text

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._splitter = BlockSplitter()
        self._blocks = self._splitter.blocks
        self._has_started = False

    async def respond(self, *, stream: bool) -> Response:
        generation = self._generation
        if stream:
            return EventStream(generation, self)
        await generation.complete()
        reply = await build_reply(generation.generated_tokens, self.whole)
        self._on_success(reply)
        return json_response(reply, headers=final_headers(generation))

    def whole(self) -> object:
        """Returns the reply to a generation that has completed without being streamed."""
        for delta in self._generation.choices[0].answer.deltas:
            list(self._pieces(delta))
        return self._final()

    def delta(self, choice: Choice, delta: TokenDelta) -> bytes:
        events = [self._start_once()]
        for piece in self._pieces(delta):
            if piece.is_first:
                if piece.block.index:
                    events.append(self._close(self._blocks[piece.block.index - 1]))
                events.append(self._open(piece.block))
            if piece.text:
                events.append(self._extend(piece))
        return b"".join(events)

    def end(self) -> bytes:
        return b"".join(map(self._close, self._blocks[-1:])) + self._finish()

    def error(self, error: RequestError) -> bytes:
        return self._start_once() + self._fail(error)

    def _pieces(self, delta: TokenDelta) -> Iterator[Piece]:
        yield from self._splitter.push(delta)
        has_ended = delta.finish_reason not in (None, "length")
        if has_ended and self._needs_content and all(block.kind == "thinking" for block in self._blocks):
            yield self._splitter.add_empty_text()

    def _start_once(self) -> bytes:
        has_started, self._has_started = self._has_started, True
        return b"" if has_started else self._start()

    def _on_success(self, reply: object) -> None:  # noqa: B027 - only a reply that is stored needs it
        """Receives the whole reply, on the event loop, before the client does."""

    @abstractmethod
    def _final(self) -> object:
        """Returns the whole reply, once every block is complete."""

    @abstractmethod
    def _start(self) -> bytes: ...

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _extend(self, piece: Piece) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _finish(self) -> bytes: ...

    @abstractmethod
    def _fail(self, error: RequestError) -> bytes: ...


def encode_thinking(text: str) -> str:
    """Returns thinking as the opaque string that a client sends back in later turns. It is not encrypted."""
    return _THINKING_PREFIX + base64.b64encode(text.encode()).decode()


def decode_thinking(opaque: str | None) -> str:
    """Returns the thinking in an opaque string, or nothing if another provider wrote that string."""
    if opaque is None or not opaque.startswith(_THINKING_PREFIX):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_THINKING_PREFIX), validate=True).decode()
    except ValueError:
        raise ValidationError("earlier thinking is damaged: send it as it came, or leave it out") from None
