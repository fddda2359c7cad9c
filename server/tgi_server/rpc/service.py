"""Serves engine.proto on threads of its own, so that it answers while a step runs."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from tgi_protocol import tracing, wire
from tgi_protocol.errors import StartupError
from tgi_protocol.messages import Command, EngineInfo, Update
from tgi_server.engine.loop import EngineLoop
from tgi_server.rpc.tracing import RequestSpans


def start_service(address: str, info: EngineInfo, loop: EngineLoop) -> grpc.Server:
    def generate(commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Update]:
        if (tracer := tracing.get_tracer("tgi_server")) is None:
            return follow(commands)
        spans = RequestSpans(tracer)
        return spans.watch_updates(follow(spans.watch_commands(commands)))

    def follow(commands: Iterator[Command]) -> Iterator[Update]:
        updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        listener = updates.put

        def read_commands() -> None:
            with contextlib.suppress(grpc.RpcError):
                for command in commands:
                    loop.send(command)
            loop.detach(listener)
            updates.put(None)

        loop.attach(listener)
        threading.Thread(target=read_commands, daemon=True).start()
        while (update := updates.get()) is not None:
            yield update

    methods = {
        "Info": grpc.unary_unary_rpc_method_handler(lambda *_: info, response_serializer=wire.encode),
        "Generate": grpc.stream_stream_rpc_method_handler(generate, wire.decoder(Command), wire.encode),
    }
    server = grpc.server(
        ThreadPoolExecutor(max_workers=4),
        handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, methods)],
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
