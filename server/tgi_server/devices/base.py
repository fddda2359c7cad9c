"""What the rest of the server asks of a device. The defaults are plain, eager torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.model.attention import PagedAttention
from tgi_server.model.flat_attention import FlatAttention
from tgi_server.model.linear import PackedLinear, PlainLinear
from tgi_server.plan.facts import DeviceFacts
from tgi_server.plan.limits import Limits

Function = TypeVar("Function", bound=Callable[..., Any])


class Device(ABC):
    facts: DeviceFacts
    torch_device: torch.device
    # A device that computes while the host goes on gains from having the next step ready.
    steps_in_flight = 1

    @abstractmethod
    def compilations(self) -> int:
        """Counted from the compiler's own events."""

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        dtype = getattr(torch, self.facts.linear_dtype)
        placed_bias = None if bias is None else bias.to(self.torch_device, dtype)
        return PlainLinear(weight.to(self.torch_device, dtype), placed_bias)

    def make_attention(self, limits: Limits) -> PagedAttention:
        return FlatAttention(limits, getattr(torch, self.facts.activation_dtype))

    def accelerate_layer(self, run_layer: Function) -> Function:
        return run_layer

    def sort_descending(self, values: Tensor) -> Tensor:
        return values.sort(-1, descending=True).values

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def upload_ints(self, values: Sequence[int], padded_length: int) -> Tensor:
        array = np.zeros(padded_length, np.int32)
        array[: len(values)] = values
        return self.upload(array)
