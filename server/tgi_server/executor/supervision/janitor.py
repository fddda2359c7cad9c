"""A small process that outlives the launcher by a moment, and clears away what a killed one leaves.

It reads a list of leftovers on each line of its standard input, and acts on the last when that ends.
It runs as a script, with nothing but the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys


class Janitor:
    def __init__(self, folder: str, link: str) -> None:
        self._paths = folder, link
        self._groups: set[int] = set()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._tell()

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._tell()

    def forget(self, group: int) -> None:
        """Its number may soon be another's."""
        self._groups.discard(group)
        self._tell()

    def close(self) -> None:
        self._process.communicate()

    def _tell(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([*self._paths, list(self._groups)]).encode() + b"\n")


def _clear_away(folder: str, link: str, groups: list[int]) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(OSError):
        if os.path.dirname(os.readlink(link)) == folder:
            os.unlink(link)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # A service manager signals every process, and the launcher may still be draining.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if lines := sys.stdin.readlines():
        _clear_away(*json.loads(lines[-1]))
