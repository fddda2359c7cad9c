"""The `replicas` mode: measures data-parallel scaling, with one thread and the same load for each replica."""

import contextlib

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.peers.backend import start_http_server
from tgi_benchmark.peers.scenarios import WARMUP_SCENARIO, Scenario, run_scenario
from tgi_benchmark.process import launcher_command
from tgi_benchmark.prompts import load_tokenizer
from tgi_benchmark.results import Workload
from tgi_benchmark.summary import summarize


def measure_replicas(model_id: str, replicas: int, workload: Workload) -> dict[str, dict[str, float]]:
    tokenizer, rates = load_tokenizer(model_id), {1: list[float](), replicas: list[float]()}
    with contextlib.ExitStack() as stack, progress("Measuring", 2 * workload.runs) as advance:
        servers = {}
        for count in rates:
            flags = "--device", "cpu", "--data-parallel-size", str(count)
            limit = "--max-concurrent-requests", str(count * max(workload.streams, WARMUP_SCENARIO.streams))
            command = launcher_command(model_id, *flags, *limit)
            servers[count] = stack.enter_context(start_http_server(command, 1, None, {"ignore_eos": True}))
            run_scenario(servers[count].send, WARMUP_SCENARIO, tokenizer, str(workload.seed))
        for number in range(workload.runs):
            for count, server in servers.items():
                scenario = Scenario(
                    count * workload.streams, workload.input_tokens or 0, workload.output_tokens
                )
                summary = summarize(
                    [], [run_scenario(server.send, scenario, tokenizer, f"{workload.seed} {number}")]
                )
                if summary.failed_requests:
                    raise BenchmarkError(f"{summary.failed_requests} requests failed, with {count} replicas.")
                rates[count].append(summary.output_tokens_per_second)
                advance(1)
    return {
        f"run {number}": {"1 replica": one, f"{replicas} replicas": many, "Ratio": many / one}
        for number, (one, many) in enumerate(zip(rates[1], rates[replicas], strict=True), 1)
    }
