"""What the rest of the server asks of a device. The defaults are plain, eager torch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.profiler import ProfilerActivity

from tgi_patches.patch import FusedOperators
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.cache_codecs import cache_codec
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.collectives import Collectives
from tgi_server.layers.decoder import LayerInputs, Layers
from tgi_server.layers.linear import Calibrator, PackedLinear, PlainLinear, Quantizer
from tgi_server.layers.lora import LoRASlots, LoRASlotSizes
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

Function = TypeVar("Function", bound=Callable[..., Any])


class Device(ABC):
    spec: DeviceSpec
    torch_device: torch.device
    # A device that computes while the host goes on gains from having the next step ready.
    steps_in_flight = 1
    quantizer = Quantizer()
    collectives: Collectives
    # To a cache on disk, so that ranks gain from sharing out the shapes.
    compiles_each_shape = False
    # transformers' name for the attention of a model that has no cache.
    encoder_attention = "sdpa"

    @abstractmethod
    def compilations(self) -> int:
        """Counted from the compiler's own events."""

    @abstractmethod
    def peak_memory(self) -> int:
        """In bytes, since the process started: the measure of the plan's total."""

    def hardware(self) -> str:
        """What it is, for a bug report."""
        return self.spec.name

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        """`weight` may be a view of the checkpoint's file, and must not be kept."""
        dtype = getattr(torch, self.spec.linear_dtype)
        placed_bias = None if bias is None else bias.to(self.torch_device, dtype)
        return PlainLinear(weight.to(self.torch_device, dtype, copy=True), placed_bias)

    def make_calibrator(self, quant_config: str, model: ModelSpec) -> Calibrator:
        raise ConfigError(f"The {self.spec.name} device cannot measure for FP8: use a Gaudi 2 or 3.")

    def make_attention(self, limits: Limits) -> AttentionBackend:
        return FlatAttention(limits, getattr(torch, self.spec.activation_dtype), codec=cache_codec(self.spec))

    def make_lora_slots(self, sizes: LoRASlotSizes) -> LoRASlots:
        return LoRASlots(sizes, getattr(torch, self.spec.activation_dtype), self.torch_device)

    def fused_operators(self) -> FusedOperators | None:
        """For the patches to put in the model."""
        return None

    def accelerate_layer(self, run_layer: Function) -> Function:
        return run_layer

    def accelerate_layers(self, layers: Layers) -> Callable[[LayerInputs], Tensor]:
        return layers.run

    def compile(self, region: Function) -> Function:
        """For the parts of a step outside the layers."""
        return region

    def capture(self, region: Function, kind: BucketKind) -> Function:
        """For a whole region of a step. Its tensor arguments are all that may change between calls."""
        return region

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """What runs meanwhile is compiled, and not captured."""
        yield

    def register_state(self, tensors: Sequence[Tensor]) -> None:  # noqa: B027
        """Tells the device of every tensor that a region may write."""

    def write_row(self, buffer: Tensor, row: int, values: Tensor) -> None:
        """Overwrites one row of a state tensor, between steps, with [1, ...] values from the host."""
        with torch.inference_mode():
            buffer.index_copy_(0, self.upload(np.array([row])), values.to(buffer.device))

    def keep(self, output: Tensor) -> Tensor:
        """A region's output, safe from the region's next call."""
        return output

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all that was started."""

    def cpu_fallbacks(self) -> int:
        return 0

    def profiler_activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU]

    def sort_descending(self, values: Tensor) -> Tensor:
        return values.sort(-1, descending=True).values

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def upload_ints(self, values: Sequence[int], padded_length: int) -> Tensor:
        array = np.zeros(padded_length, np.int32)
        array[: len(values)] = values
        return self.upload(array)


class PlanningDevice(Device):
    """A card that is not here, for planning alone."""

    torch_device = torch.device("meta")

    def __init__(self, spec: DeviceSpec) -> None:
        self.spec = spec

    def compilations(self) -> int:
        return 0

    def peak_memory(self) -> int:
        return 0
