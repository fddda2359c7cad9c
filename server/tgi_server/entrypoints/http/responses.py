"""Sends a generation over HTTP: server-sent events, TGI's x-* headers, and large replies."""

import asyncio
import string
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_server.entrypoints.http.request_log import DISCONNECTED, ID_HEADER, record_of
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.output_processor import TokenDelta
from tgi_server.protocol.errors import RequestError

ResultT = TypeVar("ResultT")

EVENT_STREAM = "text/event-stream"
# The scope's key for the HTTP server's own `send`. No middleware needs to see the middle of a stream.
DIRECT_SEND = "tgi.send"

# Proxies close a connection that stays silent, as one does while its request is queued.
_KEEP_ALIVE_SECONDS = 15
_KEEP_ALIVE = b":\n\n"
_HEADERS = {"content-type": EVENT_STREAM, "cache-control": "no-cache", "x-accel-buffering": "no"}
_TIME_HEADERS = {
    "x-total-time": "total",
    "x-validation-time": "validation",
    "x-queue-time": "queue",
    "x-inference-time": "inference",
    "x-time-per-token": "per_token",
}
HEADER_NAMES = (
    ID_HEADER,
    *("x-compute-type", "x-compute-characters", "x-compute-time"),
    *_TIME_HEADERS,
    *("x-prompt-tokens", "x-generated-tokens"),
)
# Up to here a reply takes a few milliseconds to build, even with log-probabilities.
_MAX_TOKENS_ON_THE_LOOP = 512

_encode = msgspec.json.Encoder().encode


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def named_event(name: str, payload: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event(payload))


async def build_reply(tokens: int, build: Callable[[], ResultT]) -> ResultT:
    """Builds a reply, on another thread if it has so many tokens that it would stall the event loop."""
    return build() if tokens <= _MAX_TOKENS_ON_THE_LOOP else await asyncio.to_thread(build)


def opening_headers(generation: Generation) -> dict[str, str]:
    """Returns the headers that are known before the first token. None has any text of the request."""
    characters = sum(len(valid.prompt_text or "") for valid in generation.requests)
    compute_type = generation.llm.config.server.compute_type or f"{generation.info.device}+optimized"
    return {
        # A line break or a letter beyond ASCII would break the reply.
        "x-compute-type": quote(compute_type, safe=string.punctuation + " "),
        "x-compute-characters": str(characters),
    }


def final_headers(generation: Generation) -> dict[str, str]:
    """Returns the headers of a whole reply. They add up its answers, and count each prompt once."""
    choices = generation.choices
    headers = opening_headers(generation)
    for name, field in _TIME_HEADERS.items():
        headers[name] = str(int(1000 * sum(getattr(choice.timings, field) for choice in choices)))
    headers["x-compute-time"] = f"{sum(choice.timings.total for choice in choices):.6f}"
    headers["x-prompt-tokens"] = str(generation.prompt_tokens)
    headers["x-generated-tokens"] = str(sum(len(choice.answer.deltas) for choice in choices))
    return headers


class Events(Protocol):
    """Writes one API's server-sent events. Each method returns whole events, or nothing."""

    def delta(self, choice: Choice, delta: TokenDelta) -> bytes: ...

    def end(self) -> bytes: ...

    def error(self, error: RequestError) -> bytes: ...


class EventStream(Response):
    """Streams a generation. The status line waits for validation, so that a refusal keeps its own status."""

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
                record_of(scope).fail(error.error_type)
                last_events = self._events.error(error)
            except ClientDisconnect:
                record_of(scope).fail(DISCONNECTED)
                return
            finally:
                self._timer.cancel()
        await send({"type": "http.response.body", "body": last_events})

    async def _relay(self, send: Send) -> bytes:
        """Sends all events but the last ones, which it returns. Tokens that queued up share a write."""
        generation = self._generation
        while True:
            deltas = await generation.read()
            is_last = generation.finished
            if len(deltas) == 1 and not self._echoes_prompt:  # the usual case, which is worth a shortcut
                body = self._events.delta(*deltas[0])
            else:
                body = await build_reply(self._count_tokens(deltas), partial(self._render, deltas))
            if is_last:
                return body + self._events.end()
            self._last_write = self._loop.time()
            await send({"type": "http.response.body", "body": body or _KEEP_ALIVE, "more_body": True})

    def _count_tokens(self, deltas: list[tuple[Choice, TokenDelta]]) -> int:
        if not self._echoes_prompt:
            return len(deltas)
        first = (
            choice for choice, delta in deltas if delta.token is None or delta is choice.answer.deltas[0]
        )
        return len(deltas) + sum(len(choice.request.prompt_ids) for choice in first)

    def _render(self, deltas: list[tuple[Choice, TokenDelta]]) -> bytes:
        return b"".join([self._events.delta(choice, delta) for choice, delta in deltas])

    def _wake_if_silent(self) -> None:
        """Prompts a keep-alive. This is one timer per stream, where a read timeout would be one per token."""
        delay = self._last_write + _KEEP_ALIVE_SECONDS - self._loop.time()
        if delay <= 0:
            self._generation.wake()
            delay = _KEEP_ALIVE_SECONDS
        self._timer = self._loop.call_later(delay, self._wake_if_silent)
