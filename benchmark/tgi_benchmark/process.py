"""Starts a server, waits until it is ready, and leaves none of its processes behind."""

import http.client
import os
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import psutil

from tgi_benchmark.errors import BenchmarkError, last_line

HOST = "127.0.0.1"
# A first start may download the weights and compile every shape.
START_LIMIT_SECONDS = 3600
STOP_LIMIT_SECONDS = 20


@dataclass(frozen=True)
class ServerProcess:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def wait_until_ready(self, port: int, path: str) -> None:
        deadline = time.monotonic() + START_LIMIT_SECONDS
        while not _answers_ok(port, path):
            if (status := self.process.poll()) is not None:
                raise BenchmarkError(f"Exited with status {status} before it was ready: {self.last_words()}")
            if time.monotonic() > deadline:
                raise BenchmarkError(f"Not ready after {START_LIMIT_SECONDS} seconds: {self.last_words()}")
            time.sleep(0.25)

    def last_words(self) -> str:
        self.log.seek(0)
        return last_line(self.log.read().decode(errors="replace"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def started(command: list[str], threads: int) -> Iterator[ServerProcess]:
    # This environment's commands come first, whether or not it is activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    environment = {
        **os.environ,
        "PATH": path,
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }
    with tempfile.TemporaryFile("a+b") as log:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise BenchmarkError(f"Cannot run {command[0]}: {error.strerror}.") from error
        try:
            yield ServerProcess(process, log)
        finally:
            _stop(process)


def _answers_ok(port: int, path: str) -> bool:
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A worker that outlived its server would take cores from the next one."""
    if process.poll() is not None:
        return
    workers = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_LIMIT_SECONDS)
    finally:  # also on a second Ctrl-C
        process.kill()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        process.wait()
