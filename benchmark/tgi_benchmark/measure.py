"""Measures one running server: a warm-up, and then the runs that count."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from itertools import islice

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.results import Measurement, Run, Server, Workload
from tgi_benchmark.summary import summarize
from tgi_server.frontend.data_files.prompts_file import Prompt

# A sweep goes this far beyond what the fixed streams reached, to show the queue building up.
_SWEEP_REACH = 1.2


class Meter:
    def __init__(
        self, server: Server, endpoint: Endpoint, workload: Workload, prompts: Iterator[Prompt]
    ) -> None:
        self._server = server
        self._endpoint = endpoint
        self._workload = workload
        self._prompts = prompts
        self._chance = random.Random(workload.seed)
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
        arrivals = None if rate is None else poisson_arrivals(rate, len(prompts), self._chance)
        with progress(f"{self._server.label}: {title}", len(prompts) * workload.output_tokens) as advance:
            return asyncio.run(send_run(self._endpoint, workload, prompts, arrivals, advance))[0]

    def measure(self, rate: float | None = None) -> Measurement:
        count, pace = self._workload.runs, "" if rate is None else f" at {rate:.3g} requests/s"
        return self.record([self.run(f"run {n + 1} of {count}{pace}", rate) for n in range(count)], rate)

    def record(self, runs: list[Run], rate: float | None = None) -> Measurement:
        """The warm-up goes with the first measurement alone, so that its failures count once."""
        warmups, self._warmups = self._warmups, []
        summary = summarize(warmups, runs, self._workload)
        return Measurement(server=self._server, summary=summary, warmups=warmups, runs=runs, rate=rate)


def measure_loads(meter: Meter, rates: Sequence[float], sweep: int | None) -> list[Measurement]:
    meter.warm_up()
    if rates:
        return [meter.measure(rate) for rate in rates]
    fixed = meter.measure()
    reached = fixed.summary and fixed.summary.requests_per_second
    if not (sweep and reached):
        return [fixed]
    return [fixed, *(meter.measure(_SWEEP_REACH * reached * step / sweep) for step in range(1, sweep + 1))]


def poisson_arrivals(rate: float, count: int, chance: random.Random) -> list[float]:
    """Given their number, they lie at random. So even a short run has the rate that it is labelled with."""
    return [0.0, *sorted(chance.uniform(0, count / rate) for _ in range(count - 1))]
