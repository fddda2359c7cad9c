"""The router from start to exit: serve HTTP at once, reach the engine, and drain on SIGTERM."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from tgi_protocol.child import Assignment
from tgi_protocol.errors import StartupError
from tgi_router.app import create_app
from tgi_router.service import Service

# Longer than the idle time of common clients and load balancers, so that they are the ones to close.
_KEEP_ALIVE_SECONDS = 620
# After the drain, only the last bytes of finished replies are left to send.
_LAST_WRITES_SECONDS = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port on SIGTERM, and probes need an answer during the drain."""
        yield


def serve(assignment: Assignment) -> None:
    if assignment.http_socket_fd is None:
        raise StartupError("The router was given no socket: start it with text-generation-launcher.")
    uvloop.run(_serve(assignment, socket.socket(fileno=assignment.http_socket_fd)))


async def _serve(assignment: Assignment, listener: socket.socket) -> None:
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    service = Service(assignment.config, assignment.engine_address)
    server = _http_server(service)
    http = asyncio.create_task(server.serve([listener]))
    link = asyncio.create_task(service.run())
    termination = asyncio.create_task(terminated.wait())

    pending = {http, link, termination}
    while termination in pending and http in pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()  # a fault in one of them ends the process

    await service.drain()
    server.should_exit = True
    await http
    link.cancel()
    await asyncio.wait([link])


def _http_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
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
