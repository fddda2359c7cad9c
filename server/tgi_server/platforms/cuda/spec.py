"""Describes an NVIDIA GPU to the planner. This works without a GPU and without importing torch."""

from tgi_server.config.config import Config
from tgi_server.planner.specs import DeviceSpec, ModelSpec

_RUNTIME_BYTES = 2**30


def cuda_spec(config: Config, model: ModelSpec, available_bytes: int) -> DeviceSpec:
    execution = config.platform.execution or "graphs"
    dtype = config.model.dtype or (
        "float16" if model.checkpoint_dtype == "float32" else model.checkpoint_dtype
    )
    return DeviceSpec(
        name="cuda",
        execution=execution,
        execution_reason="as --execution asks" if config.platform.execution else "the default on CUDA",
        dtype=dtype,
        linear_dtype=dtype,
        activation_dtype=dtype,
        attends_in_place=False,
        available_bytes=available_bytes,
        runtime_bytes=_RUNTIME_BYTES,
        default_block_size=64,
        default_prefill_tokens=2048,
        default_cache_bytes=None,
        graph_kinds=("prefill", "decode", "sample") if execution == "graphs" else (),
        # With a mask and grouped-query attention, torch may choose the kernel that materializes the scores.
        prefill_keeps_scores=True,
    )
