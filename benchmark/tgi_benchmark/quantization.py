"""Times a model's steps on the CPU with quantized weights, and with a quantized KV cache."""

from typing import Any

from msgspec.structs import replace

from tgi_benchmark.paired_steps import time_steps
from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine

# Each table's first row is what the others are compared with.
_WEIGHTS = {"int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}, "As stored": {}}
_CACHES = {"16-bit": {}, **{name: {"kv_cache_dtype": name} for name in ("int8", "fp8_e4m3fn")}}


def measure_quantization(model_id: str, workload: Workload, cached_tokens: int) -> Figures:
    """Returns the step times by weight format, and by cache format on prompts of `cached_tokens`."""
    long_prompts = replace(workload, input_tokens=cached_tokens, runs=1)
    caches = {name: _WEIGHTS["int8"] | settings for name, settings in _CACHES.items()}
    return _compare(model_id, "weights", _WEIGHTS, workload) | _compare(
        model_id, "cache", caches, long_prompts
    )


def _compare(model_id: str, subject: str, rows: dict[str, dict[str, Any]], workload: Workload) -> Figures:
    tokens = workload.streams * ((workload.input_tokens or 0) + workload.output_tokens + 16)
    common = {"device": "cpu", "dtype": "bfloat16", "max_batch_total_tokens": tokens}
    engines = {name: open_engine(model_id, workload, **common | settings) for name, settings in rows.items()}
    return {
        f"{kind.capitalize()}, by {subject}": {
            name: {"Step, ms": step.milliseconds, f"Speed over {next(iter(rows))}": 1 / step.over_first}
            for name, step in steps.items()
        }
        for kind, steps in time_steps(engines, workload).items()
    }
