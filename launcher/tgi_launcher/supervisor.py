"""Runs the router and the engine until a signal comes, or one of them is lost for good."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from tgi_launcher import preflight
from tgi_launcher.child import Child, describe_exit
from tgi_launcher.engine_link import engine_link
from tgi_launcher.janitor import Janitor
from tgi_launcher.keeper import Keeper
from tgi_protocol import environment, tracing
from tgi_protocol.child import ABANDON_SIGNAL, EXPLAINED_FAILURE, Assignment
from tgi_protocol.config import Config
from tgi_protocol.pulse import create_page, open_page
from tgi_protocol.socket_paths import socket_path

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5  # for a router that has drained, or has nothing left to drain to


def supervise(config: Config, engine_module: str = "tgi_server") -> int:
    """Returns the exit code: 0 after a requested stop."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())

    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as sockets:
            http_flag = "--port" if config.aip_http_port is None else "AIP_HTTP_PORT"
            http_fd = sockets.enter_context(preflight.listen(config, config.port, http_flag)).fileno()
            metrics_fd = None
            if config.prometheus_port is not None and config.prometheus_port != config.port:
                metrics_socket = preflight.listen(config, config.prometheus_port, "--prometheus-port")
                metrics_fd = sockets.enter_context(metrics_socket).fileno()
            folder = stack.enter_context(preflight.private_folder())
            environment.export({environment.SCRATCH_NAME: folder})
            janitor = Janitor(folder, str(socket_path(config.shard_uds_path)))
            stack.callback(janitor.close)
            stack.enter_context(engine_link(config.shard_uds_path, Path(folder, "engine")))
            stack.callback(os.close, page := create_page())
            task = Assignment(config=config, engine_address=f"unix:{folder}/engine", pulse_fd=page)
            keeper = Keeper(
                config, open_page(page), lambda own: Child(engine_module, replace(task, config=own), janitor)
            )
            stack.callback(keeper.close)
            keeper.tend(time.monotonic())
            routing = replace(task, http_socket_fd=http_fd, metrics_socket_fd=metrics_fd)
            router = Child("tgi_router", routing, janitor)
            stack.callback(router.close)
        status = _watch(config, keeper, router, stop)
        if config.otlp_endpoint is not None and keeper.child is not None:
            keeper.child.dismiss()
            keeper.child.wait(2 * tracing.FLUSH_SECONDS)
        return status


def _watch(config: Config, keeper: Keeper, router: Child, stop: threading.Event) -> int:
    """The engine is kept during the drain too, since the last requests still need it."""
    deadline = math.inf
    while (now := time.monotonic()) < deadline:
        if stop.is_set() and deadline == math.inf:
            logger.info("Stopping: running requests get up to %d s.", config.graceful_termination_timeout)
            router.process.terminate()
            deadline = now + config.graceful_termination_timeout + _EXIT_SECONDS
        if (code := router.process.poll()) is not None:
            if stop.is_set():
                break
            if code == EXPLAINED_FAILURE:
                return code
            logger.error("The router %s.", describe_exit(code))
            return 1
        keeper.tend(now)
        if keeper.failure is not None:
            router.process.send_signal(ABANDON_SIGNAL)
            router.wait(_EXIT_SECONDS)
            return 0 if stop.is_set() else keeper.failure
        time.sleep(_POLL_SECONDS)
    return 0
