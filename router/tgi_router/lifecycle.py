"""The router from start to exit: serve HTTP at once, reach the engine, and drain on SIGTERM."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp

from tgi_protocol import tracing
from tgi_protocol.child import Assignment
from tgi_protocol.errors import StartupError
from tgi_router import status_routes
from tgi_router.app import create_app
from tgi_router.service import Service
from tgi_router.tracing import with_tracing

# Longer than the idle time of common clients and load balancers, so that they are the ones to close.
_KEEP_ALIVE_SECONDS = 620
# After the drain, only the last bytes of finished replies are left to send.
_LAST_WRITES_SECONDS = 1
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port on SIGTERM, and probes need an answer during the drain."""
        yield


def serve(assignment: Assignment) -> None:
    if assignment.http_socket_fd is None:
        raise StartupError("The router was given no socket: start it with text-generation-launcher.")
    # A full collection stalls every stream, and a token's objects form no cycles.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    uvloop.run(_serve(assignment, socket.socket(fileno=assignment.http_socket_fd)))
    tracing.flush()


async def _serve(assignment: Assignment, listener: socket.socket) -> None:
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    service = Service(assignment.config, assignment.engine_address)
    servers = {listener: _http_server(with_tracing(create_app(service)))}
    if assignment.metrics_socket_fd is not None:
        servers[socket.socket(fileno=assignment.metrics_socket_fd)] = _http_server(_metrics_app(service))
    http = {asyncio.create_task(server.serve([port])) for port, server in servers.items()}
    link = asyncio.create_task(service.run())
    termination = asyncio.create_task(terminated.wait())

    pending = {*http, link, termination}
    while termination in pending and http <= pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()  # a fault in one of them ends the process

    await service.drain()
    for server in servers.values():
        server.should_exit = True
    await asyncio.gather(*http)
    link.cancel()
    await asyncio.wait([link])


def _metrics_app(service: Service) -> ASGIApp:
    app = Starlette(routes=[Route("/metrics", status_routes.metrics)])
    app.state.service = service
    return app


def _http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http="httptools",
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
