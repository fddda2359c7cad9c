"""The gRPC link to the engine: one stream carries every request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import grpc
from msgspec.structs import replace

from tgi_protocol import wire
from tgi_protocol.errors import GenerationError, RequestError
from tgi_protocol.messages import Command, EngineInfo, Output, Request, Update
from tgi_router.pacer import Pacer
from tgi_router.tracing import current_traceparent

logger = logging.getLogger(__name__)

# The engine binds its socket once the weights are in. By then gRPC's own backoff could be minutes.
_RETRY_OPTIONS = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100))


class Listener(Protocol):
    """Both calls come from the loop that serves all requests, so neither may wait."""

    def receive(self, output: Output) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class EngineClient:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, options=(*wire.CHANNEL_OPTIONS, *_RETRY_OPTIONS))
        self._listeners: dict[int, Listener] = {}
        self._to_submit: dict[int, Request] = {}
        self._to_cancel: list[int] = []
        self._has_commands = asyncio.Event()
        self._pacer = Pacer(self._deliver)

    async def info(self) -> EngineInfo:
        """Waits for as long as the engine takes to start."""
        call = self._channel.unary_unary(wire.INFO_METHOD, response_deserializer=wire.decoder(EngineInfo))
        return await call(b"", wait_for_ready=True)

    async def stream(self, on_update: Callable[[Update], None]) -> None:
        """Hands each output to its request's listener, until the engine ends the stream."""
        generate = self._channel.stream_stream(
            wire.GENERATE_METHOD, request_serializer=wire.encode, response_deserializer=wire.decoder(Update)
        )
        try:
            async for update in generate(self._commands()):
                on_update(update)
                self._pacer.add(update.outputs)
        finally:
            self._pacer.flush()

    def submit(self, request: Request, listener: Listener) -> None:
        if (traceparent := current_traceparent.get()) is not None:
            request = replace(request, traceparent=traceparent)
        self._listeners[request.id] = listener
        self._to_submit[request.id] = request
        self._has_commands.set()

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        was_live = self._listeners.pop(request_id, None) is not None
        if was_live and self._to_submit.pop(request_id, None) is None:
            self._to_cancel.append(request_id)
            self._has_commands.set()

    def fail_all(self, error: RequestError) -> None:
        for request_id, listener in list(self._listeners.items()):
            self.cancel(request_id)
            listener.fail(error)

    async def close(self) -> None:
        await self._channel.close()

    def _deliver(self, output: Output) -> None:
        # A cancelled request's outputs may still be on their way.
        if (listener := self._listeners.get(output.request_id)) is None:
            return
        if output.finish_reason is not None or output.error is not None:
            del self._listeners[output.request_id]
        if output.error is not None:
            listener.fail(GenerationError(output.error))
            return
        try:
            listener.receive(output)
        except Exception:  # one request's fault must not end the stream of all
            logger.exception("Could not read an output of request %d.", output.request_id)
            self.cancel(output.request_id)
            listener.fail(GenerationError("the engine's output could not be read"))

    async def _commands(self) -> AsyncIterator[Command]:
        """All that gathers during one write goes in the next."""
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            command = Command(submit=tuple(self._to_submit.values()), cancel=tuple(self._to_cancel))
            self._to_submit.clear()
            self._to_cancel.clear()
            yield command
