"""Streams spread over several adapters, against a server that has none, in alternating runs."""

import asyncio
import contextlib
import tempfile
from itertools import islice
from pathlib import Path

import torch

from tgi_benchmark.contenders.ours import serving
from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Run, Workload
from tgi_benchmark.summary import summarize
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.lora.peft_format import Factors
from tgi_server.protocol.training import TrainingSettings
from tgi_server.training.checkpoints import write_adapter
from tgi_server.training.learner import first_lora


def measure_adapters(model_id: str, count: int, rank: int, workload: Workload) -> dict[str, dict[str, float]]:
    prompts, rows = make_prompts(load_tokenizer(model_id), workload), {}
    with contextlib.ExitStack() as stack, progress("Measuring", workload.runs + 1) as advance:
        names = _write_adapters(
            model_id, count, rank, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        flags = "--lora-adapters", ",".join(names), "--max-loras", str(count)
        sides = {
            "Base": [Endpoint(stack.enter_context(serving(model_id)))],
            f"{count} adapters": [
                Endpoint(url, model=name)
                for url in [stack.enter_context(serving(model_id, *flags))]
                for name in names
            ],
        }
        for number in range(workload.runs + 1):
            rates = {
                side: asyncio.run(_rate(endpoints, workload, list(islice(prompts, workload.streams))))
                for side, endpoints in sides.items()
            }
            if number:  # the first warms up
                base, adapted = rates.values()
                rows[f"run {number}"] = rates | {"Ratio": adapted / base}
            advance(1)
    return rows


def _write_adapters(model_id: str, count: int, rank: int, folder: Path) -> list[str]:
    """Random ones, on every linear layer but the head."""
    linears = create_engine_config(
        Config.from_settings(model_id=model_id), plan_only=True
    ).plan.model.linears_by_name
    for seed in range(count):
        lora = first_lora(TrainingSettings(lora_rank=rank), seed, linears, model_id)
        layers = {
            name: Factors(down, 0.01 * torch.randn_like(up), scale)
            for name, (down, up, scale) in lora.layers.items()
        }
        write_adapter(folder / str(seed), lora._replace(layers=layers))
    return [str(folder / str(seed)) for seed in range(count)]


async def _rate(endpoints: list[Endpoint], workload: Workload, prompts: list[str]) -> float:
    shares = [
        (endpoint, prompts[at :: len(endpoints)]) for at, endpoint in enumerate(endpoints[: len(prompts)])
    ]
    sent = await asyncio.gather(
        *(send_run(each, workload, own, None, lambda _: None) for each, own in shares)
    )
    runs = [run for run, _ in sent]
    whole = Run(
        seconds=max(run.seconds for run in runs), requests=[each for run in runs for each in run.requests]
    )
    if (summary := summarize([], [whole])).failed_requests:
        raise BenchmarkError(f"{summary.failed_requests} requests failed.")
    return summary.output_tokens_per_second
