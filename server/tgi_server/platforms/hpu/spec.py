"""Describes a Gaudi card to the planner. This works without a card and without the Gaudi software."""

from tgi_server.config.config import Config
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.platforms.hpu.mode import choose_mode

# A card sold as 96 GiB has a memory pool of 94.62 GiB. On a real card, this reserve is for recipes.
_RUNTIME_BYTES = 3 * 2**29


def hpu_dtype(config: Config) -> str:
    return config.model.dtype or "bfloat16"


def uses_fused_attention(config: Config) -> bool:
    return config.gaudi.use_flash_attention is not False and not config.platform.disable_custom_kernels


def recomputes_attention(config: Config) -> bool:
    return config.gaudi.flash_attention_recompute is not False


def hpu_spec(config: Config, model: ModelSpec, available_bytes: int) -> DeviceSpec:
    mode, dtype = choose_mode(config), hpu_dtype(config)
    return DeviceSpec(
        name="hpu",
        execution=mode.execution,
        execution_reason=mode.reason,
        dtype=dtype,
        linear_dtype=dtype,
        activation_dtype=dtype,
        attends_in_place=False,
        available_bytes=available_bytes,
        runtime_bytes=_RUNTIME_BYTES,
        default_block_size=128,  # smaller blocks work, but slowly
        default_prefill_tokens=2048,
        default_cache_bytes=None,
        graph_kinds=mode.graph_kinds,
        prefill_keeps_scores=not (uses_fused_attention(config) and recomputes_attention(config)),
    )
