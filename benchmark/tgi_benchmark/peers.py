"""Measures our server and then each peer, one at a time, on the same prompts."""

from collections.abc import Collection, Iterator
from importlib.metadata import version
from itertools import islice

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.machine import server_threads
from tgi_benchmark.measure import measure
from tgi_benchmark.process import free_port, started
from tgi_benchmark.results import Measurement, Server, Workload
from tgi_benchmark.servers import HOST, OURS, PEERS, Launch, Recipe


def measure_all(
    model_id: str, peer_dtypes: Collection[str], workload: Workload, prompts: Iterator[str]
) -> list[Measurement]:
    """Ours comes first."""
    for peer in PEERS:
        peer.require_installed()
    same = list(islice(prompts, (1 + workload.runs) * workload.requests_per_run))
    peers = [(peer, dtype) for peer in PEERS for dtype in peer.dtypes if dtype in peer_dtypes]
    return [
        _start_and_measure(
            recipe, Launch(model_id=model_id, port=free_port(), dtype=dtype, workload=workload), iter(same)
        )
        for recipe, dtype in [(OURS, None), *peers]
    ]


def _start_and_measure(recipe: Recipe, launch: Launch, prompts: Iterator[str]) -> Measurement:
    command, threads = recipe.command(launch), server_threads()
    server = Server(
        name=recipe.name,
        version=version(recipe.distribution),
        dtype=launch.dtype,
        threads=threads,
        command=command,
    )
    endpoint = Endpoint(f"http://{HOST}:{launch.port}", recipe.exact_length_fields)
    try:
        with started(command, threads) as process:
            with progress(f"{server.label}: starting"):
                process.wait_until_ready(launch.port, recipe.ready_path)
            return measure(server, endpoint, launch.workload, prompts)
    except BenchmarkError as error:
        # The other servers' figures take minutes to get, and are worth keeping.
        return Measurement(server=server, error=str(error))
