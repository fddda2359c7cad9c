"""Times a seeded mixture of experts against a dense model of its active size."""

import random
import statistics
import tempfile
from collections import defaultdict
from operator import truediv
from pathlib import Path

import transformers

from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine, save_model
from tgi_server.engine.core import EngineCore
from tgi_server.protocol.messages import Request

_EXPERTS, _ACTIVE_EXPERTS = 64, 8
_DENSE, _MIXTURE = "Dense", f"{_ACTIVE_EXPERTS} of {_EXPERTS} experts"
_SIZES = {
    "vocab_size": 32768,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
_EXPERT_WIDTH = 384


def measure_experts(layers: int, workload: Workload) -> Figures:
    configs = {
        _DENSE: transformers.Qwen3Config(
            num_hidden_layers=layers, intermediate_size=_ACTIVE_EXPERTS * _EXPERT_WIDTH, **_SIZES
        ),
        _MIXTURE: transformers.Qwen3MoeConfig(
            num_hidden_layers=layers,
            moe_intermediate_size=_EXPERT_WIDTH,
            num_experts=_EXPERTS,
            num_experts_per_tok=_ACTIVE_EXPERTS,
            norm_topk_prob=True,
            **_SIZES,
        ),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, config.model_type) for name, config in configs.items()}
        parameters = {name: save_model(configs[name], folders[name], workload.seed) for name in configs}
        engines = {name: open_engine(folder, workload) for name, folder in folders.items()}
        chance = random.Random(workload.seed)
        warmup_and_runs = [_time_steps(engines, chance, workload) for _ in range(1 + workload.runs)]

    def table(kind: str) -> dict[str, dict[str, float]]:
        times = {name: [each for run in warmup_and_runs[1:] for each in run[name, kind]] for name in engines}
        return {
            name: {
                "Parameters, millions": parameters[name] / 1e6,
                "Step, ms": 1000 * statistics.median(each),
                "Over dense": statistics.median(map(truediv, each, times[_DENSE])),
            }
            for name, each in times.items()
        }

    return {"Decode": table("decode"), "Prefill": table("prefill")}


def _time_steps(
    engines: dict[str, EngineCore], chance: random.Random, workload: Workload
) -> dict[tuple[str, str], list[float]]:
    """Gives the engines the same new requests, and returns the steps' times by engine and kind."""
    for number in range(workload.streams):
        prompt = tuple(chance.choices(range(_SIZES["vocab_size"]), k=workload.input_tokens or 0))
        for engine in engines.values():
            new_tokens = workload.output_tokens
            engine.add(Request(id=number, prompt_ids=prompt, max_new_tokens=new_tokens, ignore_eos=True))
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    # The engines take single steps in turn, so that a drift in the machine's speed favours neither.
    while busy := [name for name, engine in engines.items() if engine.has_work]:
        for name in busy:
            if step := engines[name].step().step:
                times[name, step.kind].append(step.seconds)
    return dict(times)
