"""The CUDA implementation of the device interface."""

import weakref
from typing import cast

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from tgi_server.config.config import Config
from tgi_server.layers.collectives import Collectives
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.specs import ModelSpec
from tgi_server.platforms import dynamo
from tgi_server.platforms.cuda.graphs import GraphPool
from tgi_server.platforms.cuda.spec import cuda_spec
from tgi_server.platforms.interface import Device, Function


class CudaDevice(Device):
    """An NVIDIA GPU, which runs steps as CUDA graphs, through torch.compile, or eagerly."""

    torch_device = torch.device("cuda")
    steps_in_flight = 2
    collectives = Collectives("nccl")

    def __init__(self, config: Config, model: ModelSpec) -> None:
        free, _ = torch.cuda.mem_get_info()
        self.spec = cuda_spec(config, model, min(config.platform.device_memory or free, free))
        self._graphs = GraphPool()

    def compilations(self) -> int:
        return dynamo.compilations() + self._graphs.captures

    def hardware(self) -> str:
        return f"{torch.cuda.get_device_name()}, one of {torch.cuda.device_count()} visible"

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def allocate_on_host(self, rows: int, width: int) -> Tensor:
        # torch's own pinned allocations are rounded up to a power of two.
        buffer = super().allocate_on_host(rows, width)
        if buffer.nbytes:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
            weakref.finalize(buffer, _unpin, buffer.untyped_storage())
        return buffer

    def copy_to_host(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def copy_to_device(self, source: Tensor) -> Tensor:
        return source.to(self.torch_device, non_blocking=True)

    def profiler_activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU, ProfilerActivity.CUDA]

    def accelerate_layer(self, run_layer: Function) -> Function:
        if self.spec.execution != "compile":
            return run_layer
        dynamo.configure()
        return cast(Function, torch.compile(run_layer, fullgraph=True, dynamic=True))

    def capture(self, region: Function, kind: BucketKind) -> Function:
        return cast(Function, self._graphs.wrap(region)) if kind in self.spec.graph_kinds else region


def _unpin(storage: torch.UntypedStorage) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())
