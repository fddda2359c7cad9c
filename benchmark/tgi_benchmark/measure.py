"""Measures one running server: a warm-up, and then the runs that count."""

import asyncio

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, run_streams
from tgi_benchmark.results import Measurement, Run, Server, Workload
from tgi_benchmark.summary import summarize


def measure(server: Server, endpoint: Endpoint, workload: Workload, prompts: list[list[str]]) -> Measurement:
    def run(title: str, run_prompts: list[str]) -> Run:
        with progress(f"{server.label}: {title}", workload.streams * workload.output_tokens) as advance:
            return asyncio.run(run_streams(endpoint, workload, run_prompts, advance))

    warmup = run("warm-up", prompts[0])
    if all(request.error for request in warmup.requests):
        raise BenchmarkError(f"Every warm-up request failed: {warmup.requests[0].error}")
    runs = [run(f"run {number} of {workload.runs}", prompts[number]) for number in range(1, len(prompts))]
    return Measurement(server=server, summary=summarize([warmup], runs), warmups=[warmup], runs=runs)
