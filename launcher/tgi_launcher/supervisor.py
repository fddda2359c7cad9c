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

import msgspec

from tgi_launcher.preflight import listen
from tgi_protocol.child import EXPLAINED_FAILURE, Assignment
from tgi_protocol.config import Config

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5  # for a router that has drained, or has nothing left to drain to


def supervise(config: Config) -> int:
    """Returns the exit code: 0 after a requested stop."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())

    with contextlib.ExitStack() as stack:
        with listen(config) as http_socket:
            # The folder is readable by this user alone, which is what keeps the engine private.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tgi-"))
            address = f"unix:{folder}/engine"
            engine = stack.enter_context(
                _child("tgi_server", Assignment(config=config, engine_address=address))
            )
            router = stack.enter_context(
                _child(
                    "tgi_router",
                    Assignment(config=config, engine_address=address, http_socket_fd=http_socket.fileno()),
                )
            )
        while not stop.wait(_POLL_SECONDS):
            for name, child in (("engine", engine), ("router", router)):
                if (code := child.poll()) is not None:
                    _report_exit(name, code)
                    _drain(router, _EXIT_SECONDS)
                    return EXPLAINED_FAILURE if code == EXPLAINED_FAILURE else 1
        logger.info("Stopping: running requests get up to %d s.", config.graceful_termination_timeout)
        _drain(router, config.graceful_termination_timeout + _EXIT_SECONDS)
        return 0


@contextlib.contextmanager
def _child(module: str, assignment: Assignment) -> Iterator["subprocess.Popen[bytes]"]:
    # The working folder leaves the import path, so that a stray file there cannot shadow a library.
    program = (
        "import runpy, sys; sys.path[:] = filter(None, sys.path); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        pass_fds=() if assignment.http_socket_fd is None else (assignment.http_socket_fd,),
        # A group of its own: the compilers that it starts end with it, and signals reach it only from here.
        start_new_session=True,
    )
    assert process.stdin is not None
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


def _report_exit(name: str, code: int) -> None:
    if code == -signal.SIGKILL:
        logger.error("The %s was killed; if memory ran out, lower --max-batch-total-tokens.", name)
    elif code != EXPLAINED_FAILURE:
        logger.error("The %s ended unexpectedly, with status %d.", name, code)
