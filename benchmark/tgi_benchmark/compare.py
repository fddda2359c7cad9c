"""The `compare` mode: measures two servers or releases in alternating runs."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.measure import LoadGenerator
from tgi_benchmark.process import HOST, free_port, launcher_command, server_threads, start_process
from tgi_benchmark.results import Measurement, Run, Server, Workload
from tgi_benchmark.scratch import ScratchEnvironment
from tgi_server.frontend.data_files.prompts_file import Prompt

ROLES = ("baseline", "candidate")
_LAUNCHER = "text-generation-launcher"


def is_server(side: str) -> bool:
    """Returns whether an argument is a server's URL, as opposed to a release to start."""
    return side.lower().startswith(("http://", "https://")) and not side.endswith((".whl", ".tar.gz", ".zip"))


def measure_both(
    sides: Sequence[str],
    model_id: str,
    client: Endpoint,
    workload: Workload,
    prompts: Sequence[Iterator[Prompt]],
) -> list[Measurement]:
    """Measures the baseline and the candidate. `client` holds every setting of a request except the URL."""
    with contextlib.ExitStack() as stack:
        generators = []
        for role, side, side_prompts in zip(ROLES, sides, prompts, strict=True):
            if is_server(side):
                endpoint = replace(client, url=side)
                server = Server(name=f"{role} {endpoint.name}")
            else:
                server = stack.enter_context(_start_release(role, side, model_id, port := free_port()))
                endpoint = replace(client, url=f"http://{HOST}:{port}")
            generators.append(LoadGenerator(server, endpoint, workload, side_prompts))
        for generator in generators:
            generator.warm_up()
        runs: tuple[list[Run], ...] = ([], [])
        for number in range(workload.runs):
            # The order alternates, so that a drift in the machine's speed favours neither server.
            for index in (number % 2, 1 - number % 2):
                runs[index].append(generators[index].run(f"run {number + 1} of {workload.runs}"))
        return [generator.record(side_runs) for generator, side_runs in zip(generators, runs, strict=True)]


@contextlib.contextmanager
def _start_release(role: str, source: str, model_id: str, port: int) -> Iterator[Server]:
    """Starts a release, after installing it in a temporary environment unless it already is one."""
    credentials = urlsplit(source).netloc.rpartition("@")[0]
    name = f"{role} {source.replace(credentials + '@', '') if credentials else source}"
    with tempfile.TemporaryDirectory(prefix="tgi-release-") as folder:
        launcher = Path(source, "bin", _LAUNCHER).absolute()
        if not launcher.is_file():
            with progress(f"{name}: installing"):
                scratch = ScratchEnvironment(Path(folder))
                scratch.install_ours(str(Path(source).absolute()) if Path(source).exists() else source)
            launcher = scratch.scripts / _LAUNCHER
        if not launcher.is_file():
            raise BenchmarkError(f"The {name} has no {_LAUNCHER}: name a release of tgi-hpu, or a URL.")
        command, threads = [*launcher_command(model_id, launcher=str(launcher)), str(port)], server_threads()
        with start_process(command, threads) as process:
            with progress(f"{name}: starting"):
                process.wait_until_ready(port, "/ready")
            yield Server(name=name, threads=threads, command=command)
