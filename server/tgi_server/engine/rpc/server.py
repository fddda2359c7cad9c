"""The engine's gRPC server. It has threads of its own, so that it answers while a step runs."""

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
from tgi_server.engine.rpc.kv_transfer import export_handler, start_loaders
from tgi_server.engine.rpc.tracing import RequestSpans
from tgi_server.engine.service import EngineService
from tgi_server.protocol import rpc
from tgi_server.protocol.errors import RequestError, StartupError
from tgi_server.protocol.messages import Command, Update

# A guest is sent every step's update, and is dropped if it stops reading. The front end's backlog is
# bounded by its own requests.
_MAX_UNREAD_UPDATES = 10_000


def engine_handler(loop: EngineCoreLoop) -> grpc.GenericRpcHandler:
    """Returns the gRPC handler of all of an engine's methods."""

    def generate(commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Update]:
        if (tracer := tracing.get_tracer("tgi_server")) is None:
            return _stream_updates(loop, commands, is_guest=False)
        spans = RequestSpans(tracer)
        return spans.watch_updates(_stream_updates(loop, spans.watch_commands(commands), is_guest=False))

    def join(commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Update]:
        return _stream_updates(loop, _then_cancel(commands), is_guest=True)

    service = EngineService(loop)
    methods = {name: _unary_handler(service, name) for name in vars(rpc.EngineCalls) if name[0] != "_"}
    for name, stream in ((rpc.GENERATE, generate), (rpc.JOIN, join)):
        methods[name] = grpc.stream_stream_rpc_method_handler(stream, rpc.decode_command, rpc.encode)
    if loop.engine.remote_connector is not None:
        methods[rpc.EXPORT_BLOCKS] = export_handler(loop.engine.remote_connector, loop)
    return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)


def _unary_handler(service: rpc.EngineCalls, name: str) -> grpc.RpcMethodHandler:
    def answer(arguments: tuple[Any, ...], context: grpc.ServicerContext) -> bytes:
        try:
            # It is encoded here, since gRPC takes a result of None for a failure.
            return rpc.encode(getattr(service, name)(*arguments))
        except RequestError as error:
            return context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    signature = rpc.signature(getattr(rpc.EngineCalls, name))
    return grpc.unary_unary_rpc_method_handler(answer, signature.decode_arguments)


def _stream_updates(loop: EngineCoreLoop, commands: Iterator[Command], *, is_guest: bool) -> Iterator[Update]:
    updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()

    def listener(update: Update) -> None:
        updates.put(update)
        if is_guest and updates.qsize() == _MAX_UNREAD_UPDATES:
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
    """Passes a guest's commands on, and cancels its requests when it leaves."""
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
        given = dict(details.invocation_metadata).get(rpc.SECRET_METADATA_KEY, b"")
        if hmac.compare_digest(given, self._secret):
            return continuation(details)
        # A streaming handler runs before any message is read, whatever kind the method is.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "The launch's secret is needed."
            )
        )


def start_server(address: str, secret: bytes, loop: EngineCoreLoop, config: Config) -> grpc.Server:
    assert secret or address.startswith("unix:"), "only a socket in a private folder may go without a secret"
    if loop.engine.remote_connector is not None:
        start_loaders(loop.engine.remote_connector, loop, config.supervision.engine_stall_timeout, secret)
    server = grpc.server(
        ThreadPoolExecutor(max_workers=32),
        [engine_handler(loop)],
        interceptors=[_SecretCheck(secret)] if secret else [],
        options=rpc.CHANNEL_OPTIONS,
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(
            f"The engine cannot listen on {address}: set TMPDIR to a short, writable path."
        ) from None
    server.start()
    return server
