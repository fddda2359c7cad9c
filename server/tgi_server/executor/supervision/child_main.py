"""The child's side of supervision: it reads its arguments, reports failures and exits with the launcher."""

import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable

import msgspec

from tgi_server.config import tracing
from tgi_server.config.config import Config
from tgi_server.config.logs import configure_logging, hide_in_logs
from tgi_server.config.parallel import SINGLE_RANK, RankInfo
from tgi_server.protocol.errors import StartupError, is_full_disk
from tgi_server.protocol.heartbeat import open_heartbeat

logger = logging.getLogger("tgi_launcher")

# The child has logged the cause and the fix, so the launcher adds nothing.
EXPLAINED_FAILURE = 2
# This makes a stalled engine print the stack of each thread.
DUMP_SIGNAL = signal.SIGUSR1
# This tells the router that no engine will be restarted.
ABANDON_SIGNAL = signal.SIGUSR2
# llguidance recurses deeply, in the router's threads and in the engine's.
THREAD_STACK_BYTES = 16 * 2**20


class Rendezvous(msgspec.Struct, frozen=True, kw_only=True):
    """Where the ranks of a replica find each other."""

    path: str = ""  # a private file, for ranks that the launcher starts itself
    host: str = ""  # the address of rank 0, on Ray
    port: int = 0
    own_host: str | None = None  # the address of this rank, on Ray


class ChildArguments(msgspec.Struct, frozen=True, kw_only=True):
    """A child's arguments. They arrive as JSON on its standard input, which other users cannot read."""

    config: Config
    rank_info: RankInfo = SINGLE_RANK
    rendezvous: Rendezvous = Rendezvous()
    heartbeat_fds: tuple[int, ...] = ()  # an engine gets its own, and the router gets every replica's
    http_socket_fds: tuple[int, ...] = ()  # the router's listening sockets, one for each address
    metrics_socket_fds: tuple[int, ...] = ()  # the same for --prometheus-port

    @property
    def descriptors(self) -> list[int]:
        return [*self.heartbeat_fds, *self.http_socket_fds, *self.metrics_socket_fds]


def run_child(main: Callable[[ChildArguments], None]) -> None:
    """Sets up signals, logging and tracing, and runs `main`. Any exception ends the process at once."""
    threading.stack_size(THREAD_STACK_BYTES)
    # A terminal or a service manager may signal every process, and the launcher decides who stops when.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL)
    child_arguments = msgspec.json.decode(sys.stdin.buffer.readline(), type=ChildArguments)
    configure_logging(
        child_arguments.config.observability.log_level, child_arguments.config.observability.json_output
    )
    hide_in_logs(
        *child_arguments.config.server.api_key,
        *(open_heartbeat(fd).secret.decode() for fd in child_arguments.heartbeat_fds),
    )
    logging.captureWarnings(True)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        tracing.configure_tracing(child_arguments.config)
        main(child_arguments)
    except StartupError as error:
        logger.error("%s", error)
        os._exit(EXPLAINED_FAILURE)
    except BaseException as error:
        if is_full_disk(error):
            logger.error("A disk is full: free some space in --compile-cache, HF_HOME or TMPDIR.")
            os._exit(EXPLAINED_FAILURE)
        logger.exception("The process failed.")
        # An orderly exit would wait for threads that wait for this one.
        os._exit(1)


def _exit_with_launcher() -> None:
    """Exits when standard input closes, which means that the launcher has died or wants this child to end."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    tracing.flush()
    os._exit(1)
