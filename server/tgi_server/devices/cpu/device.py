"""The CPU as a device."""

import logging
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from tgi_protocol.config import Config, Execution
from tgi_protocol.errors import ConfigError
from tgi_server.devices import dynamo
from tgi_server.devices.base import Device, Function
from tgi_server.devices.cpu import attention, compiler, host, native
from tgi_server.devices.cpu.linear import NativeLinear, OneDnnLinear
from tgi_server.devices.cpu.native_build import BuildError
from tgi_server.model.attention import PagedAttention
from tgi_server.model.linear import PackedLinear
from tgi_server.plan.facts import DeviceFacts, ModelFacts
from tgi_server.plan.limits import Limits

logger = logging.getLogger(__name__)

# Fitted to the peaks in docs/doctor.md.
_RUNTIME_BYTES = 480 * 2**20


class CpuDevice(Device):
    torch_device = torch.device("cpu")

    def __init__(self, config: Config, model: ModelFacts, build: "Future[Path] | None") -> None:
        if quota := host.core_quota():
            torch.set_num_threads(min(quota, torch.get_num_threads()))
        self._has_kernels = build is not None and _load_kernels(build)
        attends_in_place = self._has_kernels and all(map(attention.supports, model.cache_groups))
        execution, reason = _choose_execution(config.execution, attends_in_place)
        self._execution_was_asked = config.execution is not None
        dtype = config.dtype or model.checkpoint_dtype
        self.facts = DeviceFacts(
            name="cpu",
            execution=execution,
            execution_reason=reason,
            dtype=dtype,
            linear_dtype=dtype if self._has_kernels else "float32",
            activation_dtype="float32",
            attends_in_place=attends_in_place,
            # What this process has taken so far is part of the plan's runtime.
            available_bytes=config.device_memory or host.free_memory() + _own_memory(),
            runtime_bytes=_RUNTIME_BYTES,
            default_block_size=16,
            # More would be no faster, and running streams wait for each chunk.
            default_prefill_tokens=512,
            default_cache_bytes=2 * 2**30,
        )

    def compilations(self) -> int:
        return dynamo.compilations()

    def hardware(self) -> str:
        return f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"

    def peak_memory(self) -> int:
        return host.peak_resident_memory()

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        if self._has_kernels:
            return NativeLinear(weight, bias)
        if torch.backends.mkldnn.is_available() and self.facts.execution == "eager":
            return OneDnnLinear(weight, bias)
        return super().pack_linear(weight, bias)

    def make_attention(self, limits: Limits) -> PagedAttention:
        return (
            attention.NativeAttention(limits)
            if self.facts.attends_in_place
            else super().make_attention(limits)
        )

    def accelerate_layer(self, run_layer: Function) -> Function:
        if self.facts.execution != "compile":
            return run_layer
        if self._execution_was_asked:
            return compiler.compile_layer(run_layer)
        return compiler.compile_layer_if_possible(run_layer)

    def sort_descending(self, values: Tensor) -> Tensor:
        # numpy's sort is vectorised, and torch's is not.
        return torch.from_numpy(np.sort(values.numpy())).flip(-1)


def _own_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _load_kernels(build: "Future[Path]") -> bool:
    try:
        native.load(build.result())
    except (BuildError, OSError) as error:
        logger.warning("The CPU kernels are off, as %s. Carrying on with torch's slower operators.", error)
        return False
    return True


def _choose_execution(asked: Execution | None, has_kernels: bool) -> tuple[Execution, str]:
    if asked == "graphs":
        raise ConfigError("--execution graphs is not supported on the CPU: use compile or eager.")
    obstacle = compiler.obstacle()
    if asked == "compile" and obstacle:
        raise ConfigError(f"--execution compile cannot work, as {obstacle}. Or use --execution eager.")
    if asked is not None:
        return asked, "as --execution asks"
    if obstacle:
        return "eager", obstacle
    if not has_kernels:
        return "eager", "compiling gains little without the CPU kernels"
    return "compile", "the fastest here"
