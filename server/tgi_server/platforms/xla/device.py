"""XLA, on JAX's first device. Tensors are made on the host, and copied when a region first uses them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import jax
import torch

from tgi_server.config.config import Config
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.cache_codecs import cache_codec
from tgi_server.layers.attention.dense import matmul_attention
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.collectives import Collectives
from tgi_server.layers.quantization.dequantizing import DequantizingMethod
from tgi_server.layers.quantization.method import LinearMethod
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import ACCELERATOR_RATES, PROCESSOR_RATES, DeviceSpec, ModelSpec, WeightFormat
from tgi_server.platforms.cpu import host
from tgi_server.platforms.interface import Device, Function
from tgi_server.platforms.xla.regions import DeviceArrays, JittedRegion

_RUNTIME_BYTES = 2**30
_COMPILED, _FOUND = "/jax/core/compile/backend_compile_duration", "/jax/compilation_cache/cache_hits"

_events: Counter[str] = Counter()


def _count(event: str, *_: Any, **__: Any) -> None:
    _events[event] += 1


jax.monitoring.register_event_listener(_count)
jax.monitoring.register_event_duration_secs_listener(_count)


class XlaDevice(Device):
    torch_device = torch.device("cpu")
    steps_in_flight = 2
    collectives = Collectives("gloo")
    compiles_each_bucket = True
    encoder_attention = "eager"

    def __init__(self, config: Config, model: ModelSpec) -> None:
        self._chip = jax.devices()[0]
        self.arrays = DeviceArrays()
        is_host, stats = self._chip.platform == "cpu", self._chip.memory_stats() or {}
        # On the host, each tensor is there twice.
        free = (
            stats["bytes_limit"] - stats["bytes_in_use"]
            if "bytes_limit" in stats
            else host.free_memory() // 2
        )
        dtype = config.model.dtype or ("float32" if is_host else "bfloat16")
        if dtype == "float32":  # a TPU would multiply in bfloat16
            jax.config.update("jax_default_matmul_precision", "highest")
        self.spec = DeviceSpec(
            name="xla",
            execution="compile",
            execution_reason=f"jax.jit, on JAX's {self._chip.platform} backend",
            dtype=dtype,
            linear_dtype=dtype,
            activation_dtype=dtype,
            attends_in_place=False,
            available_bytes=config.platform.device_memory or free,
            runtime_bytes=_RUNTIME_BYTES,
            default_block_size=32 if is_host else 128,
            default_prefill_tokens=512 if is_host else 2048,
            default_cache_bytes=2**29 if is_host else None,
            prefill_keeps_scores=True,
            computes_on_host=is_host,
            rates=PROCESSOR_RATES if is_host else ACCELERATOR_RATES,
        )

    def compilations(self) -> int:
        return _events[_COMPILED] - _events[_FOUND]

    def hardware(self) -> str:
        return f"{self._chip.device_kind}, one of {jax.device_count()}, with JAX {jax.__version__}"

    def peak_memory(self) -> int:
        return (self._chip.memory_stats() or {}).get("peak_bytes_in_use") or host.peak_resident_memory()

    def make_attention(self, limits: Limits) -> AttentionBackend:
        return FlatAttention(limits, self.spec, matmul_attention, cache_codec(self.spec))

    def make_linear_method(self, weight_format: WeightFormat) -> LinearMethod:
        # torchax cannot view bytes as FP8.
        return DequantizingMethod(weight_format, self.spec.dtype, self.torch_device, casts_fp8=False)

    def register_state(self, tensors: Sequence[torch.Tensor]) -> None:
        self.arrays.add_state(tensors)

    def write_row(self, buffer: torch.Tensor, row: int, values: torch.Tensor) -> None:
        self.arrays.write_row(buffer, row, values)

    def capture(self, region: Function, kind: BucketKind) -> Function:
        return cast(Function, JittedRegion(region, self.arrays))
