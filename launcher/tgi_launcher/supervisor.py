"""Supervises the router and the engines until a stop signal, or a failure that no restart can mend."""

import contextlib
import logging
import math
import signal
import threading
import time

from tgi_launcher import preflight
from tgi_server.config.config import Config
from tgi_server.executor.supervision.child_main import ABANDON_SIGNAL, EXPLAINED_FAILURE, ChildArguments
from tgi_server.executor.supervision.child_process import ChildProcess, describe_exit
from tgi_server.executor.supervision.supervisor import ENGINE_MODULE, Replicas, open_replicas

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5  # for the router to exit once it has drained, or has no engine left


def supervise(config: Config, engine_module: str = ENGINE_MODULE) -> int:
    """Starts the processes and waits for them. Returns the exit code, which is 0 after a requested stop."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, it must stay ignored
        signal.signal(signal.SIGHUP, lambda *_: stop.set())

    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as sockets:
            http_flag = "--port" if config.server.aip_http_port is None else "AIP_HTTP_PORT"
            http_fds = sockets.enter_context(preflight.listen(config, config.server.port, http_flag))
            metrics_fds: tuple[int, ...] = ()
            if (port := config.server.prometheus_port) is not None and port != config.server.port:
                metrics_fds = sockets.enter_context(preflight.listen(config, port, "--prometheus-port"))
            replicas = stack.enter_context(open_replicas(config, engine_module))
            replicas.poll(time.monotonic())
            router_arguments = ChildArguments(
                config=config,
                heartbeat_fds=replicas.heartbeat_fds,
                http_socket_fds=http_fds,
                metrics_socket_fds=metrics_fds,
            )
            router = ChildProcess("tgi_server.entrypoints.http", router_arguments, replicas.reaper)
            stack.callback(router.close)
        return _watch(config, replicas, router, stop)


def _watch(config: Config, replicas: Replicas, router: ChildProcess, stop: threading.Event) -> int:
    """Polls until the router exits. Engines are restarted during the drain too, as requests still run."""
    deadline = math.inf
    while (now := time.monotonic()) < deadline:
        if stop.is_set() and deadline == math.inf:
            logger.info(
                "Stopping: running requests get up to %d s.", config.supervision.graceful_termination_timeout
            )
            router.process.terminate()
            deadline = now + config.supervision.graceful_termination_timeout + _EXIT_SECONDS
        if (code := router.process.poll()) is not None:
            if stop.is_set():
                break
            if code == EXPLAINED_FAILURE:
                return code
            logger.error("The router %s.", describe_exit(code))
            return 1
        if (failure := replicas.poll(now)) is not None:
            router.process.send_signal(ABANDON_SIGNAL)
            router.wait(_EXIT_SECONDS)
            return 0 if stop.is_set() else failure
        time.sleep(_POLL_SECONDS)
    return 0
