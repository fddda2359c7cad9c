"""Measures one running server, with a warm-up run followed by the measured runs."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from itertools import islice

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.identity import identify
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.results import Measurement, Run, Server, Workload
from tgi_benchmark.summary import summarize
from tgi_server.frontend.data_files.prompts_file import Prompt

# A sweep goes up to this multiple of the rate reached at fixed concurrency, to show the queue building up.
_SWEEP_MAX_FACTOR = 1.2


class LoadGenerator:
    """Sends a workload to one server, and collects the runs into measurements."""

    def __init__(
        self, server: Server, endpoint: Endpoint, workload: Workload, prompts: Iterator[Prompt]
    ) -> None:
        self._server = identify(server, endpoint)
        self._endpoint = endpoint
        self._workload = workload
        self._prompts = prompts
        self._rng = random.Random(workload.seed)
        self._warmups: list[Run] = []

    def warm_up(self) -> None:
        self._warmups = [
            self.run("warm-up", count=min(self._workload.streams, self._workload.requests_per_run))
        ]
        requests = self._warmups[0].requests
        if all(request.error for request in requests):
            raise BenchmarkError(f"Every warm-up request failed: {requests[0].error}")

    def run(self, title: str, rate: float | None = None, count: int | None = None) -> Run:
        workload = self._workload
        prompts = list(islice(self._prompts, count or workload.requests_per_run))
        arrivals = None if rate is None else poisson_arrivals(rate, len(prompts), self._rng)
        with progress(f"{self._server.label}: {title}", len(prompts) * workload.output_tokens) as advance:
            return asyncio.run(send_run(self._endpoint, workload, prompts, arrivals, advance))[0]

    def measure(self, rate: float | None = None) -> Measurement:
        """Measures the workload's runs at a Poisson arrival rate, or at a fixed concurrency without one."""
        count, suffix = self._workload.runs, "" if rate is None else f" at {rate:.3g} requests/s"
        return self.record([self.run(f"run {n + 1} of {count}{suffix}", rate) for n in range(count)], rate)

    def record(self, runs: list[Run], rate: float | None = None) -> Measurement:
        """Summarizes the runs.

        Only the first measurement includes the warm-up, so its failures count once.
        """
        warmups, self._warmups = self._warmups, []
        summary = summarize(warmups, runs, self._workload)
        return Measurement(server=self._server, summary=summary, warmups=warmups, runs=runs, rate=rate)


def measure_loads(generator: LoadGenerator, rates: Sequence[float], sweep: int | None) -> list[Measurement]:
    """Measures each given rate. Without rates, it measures at a fixed concurrency and then any sweep."""
    generator.warm_up()
    if rates:
        return [generator.measure(rate) for rate in rates]
    fixed = generator.measure()
    reached = fixed.summary and fixed.summary.requests_per_second
    if not (sweep and reached):
        return [fixed]
    return [
        fixed,
        *(generator.measure(_SWEEP_MAX_FACTOR * reached * step / sweep) for step in range(1, sweep + 1)),
    ]


def poisson_arrivals(rate: float, count: int, rng: random.Random) -> list[float]:
    """Returns Poisson arrival times.

    They are conditioned on their count, so that even a short run has the given rate.
    """
    return [0.0, *sorted(rng.uniform(0, count / rate) for _ in range(count - 1))]
