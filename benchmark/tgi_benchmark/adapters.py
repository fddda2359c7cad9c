"""The `adapters` mode: compares throughput with several LoRA adapters against the base model alone."""

import asyncio
import contextlib
import tempfile
from itertools import islice
from pathlib import Path

import torch

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.process import start_server
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Run, Workload
from tgi_benchmark.summary import summarize
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.lora.peft_format import LoRAWeights
from tgi_server.protocol.training import TrainingSettings
from tgi_server.training.checkpoints import write_adapter
from tgi_server.training.learner import first_lora


def measure_adapters(model_id: str, count: int, rank: int, workload: Workload) -> dict[str, dict[str, float]]:
    """Returns each run's output tokens per second on both servers, which take turns."""
    prompts, rows = make_prompts(load_tokenizer(model_id), workload), {}
    with contextlib.ExitStack() as stack, progress("Measuring", workload.runs + 1) as advance:
        names = _write_adapters(
            model_id, count, rank, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        flags = "--lora-adapters", ",".join(names), "--max-loras", str(count)
        servers = {
            "Base": [Endpoint(stack.enter_context(start_server(model_id)))],
            f"{count} adapters": [
                Endpoint(url, model=name)
                for url in [stack.enter_context(start_server(model_id, *flags))]
                for name in names
            ],
        }
        for run_number in range(workload.runs + 1):
            rates = {
                label: asyncio.run(_throughput(endpoints, workload, list(islice(prompts, workload.streams))))
                for label, endpoints in servers.items()
            }
            if run_number:  # run 0 is the warm-up
                base, adapted = rates.values()
                rows[f"run {run_number}"] = rates | {"Ratio": adapted / base}
            advance(1)
    return rows


def _write_adapters(model_id: str, count: int, rank: int, folder: Path) -> list[str]:
    """Writes random adapters for every linear layer except the LM head, and returns their paths."""
    linears = create_engine_config(
        Config.from_settings(model_id=model_id), plan_only=True
    ).plan.model.linears_by_name
    for seed in range(count):
        lora = first_lora(TrainingSettings(lora_rank=rank), seed, linears, model_id)
        layers = {
            name: LoRAWeights(lora_a, 0.01 * torch.randn_like(lora_b), scale)
            for name, (lora_a, lora_b, scale) in lora.layers.items()
        }
        write_adapter(folder / str(seed), lora._replace(layers=layers))
    return [str(folder / str(seed)) for seed in range(count)]


async def _throughput(endpoints: list[Endpoint], workload: Workload, prompts: list[str]) -> float:
    """Divides the prompts among the endpoints, and returns the total output tokens per second."""
    assignments = [
        (endpoint, prompts[index :: len(endpoints)])
        for index, endpoint in enumerate(endpoints[: len(prompts)])
    ]
    sent = await asyncio.gather(
        *(
            send_run(each, workload, endpoint_prompts, None, lambda _: None)
            for each, endpoint_prompts in assignments
        )
    )
    runs = [run for run, _ in sent]
    combined = Run(
        seconds=max(run.seconds for run in runs), requests=[each for run in runs for each in run.requests]
    )
    if (summary := summarize([], [combined])).failed_requests:
        raise BenchmarkError(f"{summary.failed_requests} requests failed.")
    return summary.output_tokens_per_second
