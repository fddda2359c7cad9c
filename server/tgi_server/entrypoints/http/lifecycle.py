"""Runs the HTTP server's process: it listens at once, connects to the engines, and drains on SIGTERM."""

import asyncio
import contextlib
import gc
import itertools
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tgi_server.config import environment, tracing
from tgi_server.entrypoints.http import status_routes
from tgi_server.entrypoints.http.app import create_app
from tgi_server.entrypoints.http.connection import Connection, sweep
from tgi_server.entrypoints.http.request_log import disable_request_log, record_of, with_request_log
from tgi_server.entrypoints.http.service import Service
from tgi_server.entrypoints.http.tracing import with_tracing
from tgi_server.executor.supervision.child_main import ABANDON_SIGNAL, ChildArguments
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.protocol.errors import StartupError, UnavailableError
from tgi_server.protocol.heartbeat import open_heartbeat
from tgi_server.utils.memory import return_free_memory

# Longer than the idle time of common clients and load balancers, so that they are the ones to close.
_KEEP_ALIVE_SECONDS = 620
# After the drain, only the last bytes of finished replies are left to send.
_LAST_WRITES_SECONDS = 1
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
_GC_SECONDS = 10
_BUSY_REQUESTS = 64
_BUSY_GC_SECONDS = 300


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port on SIGTERM, and probes need an answer during the drain."""
        yield


def serve(child_arguments: ChildArguments) -> None:
    if not child_arguments.http_socket_fds:
        raise StartupError("The router was given no socket: start it with text-generation-launcher.")
    # A full collection stalls every stream, and a token's objects form no cycles.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    # While a thread works on a large prompt, the loop would wait 5 ms after each of its system calls.
    sys.setswitchinterval(0.0005)
    # The usual limit of 1,024 would let many idle connections shut the probes out.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if child_arguments.config.observability.disable_log_requests:
        disable_request_log()
    uvloop.run(_serve(child_arguments))
    tracing.flush()


async def _serve(child_arguments: ChildArguments) -> None:
    terminated = asyncio.Event()
    heartbeats = list(map(open_heartbeat, child_arguments.heartbeat_fds))
    scratch_dir = environment.variables().get(environment.SCRATCH_NAME)
    service = Service(llm := AsyncLLM(child_arguments.config, heartbeats, scratch_dir=scratch_dir))

    def abandon() -> None:
        llm.shut_down(UnavailableError("the engine has stopped"))
        terminated.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncio.get_running_loop().add_signal_handler(ABANDON_SIGNAL, abandon)
    servers = {child_arguments.http_socket_fds: _http_server(with_tracing(create_app(service)))}
    if child_arguments.metrics_socket_fds:
        servers[child_arguments.metrics_socket_fds] = _http_server(_metrics_app(service))
    http = {
        asyncio.create_task(server.serve([socket.socket(fileno=fd) for fd in descriptors]))
        for descriptors, server in servers.items()
    }
    connections = [server.server_state.connections for server in servers.values()]
    background = {
        asyncio.create_task(llm.replicas.run()),
        asyncio.create_task(service.run()),
        asyncio.create_task(_collect_garbage(service)),
        asyncio.create_task(sweep(connections, child_arguments.config.server.client_timeout)),
    }
    termination = asyncio.create_task(terminated.wait())

    done, _ = await asyncio.wait({*http, *background, termination}, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()  # a fault in one of them ends the process

    await service.drain()
    for server in servers.values():
        server.should_exit = True
    await asyncio.gather(*http)
    for task in background:
        task.cancel()
    await asyncio.wait(background)


async def _collect_garbage(service: Service) -> None:
    """Collects the cycles that errors leave, which would otherwise pile up for hours."""
    for seconds in itertools.count(_GC_SECONDS, _GC_SECONDS):
        await asyncio.sleep(_GC_SECONDS)
        # A collection visits every token of every open answer, which would stall a busy server.
        if service.slots.taken < _BUSY_REQUESTS or not seconds % _BUSY_GC_SECONDS:
            gc.collect()
            return_free_memory()


def _metrics_app(service: Service) -> ASGIApp:
    async def metrics(request: Request) -> Response:
        record_of(request.scope).is_probe = True
        return await status_routes.all_metrics(request)

    app = Starlette(routes=[Route("/metrics", metrics)])
    app.state.service = service
    return with_request_log(app)


def _http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    return _HttpServer(config)
