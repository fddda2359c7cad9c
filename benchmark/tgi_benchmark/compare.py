"""`compare`: two servers or releases, measured in alternating runs."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from tgi_benchmark.contenders.ours import launcher_command
from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.machine import server_threads
from tgi_benchmark.measure import Meter
from tgi_benchmark.process import HOST, free_port, started
from tgi_benchmark.results import Measurement, Run, Server, Workload
from tgi_benchmark.scratch import Scratch
from tgi_server.frontend.data_files.prompts_file import Prompt

ROLES = ("baseline", "candidate")
_LAUNCHER = "text-generation-launcher"


def is_server(side: str) -> bool:
    return side.lower().startswith(("http://", "https://")) and not side.endswith((".whl", ".tar.gz", ".zip"))


def measure_both(
    sides: Sequence[str],
    model_id: str,
    client: Endpoint,
    workload: Workload,
    prompts: Sequence[Iterator[Prompt]],
) -> list[Measurement]:
    """`client` has all but the URL."""
    with contextlib.ExitStack() as stack:
        meters = []
        for role, side, own_prompts in zip(ROLES, sides, prompts, strict=True):
            if is_server(side):
                endpoint = replace(client, url=side)
                server = Server(name=f"{role} {endpoint.name}")
            else:
                server = stack.enter_context(_release(role, side, model_id, port := free_port()))
                endpoint = replace(client, url=f"http://{HOST}:{port}")
            meters.append(Meter(server, endpoint, workload, own_prompts))
        for meter in meters:
            meter.warm_up()
        runs: tuple[list[Run], ...] = ([], [])
        for number in range(workload.runs):
            # Each goes first in turn, so that a drift in the machine's speed favours neither.
            for index in (number % 2, 1 - number % 2):
                runs[index].append(meters[index].run(f"run {number + 1} of {workload.runs}"))
        return [meter.record(own) for meter, own in zip(meters, runs, strict=True)]


@contextlib.contextmanager
def _release(role: str, source: str, model_id: str, port: int) -> Iterator[Server]:
    credentials = urlsplit(source).netloc.rpartition("@")[0]
    name = f"{role} {source.replace(credentials + '@', '') if credentials else source}"
    with tempfile.TemporaryDirectory(prefix="tgi-release-") as folder:
        launcher = Path(source, "bin", _LAUNCHER).absolute()
        if not launcher.is_file():
            with progress(f"{name}: installing"):
                scratch = Scratch(Path(folder))
                scratch.install_ours(str(Path(source).absolute()) if Path(source).exists() else source)
            launcher = scratch.scripts / _LAUNCHER
        if not launcher.is_file():
            raise BenchmarkError(f"The {name} has no {_LAUNCHER}: name a release of tgi-hpu, or a URL.")
        command, threads = [*launcher_command(model_id, launcher=str(launcher)), str(port)], server_threads()
        with started(command, threads) as process:
            with progress(f"{name}: starting"):
                process.wait_until_ready(port, "/ready")
            yield Server(name=name, threads=threads, command=command)
