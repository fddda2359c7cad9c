"""A generation as server-sent events. The status line waits for validation, so a refusal keeps its own."""

import asyncio
from functools import partial
from typing import Protocol

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_server.entrypoints.http.generation import Choice, Generation
from tgi_server.entrypoints.http.headers import opening_headers
from tgi_server.entrypoints.http.large_replies import build_reply
from tgi_server.frontend.output_processor import TokenDelta
from tgi_server.protocol.errors import RequestError

EVENT_STREAM = "text/event-stream"
# In the scope: the HTTP server's own `send`. No middleware reads the middle of a stream.
DIRECT_SEND = "tgi.send"

# Proxies close a connection that stays silent, as one does while its request is queued.
_KEEP_ALIVE_SECONDS = 15
_KEEP_ALIVE = b":\n\n"
_HEADERS = {"content-type": EVENT_STREAM, "cache-control": "no-cache", "x-accel-buffering": "no"}

_encode = msgspec.json.Encoder().encode


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


class Events(Protocol):
    """A dialect's events. Each method returns whole events, or nothing."""

    def piece(self, choice: Choice, piece: TokenDelta) -> bytes: ...

    def end(self) -> bytes: ...

    def error(self, error: RequestError) -> bytes: ...


class EventStream(Response):
    def __init__(self, generation: Generation, events: Events, *, echoes_prompt: bool = False) -> None:
        super().__init__()
        self._generation = generation
        self._events = events
        self._echoes_prompt = echoes_prompt
        self._loop = asyncio.get_running_loop()
        self._last_write = self._loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._generation as generation:
            headers = _HEADERS | opening_headers(generation)
            raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
            self._timer = self._loop.call_later(_KEEP_ALIVE_SECONDS, self._wake_if_silent)
            try:
                last_events = await self._relay(scope.get(DIRECT_SEND, send))
            except RequestError as error:
                last_events = self._events.error(error)
            except ClientDisconnect:
                return
            finally:
                self._timer.cancel()
        await send({"type": "http.response.body", "body": last_events})

    async def _relay(self, send: Send) -> bytes:
        """Sends all events but the last ones, which it returns. Tokens that queued up share a write."""
        generation = self._generation
        while True:
            pieces = await generation.read()
            is_last = generation.finished
            body = await build_reply(self._count_tokens(pieces), partial(self._render, pieces))
            if is_last:
                return body + self._events.end()
            self._last_write = self._loop.time()
            await send({"type": "http.response.body", "body": body or _KEEP_ALIVE, "more_body": True})

    def _count_tokens(self, pieces: list[tuple[Choice, TokenDelta]]) -> int:
        if not self._echoes_prompt:
            return len(pieces)
        first = (
            choice for choice, piece in pieces if piece.token is None or piece is choice.answer.pieces[0]
        )
        return len(pieces) + sum(len(choice.request.prompt_ids) for choice in first)

    def _render(self, pieces: list[tuple[Choice, TokenDelta]]) -> bytes:
        return b"".join([self._events.piece(choice, piece) for choice, piece in pieces])

    def _wake_if_silent(self) -> None:
        """One timer a stream, where a timeout on each read would cost one a token."""
        delay = self._last_write + _KEEP_ALIVE_SECONDS - self._loop.time()
        if delay <= 0:
            self._generation.wake()
            delay = _KEEP_ALIVE_SECONDS
        self._timer = self._loop.call_later(delay, self._wake_if_silent)
