"""The interface that each platform implements."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor
from torch.profiler import ProfilerActivity

from tgi_patches.patch import FusedOperators, GroupedLinear
from tgi_server.config.config import Config
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.cache_codecs import cache_codec
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.collectives import Collectives
from tgi_server.layers.decoder import Head, LayerInputs, Layers
from tgi_server.layers.linear import PackedLinear, PlainLinear
from tgi_server.layers.lora import LoRASlots, LoRASlotSizes
from tgi_server.layers.quantization.dequantizing import DequantizingMethod
from tgi_server.layers.quantization.method import Calibrator, LinearMethod
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec, ModelSpec, Quantization, WeightFormat
from tgi_server.protocol.errors import ConfigError

Function = TypeVar("Function", bound=Callable[..., Any])


class Device(ABC):
    """One rank's device, opened for one model. The defaults are eager torch with flat attention."""

    spec: DeviceSpec
    torch_device: torch.device
    # A device that computes while the host goes on gains from having the next step ready.
    steps_in_flight = 1
    grouped_linear: GroupedLinear | None = None  # runs each token through its own experts
    linear_method = LinearMethod()  # for the layers in `spec.quantization`
    collectives: Collectives
    # Whether each bucket compiles by itself to a cache on disk, so that ranks can divide that work.
    compiles_each_bucket = False
    # transformers' name for the attention that a vision encoder uses.
    encoder_attention = "sdpa"

    @abstractmethod
    def compilations(self) -> int:
        """Returns how often the compiler has run, counted from its own events."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Returns the peak in bytes since the process started, which the plan's total must cover."""

    def hardware(self) -> str:
        """Describes the hardware, for a bug report."""
        return self.spec.name

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        """Returns a linear layer on the device. `weight` may be a view of a file, and must not be kept."""
        dtype = getattr(torch, self.spec.linear_dtype)
        placed_bias = None if bias is None else bias.to(self.torch_device, dtype)
        return PlainLinear(weight.to(self.torch_device, dtype, copy=True), placed_bias)

    def side_spec(self, model: ModelSpec) -> DeviceSpec:
        """Returns the spec for a further model on this device, which is not quantized."""
        return replace(self.spec, quantization=Quantization())

    def for_draft(self, config: Config, model: ModelSpec) -> "Device":
        """Returns this device as a draft model sees it: the same, but for how the weights are quantized."""
        device = copy.copy(self)
        device.spec = replace(
            self.spec, quantization=Quantization(cache_dtype=self.spec.quantization.cache_dtype)
        )
        device.linear_method = LinearMethod()
        device.set_up_draft(config, model)
        device.keep_codes(model)
        return device

    def set_up_draft(self, config: Config, model: ModelSpec) -> None:  # noqa: B027
        """Fits the copy that `for_draft` has made to its model. The two share all of their other objects."""

    def make_linear_method(self, weight_format: WeightFormat) -> LinearMethod:
        """Returns the method for a checkpoint's codes."""
        return DequantizingMethod(weight_format, self.spec.activation_dtype, self.torch_device)

    def keep_codes(self, model: ModelSpec) -> None:
        """Sets the device up to hold the checkpoint's quantized layers as they are, if it has any."""
        if model.stored_format is None:
            return
        method = self.make_linear_method(model.stored_format)
        linears = frozenset(linear.name for linear in model.linears if linear.is_stored_quantized)
        spec = self.spec.with_quantization(linears=linears, format=model.stored_format.name, keeps_codes=True)
        self.spec, self.linear_method = method.plan(spec), method

    def make_calibrator(self, quant_config: str, model: ModelSpec) -> Calibrator:
        raise ConfigError(f"The {self.spec.name} device cannot measure for FP8: use a Gaudi 2 or 3.")

    def make_attention(self, limits: Limits) -> AttentionBackend:
        return FlatAttention(limits, self.spec, codec=cache_codec(self.spec))

    def make_lora_slots(self, sizes: LoRASlotSizes) -> LoRASlots:
        return LoRASlots(sizes, getattr(torch, self.spec.activation_dtype), self.torch_device)

    def fused_operators(self) -> FusedOperators | None:
        """Returns the fused operators that the patches may put in the model."""
        return None

    def accelerate_layer(self, run_layer: Function) -> Function:
        """Compiles the function that runs one decoder layer."""
        return run_layer

    def accelerate_layers(self, layers: Layers) -> Callable[[LayerInputs], Tensor]:
        """Returns a function that runs all the decoder layers."""
        return layers.run

    def accelerate_head(self, head: Head) -> Callable[[Tensor], Tensor]:
        """Returns a function that gives the logits. Its next call may overwrite them."""
        return head.run

    def compile(self, region: Function) -> Function:
        """Compiles a part of a step that lies outside the decoder layers."""
        return region

    def capture(self, region: Function, kind: BucketKind) -> Function:
        """Captures a region as a graph. Only its tensor arguments and the state may change between calls."""
        return region

    @contextlib.contextmanager
    def without_capture(self) -> Iterator[None]:
        """Within this context, regions are compiled but not captured."""
        yield

    def register_state(self, tensors: Sequence[Tensor]) -> None:  # noqa: B027
        """Tells the device of every tensor that a region may write."""

    def write_row(self, buffer: Tensor, row: int, values: Tensor) -> None:
        """Overwrites one row of a state tensor, between steps, with [1, ...] values from the host."""
        with torch.inference_mode():
            buffer.index_copy_(0, self.upload(np.array([row])), values.to(buffer.device))

    def keep(self, output: Tensor) -> Tensor:
        """Returns a region's output in a form that the region's next call does not overwrite."""
        return output

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all the work that has been started."""

    def cpu_fallbacks(self) -> int:
        return 0

    def profiler_activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU]

    def choose_greedily(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities of all tokens, and each row's first token with the largest logit."""
        return logits.log_softmax(-1), logits.argmax(-1)

    def sort_descending(self, values: Tensor) -> Tensor:
        return values.sort(-1, descending=True).values

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def allocate_on_host(self, rows: int, width: int) -> Tensor:
        """Returns a matrix of bytes for the next two methods, which alone may read or write it."""
        return torch.empty(rows, width, dtype=torch.uint8)

    def copy_to_host(self, target: Tensor, source: Tensor) -> None:
        """Starts a copy, in the order of the device's other work."""
        target.copy_(source)

    def copy_to_device(self, source: Tensor) -> Tensor:
        """Starts a copy, in the order of the device's other work."""
        return source.to(self.torch_device)

    def upload_ints(self, values: Sequence[int], padded_length: int) -> Tensor:
        array = np.zeros(padded_length, np.int32)
        array[: len(values)] = values
        return self.upload(array)


class PlanningDevice(Device):
    """Stands for a card that is not present, so that `plan` can plan for it."""

    torch_device = torch.device("meta")

    def __init__(
        self, spec: DeviceSpec, choose_method: Callable[[WeightFormat], LinearMethod] | None = None
    ) -> None:
        """`choose_method` is the card's `make_linear_method`, if it has one of its own."""
        self.spec, self._choose_method = spec, choose_method

    def make_linear_method(self, weight_format: WeightFormat) -> LinearMethod:
        return (self._choose_method or super().make_linear_method)(weight_format)

    def compilations(self) -> int:
        return 0

    def peak_memory(self) -> int:
        return 0
