"""Replicas of one processor each against one, with as many streams for each, in alternating runs."""

import contextlib
from collections.abc import Iterator

from tgi_benchmark.contenders.ours import launcher_command
from tgi_benchmark.contenders.recipe import over_http
from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.prompts import load_tokenizer
from tgi_benchmark.results import Workload
from tgi_benchmark.summary import summarize
from tgi_benchmark.works import WARM_UP, Work, send_work


def measure_replicas(model_id: str, replicas: int, workload: Workload) -> dict[str, dict[str, float]]:
    tokenizer, rates = load_tokenizer(model_id), {1: list[float](), replicas: list[float]()}
    with contextlib.ExitStack() as stack, progress("Measuring", 2 * workload.runs) as advance:
        servers = {}
        for count in rates:
            flags = "--device", "cpu", "--data-parallel-size", str(count)
            room = "--max-concurrent-requests", str(count * max(workload.streams, WARM_UP.streams))
            command = launcher_command(model_id, *flags, *room)
            servers[count] = stack.enter_context(over_http(command, 1, None, {"ignore_eos": True}))
            send_work(servers[count].send, WARM_UP, tokenizer, str(workload.seed))
        for number in range(workload.runs):
            for count, server in servers.items():
                work = Work(count * workload.streams, workload.input_tokens or 0, workload.output_tokens)
                summary = summarize(
                    [], [send_work(server.send, work, tokenizer, f"{workload.seed} {number}")]
                )
                if summary.failed_requests:
                    raise BenchmarkError(f"{summary.failed_requests} requests failed, with {count} replicas.")
                rates[count].append(summary.output_tokens_per_second)
                advance(1)
    return dict(_rows(rates[1], rates[replicas], replicas))


def _rows(alone: list[float], together: list[float], replicas: int) -> Iterator[tuple[str, dict[str, float]]]:
    for number, (one, many) in enumerate(zip(alone, together, strict=True), 1):
        yield f"run {number}", {"1 replica": one, f"{replicas} replicas": many, "Ratio": many / one}
