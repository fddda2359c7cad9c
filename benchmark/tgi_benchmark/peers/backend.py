"""Defines the servers that the `peers` mode can start, and tgi-hpu itself as one of them."""

import asyncio
import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.peers.scenarios import Scenario, Sender
from tgi_benchmark.process import HOST, free_port, launcher_command, start_process
from tgi_benchmark.results import Run, Workload
from tgi_server.utils.version import VERSION


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """The settings with which a back end is started."""

    model_id: str
    dtype: str
    threads: int
    scenarios: Sequence[Scenario]
    folder: Path  # for converted weights
    program: Path | None  # the peer's executable, from the command line

    def converted_weights(self, suffix: str, convert: Callable[[Path], None]) -> Path:
        """Returns the path of the weights in a peer's format, which `convert` writes unless it exists."""
        path = self.folder / f"{quote(self.model_id, safe='')}-{self.dtype}{suffix}"
        if not path.exists():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # An interrupted conversion must leave nothing that a later invocation would use.
                with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                    convert(unfinished := Path(scratch, path.name))
                    unfinished.rename(path)
            except OSError as error:
                raise BenchmarkError(f"The weights cannot be converted into {self.folder}: {error}") from None
        return path


class RunningServer(NamedTuple):
    """A started server, with the function that sends prompts to it."""

    send: Sender
    command: list[str]
    version: str | None
    pid: int


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A server that the benchmark can start."""

    name: str
    dtypes: Mapping[str, tuple[str, ...]]  # for each precision, its names of the formats to try
    start: Callable[[LaunchConfig], contextlib.AbstractContextManager[RunningServer]]
    extra_modules: tuple[str, ...] = ()

    def require_installed(self) -> None:
        if missing := [module for module in self.extra_modules if importlib.util.find_spec(module) is None]:
            raise BenchmarkError(
                f'{self.name} needs {", ".join(missing)}: run `pip install ".[benchmark]"` in the checkout.'
            )


@contextlib.contextmanager
def start_http_server(
    command: list[str], threads: int, version: str | None, exact_length_fields: Mapping[str, object]
) -> Iterator[RunningServer]:
    """Starts an HTTP server and waits for /health. The port number is appended to `command`."""
    port = free_port()
    endpoint = Endpoint(f"http://{HOST}:{port}", exact_length_fields)

    def send(workload: Workload, prompts: list[str]) -> tuple[Run, list[str]]:
        return asyncio.run(send_run(endpoint, workload, prompts, None, lambda _: None))

    with start_process([*command, str(port)], threads) as server:
        server.wait_until_ready(port, "/health")
        yield RunningServer(send, [*command, str(port)], version, server.process.pid)


def precision_setting(dtype: str) -> dict[str, str]:
    """Returns tgi-hpu's setting for one of its weight formats."""
    return {"quantize" if dtype.startswith("int") else "dtype": dtype}


def _start_tgi_hpu(launch: LaunchConfig) -> AbstractContextManager[RunningServer]:
    [(name, value)] = precision_setting(launch.dtype).items()
    flags = "--device", "cpu", f"--{name}", value
    return start_http_server(
        launcher_command(launch.model_id, *flags), launch.threads, VERSION, {"ignore_eos": True}
    )


TGI_HPU = Backend(
    name="tgi-hpu",
    dtypes={"16-bit": ("bfloat16",), "int8": ("int8",), "int4": ("int4",)},
    start=_start_tgi_hpu,
)
