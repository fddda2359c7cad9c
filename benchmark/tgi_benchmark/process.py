"""Starts servers, waits until they are ready, and stops them with all of their child processes."""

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
# A first start may download the weights and compile every bucket.
START_TIMEOUT_SECONDS = 3600
STOP_TIMEOUT_SECONDS = 20
_IDLE_POLL_SECONDS, _IDLE_POLLS, _IDLE_SHARE = 0.5, 60, 0.1


@dataclass(frozen=True)
class ServerProcess:
    """A running child process, and the file that holds its output."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def wait_until_ready(self, port: int, path: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not _answers_ok(port, path):
            if (status := self.process.poll()) is not None:
                raise BenchmarkError(
                    f"Exited with status {status} before it was ready: {self.last_log_line()}"
                )
            if time.monotonic() > deadline:
                raise BenchmarkError(
                    f"Not ready after {START_TIMEOUT_SECONDS} seconds: {self.last_log_line()}"
                )
            time.sleep(0.25)

    def last_log_line(self) -> str:
        self.log.seek(0)
        return last_line(self.log.read().decode(errors="replace"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def start_process(command: list[str], threads: int) -> Iterator[ServerProcess]:
    """Runs a command with the given number of threads until the context exits."""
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
    """Stops a process and its descendants. A leftover worker would take cores from the next server."""
    if process.poll() is not None:
        return
    workers = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_SECONDS)
    finally:  # also on a second Ctrl-C
        process.kill()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        process.wait()


def wait_until_idle(pid: int) -> None:
    """Waits, for at most half a minute, until a server has ended what it does in the background at first."""
    with suppress(psutil.Error):  # the next request reports a server that has exited
        processes = [server := psutil.Process(pid), *server.children(recursive=True)]
        for _ in range(_IDLE_POLLS):
            before = _processor_seconds(processes)
            time.sleep(_IDLE_POLL_SECONDS)
            if _processor_seconds(processes) - before < _IDLE_SHARE * _IDLE_POLL_SECONDS:
                return


def _processor_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def server_threads() -> int:
    """Returns OMP_NUM_THREADS if it is set, or else the physical cores that this process may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def launcher_command(
    model_id: str, *flags: str, launcher: str = "text-generation-launcher", warmup: str = "full"
) -> list[str]:
    """Returns the launcher's command line, up to and including `--port`."""
    return [launcher, "--model-id", model_id, *flags, "--warmup", warmup, "--hostname", HOST, "--port"]


@contextmanager
def start_server(model_id: str, *flags: str, warmup: str = "full") -> Iterator[str]:
    """Runs tgi-hpu until the context exits, and yields its URL once it is ready."""
    port = free_port()
    with start_process(
        [*launcher_command(model_id, *flags, warmup=warmup), str(port)], server_threads()
    ) as server:
        server.wait_until_ready(port, "/ready")
        yield f"http://{HOST}:{port}"
