"""The `library` mode: compares `LLM.generate` with transformers' batched `generate`, on mixed lengths."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Workload
from tgi_server.entrypoints.llm.llm import LLM
from tgi_server.entrypoints.llm.params import SamplingParams

_PROMPT_TOKENS, _NEW_TOKENS = (16, 256), (16, 64)
_FIRST_ID = 100  # lower ids are often special tokens


class _Task(NamedTuple):
    ids: list[int]
    new_tokens: int


def measure_library(model_id: str, batch_size: int, workload: Workload) -> dict[str, dict[str, float]]:
    """Returns each run's seconds for all prompts.

    transformers computes in float32, as tgi-hpu does, because its 16-bit kernels are slower on most CPUs.
    """
    rng, rows = random.Random(workload.seed), {}
    with LLM(model_id, device="cpu", warmup="full") as llm, progress("Measuring", workload.runs) as advance:
        import transformers  # torch must be imported after the device is set up

        model = transformers.AutoModelForCausalLM.from_pretrained(model_id).float().eval()
        stock = partial(_run_transformers, model, batch_size)
        variants: dict[str, Callable[[Sequence[_Task]], None]] = {
            "LLM": partial(_run_llm, llm),
            "transformers": stock,
            "transformers, sorted": lambda tasks: stock(sorted(tasks, key=lambda task: len(task.ids))),
        }
        for number in range(workload.runs + 1):  # run 0 is the warm-up
            count = workload.requests_per_run if number else 2
            tasks = [_random_task(rng, model.config.vocab_size) for _ in range(count)]
            row = {name: _seconds(partial(run, tasks)) for name, run in variants.items()}
            if number:
                ours, plain, by_length = row.values()
                rows[f"run {number}"] = row | {"Ratio": plain / ours, "Ratio, sorted": by_length / ours}
                advance(1)
    return rows


def _random_task(rng: random.Random, vocab_size: int) -> _Task:
    ids = rng.choices(range(_FIRST_ID, vocab_size), k=rng.randint(*_PROMPT_TOKENS))
    return _Task(ids, rng.randint(*_NEW_TOKENS))


def _seconds(function: Callable[[], None]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def _run_llm(llm: LLM, tasks: Sequence[_Task]) -> None:
    params = [SamplingParams(temperature=0, max_tokens=task.new_tokens, ignore_eos=True) for task in tasks]
    results = llm.generate([task.ids for task in tasks], params, use_tqdm=False)
    if [len(result.outputs[0].token_ids) for result in results] != [task.new_tokens for task in tasks]:
        raise BenchmarkError("An answer was cut short.")


def _run_transformers(model: Any, batch_size: int, tasks: Sequence[_Task]) -> None:
    import torch

    for start in range(0, len(tasks), batch_size):
        batch = tasks[start : start + batch_size]
        width, count = max(len(task.ids) for task in batch), max(task.new_tokens for task in batch)
        ids = torch.tensor([[0] * (width - len(task.ids)) + task.ids for task in batch])
        settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
        model.generate(ids, attention_mask=(ids > 0).long(), **settings)
