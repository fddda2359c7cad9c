"""Times a seeded mixture of experts against a dense model of its active size."""

import tempfile
from pathlib import Path

import transformers

from tgi_benchmark.paired_steps import time_steps
from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine, save_model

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
        times = time_steps(engines, workload)
    return {
        kind.capitalize(): {
            name: {"Parameters, millions": parameters[name] / 1e6}
            | {"Step, ms": step.milliseconds, "Over dense": step.over_first}
            for name, step in steps.items()
        }
        for kind, steps in times.items()
    }
