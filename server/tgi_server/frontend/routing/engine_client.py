"""`EngineClient`, the one interface through which the front end reaches an engine, and its gRPC form.

The form for an engine in this process is in entrypoints/engines.py, as it needs the model's code.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from itertools import islice
from typing import Concatenate, ParamSpec, TypeVar

import grpc

from tgi_server.protocol import rpc
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.messages import Command, Output, Request, Update
from tgi_server.protocol.rpc import EngineCalls

P = ParamSpec("P")
ResultT = TypeVar("ResultT")

# The engine binds its socket once the weights are loaded. By then gRPC's own backoff could be minutes.
_RETRY_OPTIONS = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100))
_STREAMS_PER_TURN = 48
_PAUSE_SECONDS = 0.002


class EngineLostError(Exception):
    """The connection to an engine has ended. Its supervisor may start another."""


class EngineClient(ABC):
    """A connection to one engine: typed calls, and one stream that carries every request."""

    def __init__(self) -> None:
        self._to_submit: dict[int, Request] = {}
        self._to_cancel: list[int] = []
        self._has_commands = asyncio.Event()
        self._has_ended = False

    @abstractmethod
    async def call(
        self, method: Callable[Concatenate[EngineCalls, P], ResultT], *args: P.args, **kwargs: P.kwargs
    ) -> ResultT:
        """Runs a method of `EngineCalls` on the engine. `info` waits for as long as it takes to start."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _exchange(self, commands: AsyncIterator[Command]) -> AsyncIterable[Update]:
        """Sends the commands to the engine, and returns its updates."""

    async def stream(self, on_update: Callable[[Update], None], deliver: Callable[[Output], None]) -> None:
        """Runs until the engine ends the stream. By then, every output that came has been delivered."""
        pacer = Pacer(deliver)
        try:
            async for update in self._exchange(self._commands()):
                on_update(update)
                pacer.add(update.outputs)
        except grpc.RpcError as error:
            raise EngineLostError(str(error)) from None
        finally:
            # After a failed call, gRPC's task would wait for the next command until it was collected.
            self._has_ended = True
            self._has_commands.set()
            pacer.flush()

    def submit(self, request: Request) -> None:
        self._to_submit[request.id] = request
        self._has_commands.set()

    def cancel(self, request_id: int) -> None:
        if self._to_submit.pop(request_id, None) is None:
            self._to_cancel.append(request_id)
            self._has_commands.set()

    async def _commands(self) -> AsyncIterator[Command]:
        """Yields all that has gathered since the last command as one, in which requests can share images."""
        while True:
            await self._has_commands.wait()
            if self._has_ended:
                return
            self._has_commands.clear()
            command = Command(submit=tuple(self._to_submit.values()), cancel=tuple(self._to_cancel))
            self._to_submit.clear()
            self._to_cancel.clear()
            yield command


class GrpcEngineClient(EngineClient):
    """Reaches an engine in another process, at the address that its heartbeat gives."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._metadata = rpc.call_metadata(heartbeat.secret)
        options = (*rpc.CHANNEL_OPTIONS, *_RETRY_OPTIONS)
        self._channel = grpc.aio.insecure_channel(heartbeat.address.decode(), options=options)
        self._is_closed = False

    async def call(
        self, method: Callable[Concatenate[EngineCalls, P], ResultT], *args: P.args, **kwargs: P.kwargs
    ) -> ResultT:
        assert not kwargs, "arguments travel by position"
        name, _, decode_result = rpc.signature(method)
        send = self._channel.unary_unary(rpc.method_path(name), rpc.encode)
        try:
            return decode_result(await send(args, wait_for_ready=name == "info", metadata=self._metadata))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ValidationError(error.details()) from None
            raise EngineLostError(str(error)) from None
        except (grpc.aio.UsageError, asyncio.CancelledError):
            if self._is_closed:  # closing a channel cancels its calls, but must not cancel their callers
                raise EngineLostError("the channel is closed") from None
            raise

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    def _exchange(self, commands: AsyncIterator[Command]) -> AsyncIterable[Update]:
        generate = self._channel.stream_stream(
            rpc.method_path(rpc.GENERATE), rpc.encode_command, rpc.decode_update
        )
        return generate(commands, metadata=self._metadata)


class Pacer:
    """Delivers outputs a few streams at a time. Under load, several tokens of a stream then share a write."""

    def __init__(self, deliver: Callable[[Output], None]) -> None:
        self._deliver = deliver
        self._pending: dict[int, list[Output]] = defaultdict(list)  # by request; the longest waiting first
        self._is_pausing = False

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self._pending[output.request_id].append(output)
        if not self._is_pausing:
            self._take_turn()

    def flush(self, streams: int | None = None) -> None:
        for request_id in list(islice(self._pending, streams)):
            for output in self._pending.pop(request_id):
                self._deliver(output)

    def _take_turn(self) -> None:
        self.flush(_STREAMS_PER_TURN)
        self._is_pausing = bool(self._pending)
        if self._is_pausing:
            # The pause starts after the writes, so there is always time to read the engine's messages.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_later, _PAUSE_SECONDS, self._take_turn)
