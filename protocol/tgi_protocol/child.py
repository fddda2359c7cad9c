"""How the launcher's children get their settings, and why none outlives it."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable

import msgspec

from tgi_protocol import tracing
from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError
from tgi_protocol.logs import configure_logging

# The child has logged the cause and the fix, so the launcher adds nothing.
EXPLAINED_FAILURE = 2
# llguidance recurses deeply, in the router's threads and in the engine's.
THREAD_STACK_BYTES = 16 * 2**20


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """One JSON line on a child's standard input, which, unlike its arguments, other users cannot read."""

    config: Config
    engine_address: str  # a gRPC target
    http_socket_fd: int | None = None  # the router's: bound and listening
    metrics_socket_fd: int | None = None  # likewise, for --prometheus-port


def run_child(main: Callable[[Assignment], None]) -> None:
    threading.stack_size(THREAD_STACK_BYTES)
    # A terminal sends Ctrl-C to the whole group, and the launcher decides who stops when.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    configure_logging(assignment.config.log_level, assignment.config.json_output)
    logging.captureWarnings(True)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        tracing.configure_tracing(assignment.config)
        main(assignment)
    except StartupError as error:
        logging.getLogger("tgi_launcher").error("%s", error)
        os._exit(EXPLAINED_FAILURE)


def _exit_with_launcher() -> None:
    """The launcher holds the other end of standard input for as long as it needs this child."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    tracing.flush()
    os._exit(1)
