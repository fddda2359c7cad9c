"""The launcher's side of supervision: it starts a child process, relays its output and stops it."""

import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import IO

import msgspec
import psutil

from tgi_server.config.logs import LEVELS, log_handler, with_fields
from tgi_server.executor.supervision.child_main import ChildArguments
from tgi_server.executor.supervision.reaper import Reaper
from tgi_server.protocol.errors import StartupError

# A process that is stuck in a device driver cannot be killed, and must not block the launcher.
_KILL_TIMEOUT_SECONDS = 5
_LOG_DRAIN_SECONDS = 1


class ChildProcess:
    """A child process that runs a Python module, together with any processes that it starts."""

    def __init__(
        self,
        module: str,
        child_arguments: ChildArguments,
        reaper: Reaper,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        if on_line is None and child_arguments.config.observability.json_output:
            on_line = partial(relay_log_line, module, True)
        # The working folder leaves the import path, so that a stray file there cannot shadow a library.
        program = (
            "import runpy, sys; sys.path[:] = filter(None, sys.path); "
            f"runpy.run_module({module!r}, run_name='__main__')"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if on_line else None,
            stderr=subprocess.STDOUT if on_line else None,
            pass_fds=child_arguments.descriptors,
            # In its own process group, its compilers are killed with it, and no terminal signals it.
            start_new_session=True,
        )
        self._reaper = reaper
        reaper.register(self.process.pid)
        self._stack = contextlib.ExitStack()
        if on_line and self.process.stdout:
            self._stack.enter_context(_read_lines(self.process.stdout, on_line))
        assert self.process.stdin is not None
        self._stdin = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(msgspec.json.encode(child_arguments) + b"\n")
            self._stdin.flush()

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def is_stopped(self) -> bool:
        """Returns whether a signal such as SIGSTOP has suspended the process."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def request_exit(self) -> None:
        """Closes the child's standard input, which makes it export its last trace spans and exit."""
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.wait(_KILL_TIMEOUT_SECONDS)
        self._reaper.unregister(self.process.pid)
        self.request_exit()
        self._stack.close()


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time used by a process and its descendants, such as compilers."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            total += sum(process.cpu_times()[:4])
    return total


def describe_exit(code: int) -> str:
    """Returns the predicate of a log sentence about an exit code, such as "crashed (Aborted)"."""
    if code == -signal.SIGKILL:
        return "was killed; if memory ran out, lower --max-batch-total-tokens"
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"ended unexpectedly, with status {code}"


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """Creates a temporary folder that only this user can enter, which keeps the engine's socket private."""
    try:
        return tempfile.TemporaryDirectory(prefix="tgi-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(
            f"No temporary folder can be made ({error.strerror}): free some space, or set TMPDIR."
        ) from None


@contextlib.contextmanager
def _read_lines(stream: IO[bytes], on_line: Callable[[str], None]) -> Iterator[None]:
    """Calls `on_line` from a thread for each line. Exit the context only after the child has ended."""

    def read() -> None:
        # As text, a progress bar's carriage return ends a line too.
        with io.TextIOWrapper(stream, encoding="utf-8", errors="replace") as lines:
            for line in filter(None, map(str.rstrip, lines)):
                on_line(line)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_LOG_DRAIN_SECONDS)


def relay_log_line(name: str, json_output: bool, line: str) -> None:
    """Writes a child's line to the log. It bypasses the log level, as it may be all that a crash leaves."""
    handler = log_handler()
    if json_output:
        handler.handle(_to_log_record(name, line))
        return
    # Reading must go on even if the log is closed, or the child would block.
    with handler.lock or contextlib.nullcontext(), contextlib.suppress(OSError):
        handler.stream.write(line + "\n")
        handler.flush()


def _to_log_record(name: str, line: str) -> logging.LogRecord:
    """Parses a line of a child's JSON log. Any other output, such as a compiler's, becomes a warning."""
    try:
        entry = json.loads(line)
        level = LEVELS.get(entry["level"].lower(), logging.CRITICAL)
        fields = entry["fields"]
        record = logging.LogRecord(str(entry["target"]), level, "", 0, fields.pop("message"), None, None)
        vars(record).update(with_fields(fields))
        record.created = datetime.fromisoformat(entry["timestamp"]).timestamp()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return logging.LogRecord(name, logging.WARNING, "", 0, line, None, None)
    return record
