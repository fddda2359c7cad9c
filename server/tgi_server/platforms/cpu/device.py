"""The CPU platform."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import torch
from msgspec.structs import replace
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.config.groups import Execution
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.collectives import OrderedCollectives
from tgi_server.layers.decoder import Head, LayerInputs, Layers
from tgi_server.layers.linear import PackedLinear
from tgi_server.layers.lora import LoRASlots, LoRASlotSizes
from tgi_server.layers.quantization.method import LinearMethod
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import PROCESSOR_RATES, DeviceSpec, ModelSpec, WeightFormat
from tgi_server.platforms import dynamo
from tgi_server.platforms.cpu import attention, compiler, host, native
from tgi_server.platforms.cpu.graphs.head import record_head
from tgi_server.platforms.cpu.graphs.layers import RecordedLayers
from tgi_server.platforms.cpu.linear import NativeLinear, OneDnnLinear, grouped_linear
from tgi_server.platforms.cpu.lora import NativeLoRASlots
from tgi_server.platforms.cpu.native_build import BuildError
from tgi_server.platforms.cpu.quantized import GroupQuantizedMethod, Int4Method, Int8Method
from tgi_server.platforms.interface import Device, Function
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

# These were fitted to the peaks that `doctor` measures. Measuring them at each start would make plans differ.
_RUNTIME_BYTES = 530 * 2**20
_COMPILER_BYTES = 100 * 2**20  # torch.compile's modules, and its work on one layer
_HOW_TO_GET_KERNELS = "install g++, and leave out --disable-custom-kernels"


class CpuDevice(Device):
    """Runs the model with the C++ kernels and graph replay, or without them on torch's own operators."""

    torch_device = torch.device("cpu")
    collectives = OrderedCollectives("gloo")

    def __init__(
        self, config: Config, model: ModelSpec, build: "Future[Path] | None", local_ranks: int = 1
    ) -> None:
        if quota := host.core_quota():
            torch.set_num_threads(min(quota, torch.get_num_threads()))
        self._has_kernels = build is not None and _load_kernels(build)
        suits_kernel = all(map(attention.supports, model.cache_groups)) and not model.uses_fallback
        attends_in_place = self._has_kernels and suits_kernel
        execution, reason = _choose_execution(
            config.platform.execution, attends_in_place and not model.states
        )
        self._execution_is_explicit = config.platform.execution is not None
        self._recorded: list[RecordedLayers] = []
        dtype = config.model.dtype or model.checkpoint_dtype
        self.spec = DeviceSpec(
            name="cpu",
            execution=execution,
            execution_reason=reason,
            dtype=dtype,
            linear_dtype=dtype if self._has_kernels else "float32",
            activation_dtype="float32",
            attends_in_place=attends_in_place,
            # What this process has taken so far is part of the plan's runtime.
            available_bytes=config.platform.device_memory
            or host.free_memory() // local_ranks + _process_memory(),
            runtime_bytes=_RUNTIME_BYTES + _COMPILER_BYTES * (execution == "compile"),
            computes_on_host=True,
            runs_any_shape=True,
            routes_experts=self._has_kernels,
            rates=PROCESSOR_RATES,
            default_block_size=16,
            # A larger prefill chunk would be no faster, and running streams wait for each one.
            default_prefill_tokens=512,
            default_cache_bytes=2 * 2**30,
        )
        if config.model.quantize in ("int8", "int4"):
            self._quantize_at_load(config.model.quantize, model)
        self.grouped_linear = grouped_linear if self._has_kernels else None

    def _quantize_at_load(self, flag: str, model: ModelSpec) -> None:
        if not self._has_kernels:
            raise ConfigError(f"--quantize {flag} needs the CPU kernels: {_HOW_TO_GET_KERNELS}.")
        names = frozenset(linear.name for linear in model.quantizable_linears)
        heads = {linear.name for linear in model.linears if not linear.in_layer}
        if flag == "int8":  # the LM head is left out, as it alone would raise the error by half
            self.linear_method = Int8Method(native.has_vnni() and self.spec.dtype != "float32")
            names -= heads
        else:
            self.linear_method = Int4Method(heads)
        self.spec = self.linear_method.plan(self.spec.with_quantization(linears=names))

    def set_up_draft(self, config: Config, model: ModelSpec) -> None:
        if self.spec.attends_in_place and not all(map(attention.supports, model.cache_groups)):
            raise ConfigError(
                "The size of its heads is no multiple of 16, which the CPU's attention kernel needs: name "
                "another model, or give --disable-custom-kernels."
            )
        if config.model.quantize in ("int8", "int4"):
            self._quantize_at_load(config.model.quantize, model)

    def side_spec(self, model: ModelSpec) -> DeviceSpec:
        dtype = model.checkpoint_dtype  # the kernels read each weight in its own width
        return replace(
            super().side_spec(model), dtype=dtype, linear_dtype=dtype if self._has_kernels else "float32"
        )

    def make_linear_method(self, weight_format: WeightFormat) -> LinearMethod:
        if not self._has_kernels:
            return super().make_linear_method(weight_format)
        return GroupQuantizedMethod(weight_format, in_float32=self.spec.dtype == "float32")

    def compilations(self) -> int:
        return dynamo.compilations() + sum(layers.is_recorded for layers in self._recorded)

    def hardware(self) -> str:
        return f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"

    def peak_memory(self) -> int:
        return host.peak_resident_memory()

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        if self._has_kernels:
            return NativeLinear(weight, bias, rounds_inputs=native.has_fast_bfloat16())
        if torch.backends.mkldnn.is_available() and self.spec.execution == "eager":
            return OneDnnLinear(weight, bias)
        return super().pack_linear(weight, bias)

    def make_attention(self, limits: Limits) -> AttentionBackend:
        return (
            attention.NativeAttention(limits, self.spec)
            if self.spec.attends_in_place
            else super().make_attention(limits)
        )

    def make_lora_slots(self, sizes: LoRASlotSizes) -> LoRASlots:
        return (NativeLoRASlots if self._has_kernels else LoRASlots)(sizes, torch.float32, self.torch_device)

    def accelerate_layer(self, run_layer: Function) -> Function:
        return compiler.compile_layer(run_layer) if self.spec.execution == "compile" else run_layer

    def accelerate_layers(self, layers: Layers) -> Callable[[LayerInputs], Tensor]:
        if self.spec.execution != "graphs":
            return layers.run
        self._recorded.append(RecordedLayers(layers, may_fall_back=not self._execution_is_explicit))
        return self._recorded[-1]

    def accelerate_head(self, head: Head) -> Callable[[Tensor], Tensor]:
        if self.spec.execution != "graphs":
            return head.run
        # Recording runs the head, and so its all-gather, which only a step does on all ranks at once.
        recorded = functools.cache(lambda: record_head(head))
        return lambda hidden: recorded()(hidden)

    def choose_greedily(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return native.choose_greedily(logits) if self._has_kernels else super().choose_greedily(logits)

    def sort_descending(self, values: Tensor) -> Tensor:
        # numpy's sort is vectorised, and torch's is not.
        return torch.from_numpy(np.sort(values.numpy())).flip(-1)


def _process_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _load_kernels(build: "Future[Path]") -> bool:
    try:
        native.load(build.result())
    except (BuildError, OSError) as error:
        logger.warning("The CPU kernels are off, as %s. Carrying on with torch's slower operators.", error)
        return False
    return True


def _choose_execution(requested: Execution | None, can_record: bool) -> tuple[Execution, str]:
    if requested == "graphs" and not can_record:
        raise ConfigError(
            "--execution graphs needs the CPU kernels, and heads whose size is a multiple of 16: "
            f"{_HOW_TO_GET_KERNELS}, or use compile or eager."
        )
    if requested == "compile" and (unavailable_reason := compiler.unavailable_reason()):
        raise ConfigError(
            f"--execution compile cannot work, as {unavailable_reason}. Or use --execution eager."
        )
    if requested is not None:
        return requested, "as --execution asks"
    if can_record:
        return "graphs", "the fastest here"
    return "eager", "graphs need the CPU kernels, which are off or do not suit the model"
