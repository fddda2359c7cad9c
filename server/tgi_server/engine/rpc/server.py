"""Serves engine.proto on threads of its own, so that it answers while a step runs."""

import contextlib
import hmac
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tgi_server.config import tracing
from tgi_server.config.config import Config
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.kv_cache.connector import Handover
from tgi_server.engine.rpc.kv_transfer import handover_service
from tgi_server.engine.rpc.tracing import RequestSpans
from tgi_server.protocol import wire
from tgi_server.protocol.errors import RequestError, StartupError
from tgi_server.protocol.messages import Call, Command, EngineInfo, Update

# A guest hears of every step, and is dropped if it stops reading. The router's requests bound its own.
_MOST_UNREAD = 10_000


def engine_service(info: EngineInfo, loop: EngineCoreLoop) -> grpc.GenericRpcHandler:
    def generate(commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Update]:
        if (tracer := tracing.get_tracer("tgi_server")) is None:
            return _follow(loop, commands, is_guest=False)
        spans = RequestSpans(tracer)
        return spans.watch_updates(_follow(loop, spans.watch_commands(commands), is_guest=False))

    def join(commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Update]:
        return _follow(loop, _then_cancel(commands), is_guest=True)

    calls = loop.engine.remote_calls()

    def ask(call: Call, context: grpc.ServicerContext) -> Call:
        try:
            return Call(data=calls[call.name](call.data))
        except RequestError as error:
            return context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    methods = {
        "Ask": grpc.unary_unary_rpc_method_handler(ask, wire.decoder(Call), wire.encode),
        "Info": grpc.unary_unary_rpc_method_handler(lambda *_: info, response_serializer=wire.encode),
        "Generate": grpc.stream_stream_rpc_method_handler(generate, wire.decoder(Command), wire.encode),
        "Join": grpc.stream_stream_rpc_method_handler(join, wire.decoder(Command), wire.encode),
    }
    return grpc.method_handlers_generic_handler(wire.SERVICE, methods)


def _follow(loop: EngineCoreLoop, commands: Iterator[Command], *, is_guest: bool) -> Iterator[Update]:
    updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()

    def listener(update: Update) -> None:
        updates.put(update)
        if is_guest and updates.qsize() == _MOST_UNREAD:
            loop.detach(listener)
            updates.put(None)

    def read_commands() -> None:
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                loop.send(command)
        loop.detach(listener)
        updates.put(None)

    loop.attach(listener, is_guest=is_guest)
    threading.Thread(target=read_commands, daemon=True).start()
    while (update := updates.get()) is not None:
        yield update


def _then_cancel(commands: Iterator[Command]) -> Iterator[Command]:
    submitted: list[int] = []
    with contextlib.suppress(grpc.RpcError):
        for command in commands:
            submitted += (request.id for request in command.submit)
            yield command
    yield Command(cancel=tuple(submitted))


class _SecretCheck(grpc.ServerInterceptor):  # type: ignore[misc]
    """Refuses every call that does not present the launch's secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get(wire.SECRET_METADATA_KEY, b"")
        if hmac.compare_digest(given, self._secret):
            return continuation(details)
        # A streaming handler runs before any message is read, whatever kind the method is.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "The launch's secret is needed."
            )
        )


def start_service(
    address: str, secret: bytes, info: EngineInfo, loop: EngineCoreLoop, config: Config
) -> grpc.Server:
    assert secret or address.startswith("unix:"), "only a socket in a private folder may go without a secret"
    handovers = [plugin for plugin in loop.engine.plugins if isinstance(plugin, Handover)]
    handlers = [
        handover_service(each, loop, config.supervision.engine_stall_timeout, secret) for each in handovers
    ]
    server = grpc.server(
        ThreadPoolExecutor(max_workers=32),
        [engine_service(info, loop), *handlers],
        interceptors=[_SecretCheck(secret)] if secret else [],
        options=wire.CHANNEL_OPTIONS,
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(
            f"The engine cannot listen on {address}: set TMPDIR to a short, writable path."
        ) from None
    server.start()
    return server
