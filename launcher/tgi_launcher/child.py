"""One of the launcher's children, with all that it starts."""

import contextlib
import os
import signal
import subprocess
import sys

import msgspec

from tgi_launcher.janitor import Janitor
from tgi_launcher.relay import relay
from tgi_protocol.child import Assignment

# A process that a driver holds cannot be killed, and must not hold the launcher too.
_DEATH_SECONDS = 5


class Child:
    def __init__(self, module: str, assignment: Assignment, janitor: Janitor) -> None:
        # The working folder leaves the import path, so that a stray file there cannot shadow a library.
        program = (
            "import runpy, sys; sys.path[:] = filter(None, sys.path); "
            f"runpy.run_module({module!r}, run_name='__main__')"
        )
        is_relayed = assignment.config.json_output
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if is_relayed else None,
            stderr=subprocess.STDOUT if is_relayed else None,
            pass_fds=assignment.descriptors,
            # A group of its own: the compilers that it starts end with it, and no terminal signals it.
            start_new_session=True,
        )
        self._janitor = janitor
        janitor.watch(self.process.pid)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(relay(self.process.stdout, module))
        assert self.process.stdin is not None
        self._input = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._input.write(msgspec.json.encode(assignment) + b"\n")
            self._input.flush()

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


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed; if memory ran out, lower --max-batch-total-tokens"
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"ended unexpectedly, with status {code}"
