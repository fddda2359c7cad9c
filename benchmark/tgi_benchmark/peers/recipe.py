"""What a contender is given, and what it gives."""

import asyncio
import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.process import HOST, free_port, started
from tgi_benchmark.results import Run, Workload
from tgi_benchmark.works import Sender, Work


@dataclass(frozen=True, kw_only=True)
class Launch:
    model_id: str
    dtype: str
    threads: int
    works: Sequence[Work]
    folder: Path  # for converted weights
    program: Path | None  # as the user gave it


class Running(NamedTuple):
    send: Sender
    command: list[str]
    version: str | None
    pid: int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    dtypes: Mapping[str, tuple[str, ...]]  # by precision: its own names for the formats that it tries
    start: Callable[[Launch], contextlib.AbstractContextManager[Running]]
    extra_modules: tuple[str, ...] = ()

    def require_installed(self) -> None:
        if missing := [module for module in self.extra_modules if importlib.util.find_spec(module) is None]:
            raise BenchmarkError(
                f'{self.name} needs {", ".join(missing)}: run `pip install ".[benchmark]"` in the checkout.'
            )


@contextlib.contextmanager
def over_http(
    command: list[str], threads: int, version: str | None, exact_length_fields: Mapping[str, object]
) -> Iterator[Running]:
    """`command` ends with its flag for the port. The server is ready when /health says so."""
    port = free_port()
    endpoint = Endpoint(f"http://{HOST}:{port}", exact_length_fields)

    def send(workload: Workload, prompts: list[str]) -> tuple[Run, list[str]]:
        return asyncio.run(send_run(endpoint, workload, prompts, None, lambda _: None))

    with started([*command, str(port)], threads) as server:
        server.wait_until_ready(port, "/health")
        yield Running(send, [*command, str(port)], version, server.process.pid)
