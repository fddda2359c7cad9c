"""One of the launcher's children, with all that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import msgspec
import psutil

from tgi_server.executor.supervision import log_relay
from tgi_server.executor.supervision.child_main import ChildArguments
from tgi_server.executor.supervision.janitor import Janitor

# A process that a driver holds cannot be killed, and must not hold the launcher too.
_DEATH_SECONDS = 5


class Child:
    def __init__(
        self,
        module: str,
        child_arguments: ChildArguments,
        janitor: Janitor,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        if on_line is None and child_arguments.config.observability.json_output:
            on_line = partial(log_relay.pass_on, module, True)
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
            # A group of its own: the compilers that it starts end with it, and no terminal signals it.
            start_new_session=True,
        )
        self._janitor = janitor
        janitor.watch(self.process.pid)
        self._stack = contextlib.ExitStack()
        if on_line and self.process.stdout:
            self._stack.enter_context(log_relay.reading(self.process.stdout, on_line))
        assert self.process.stdin is not None
        self._input = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._input.write(msgspec.json.encode(child_arguments) + b"\n")
            self._input.flush()

    def processor_seconds(self) -> float:
        return processor_seconds(self.process.pid)

    def is_stopped(self) -> bool:
        """Says whether a signal such as SIGSTOP has suspended the process."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def dismiss(self) -> None:
        """A child sends its last spans, and exits, when its standard input ends."""
        with contextlib.suppress(BrokenPipeError):
            self._input.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.wait(_DEATH_SECONDS)
        self._janitor.forget(self.process.pid)
        self.dismiss()
        self._stack.close()


def processor_seconds(pid: int) -> float:
    """With those of its compilers."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            total += sum(process.cpu_times()[:4])
    return total


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed; if memory ran out, lower --max-batch-total-tokens"
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"ended unexpectedly, with status {code}"
