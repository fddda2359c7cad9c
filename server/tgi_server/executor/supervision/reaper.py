"""The reaper is a small process that outlives the launcher, and cleans up even if that was killed.

Each line of its standard input lists the folder, the symlink and the process groups to remove, and it acts on
the last line when the input ends. It runs as a script, and so imports only the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys


class Reaper:
    """Starts the reaper process, and keeps its list of process groups up to date."""

    def __init__(self, folder: str, link: str) -> None:
        self._paths = folder, link
        self._process_groups: set[int] = set()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._send_state()

    def register(self, process_group: int) -> None:
        self._process_groups.add(process_group)
        self._send_state()

    def unregister(self, process_group: int) -> None:
        """Removes a process group that has ended, since its id may soon be reused."""
        self._process_groups.discard(process_group)
        self._send_state()

    def close(self) -> None:
        self._process.communicate()

    def _send_state(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([*self._paths, list(self._process_groups)]).encode() + b"\n")


def _clean_up(folder: str, link: str, process_groups: list[int]) -> None:
    for process_group in process_groups:
        with contextlib.suppress(OSError):
            os.killpg(process_group, signal.SIGKILL)
    with contextlib.suppress(OSError):
        if os.path.dirname(os.readlink(link)) == folder:
            os.unlink(link)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # A service manager signals every process, and the launcher may still be draining.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if lines := sys.stdin.readlines():
        _clean_up(*json.loads(lines[-1]))
