"""Runs the router and the engine until one ends or a signal comes."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tgi_launcher.engine_link import engine_link
from tgi_launcher.preflight import listen
from tgi_launcher.relay import relay
from tgi_protocol import tracing
from tgi_protocol.child import EXPLAINED_FAILURE, Assignment
from tgi_protocol.config import Config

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
            http_fd = sockets.enter_context(listen(config, config.port, http_flag)).fileno()
            metrics_fd = None
            if config.prometheus_port is not None and config.prometheus_port != config.port:
                metrics_socket = listen(config, config.prometheus_port, "--prometheus-port")
                metrics_fd = sockets.enter_context(metrics_socket).fileno()
            # The folder is readable by this user alone, which is what keeps the engine private.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tgi-"))
            assignment = Assignment(config=config, engine_address=f"unix:{folder}/engine")
            stack.enter_context(engine_link(config.shard_uds_path, Path(folder, "engine")))
            engine = stack.enter_context(_child(engine_module, assignment))
            assignment = replace(assignment, http_socket_fd=http_fd, metrics_socket_fd=metrics_fd)
            router = stack.enter_context(_child("tgi_router", assignment))
        while not stop.wait(_POLL_SECONDS):
            for name, child in (("engine", engine), ("router", router)):
                if (code := child.poll()) is not None:
                    _report_exit(name, code)
                    _drain(router, _EXIT_SECONDS)
                    return EXPLAINED_FAILURE if code == EXPLAINED_FAILURE else 1
        logger.info("Stopping: running requests get up to %d s.", config.graceful_termination_timeout)
        _drain(router, config.graceful_termination_timeout + _EXIT_SECONDS)
        if config.otlp_endpoint is not None:
            _let_flush(engine)
        return 0


@contextlib.contextmanager
def _child(module: str, assignment: Assignment) -> Iterator["subprocess.Popen[bytes]"]:
    # The working folder leaves the import path, so that a stray file there cannot shadow a library.
    program = (
        "import runpy, sys; sys.path[:] = filter(None, sys.path); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    is_relayed = assignment.config.json_output
    process = subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if is_relayed else None,
        stderr=subprocess.STDOUT if is_relayed else None,
        pass_fds=[fd for fd in (assignment.http_socket_fd, assignment.metrics_socket_fd) if fd is not None],
        # A group of its own: the compilers that it starts end with it, and signals reach it only from here.
        start_new_session=True,
    )
    assert process.stdin is not None
    with relay(process.stdout, module):
        try:
            process.stdin.write(msgspec.json.encode(assignment) + b"\n")
            process.stdin.flush()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdin.close()


def _drain(router: "subprocess.Popen[bytes]", seconds: float) -> None:
    router.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        router.wait(seconds)


def _let_flush(engine: "subprocess.Popen[bytes]") -> None:
    """A child sends its last spans, and exits, when its standard input ends."""
    assert engine.stdin is not None
    engine.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        engine.wait(2 * tracing.FLUSH_SECONDS)


def _report_exit(name: str, code: int) -> None:
    if code == -signal.SIGKILL:
        logger.error("The %s was killed; if memory ran out, lower --max-batch-total-tokens.", name)
    elif code != EXPLAINED_FAILURE:
        logger.error("The %s ended unexpectedly, with status %d.", name, code)
