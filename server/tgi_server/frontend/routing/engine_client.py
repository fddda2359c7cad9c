"""The gRPC link to an engine: one stream carries every request."""

import asyncio
from collections.abc import AsyncIterator, Callable

import grpc

from tgi_server.frontend.routing.pacer import Pacer
from tgi_server.protocol import wire
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Call, Command, EngineInfo, Output, Request, Update

# The engine binds its socket once the weights are in. By then gRPC's own backoff could be minutes.
_RETRY_OPTIONS = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100))


class EngineClient:
    def __init__(self, address: str, secret: bytes = b"") -> None:
        self._metadata = wire.call_metadata(secret)
        self._channel = grpc.aio.insecure_channel(address, options=(*wire.CHANNEL_OPTIONS, *_RETRY_OPTIONS))
        self._to_submit: dict[int, Request] = {}
        self._to_cancel: list[int] = []
        self._has_commands = asyncio.Event()
        self._is_closed = False

    async def info(self) -> EngineInfo:
        """Waits for as long as the engine takes to start."""
        call = self._channel.unary_unary(wire.INFO_METHOD, response_deserializer=wire.decoder(EngineInfo))
        return await call(b"", wait_for_ready=True, metadata=self._metadata)

    async def ask(self, name: str, data: bytes) -> bytes:
        call = self._channel.unary_unary(wire.ASK_METHOD, wire.encode, wire.decoder(Call))
        try:
            return (await call(Call(name=name, data=data), metadata=self._metadata)).data
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ValidationError(error.details()) from None
            raise
        except (grpc.aio.UsageError, asyncio.CancelledError):
            if self._is_closed:  # closing a channel cancels its calls, which is not to cancel their callers
                raise grpc.RpcError from None
            raise

    async def stream(self, on_update: Callable[[Update], None], deliver: Callable[[Output], None]) -> None:
        """Until the engine ends the stream. By then, every output that came has been delivered."""
        generate = self._channel.stream_stream(
            wire.GENERATE_METHOD, request_serializer=wire.encode, response_deserializer=wire.decoder(Update)
        )
        pacer = Pacer(deliver)
        try:
            async for update in generate(self._commands(), metadata=self._metadata):
                on_update(update)
                pacer.add(update.outputs)
        finally:
            pacer.flush()

    def submit(self, request: Request) -> None:
        self._to_submit[request.id] = request
        self._has_commands.set()

    def cancel(self, request_id: int) -> None:
        if self._to_submit.pop(request_id, None) is None:
            self._to_cancel.append(request_id)
            self._has_commands.set()

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    async def _commands(self) -> AsyncIterator[Command]:
        """All that gathers during one write goes in the next."""
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            command = Command(submit=tuple(self._to_submit.values()), cancel=tuple(self._to_cancel))
            self._to_submit.clear()
            self._to_cancel.clear()
            yield command
