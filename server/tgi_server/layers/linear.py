"""Linear layers whose weights are in a device's own layout, installed under the stock layers' names.

Stock layers that read the same input, such as the query, key and value projections, are joined into one
matrix multiplication.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

_frozen_rows = ContextVar("frozen_rows", default=0)


@contextlib.contextmanager
def leading_rows_frozen(count: int) -> Iterator[None]:
    """Marks the first `count` rows of each input as inference rows, which the backward pass skips."""
    token = _frozen_rows.set(count)
    try:
        yield
    finally:
        _frozen_rows.reset(token)


def is_linear(module: nn.Module) -> bool:
    # Subclasses are excluded, because they may compute something else.
    return type(module) in (nn.Linear, Conv1D)


def is_transposed(module: nn.Module) -> bool:
    """Returns whether the layer stores its weight as [inputs, outputs], as GPT-2's Conv1D does."""
    return isinstance(module, Conv1D)


def linear_sizes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Returns (outputs, inputs) for each linear layer, by name."""
    return {name: _size(module) for name, module in model.named_modules() if is_linear(module)}


def _size(module: Any) -> tuple[int, int]:
    rows, columns = module.weight.shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


class LinearPart(NamedTuple):
    """One stock layer's range of the outputs of a `PackedLinear`."""

    name: str
    offset: int
    size: int


class PackedLinear(nn.Module):
    """A linear layer with a frozen weight in a device's own layout.

    Gradients pass through it to its input, so training needs no second copy of the weight.
    """

    parts: tuple[LinearPart, ...] = ()

    def multiply(self, inputs: Tensor) -> Tensor:
        """Applies the layer, without tracking gradients."""
        raise NotImplementedError

    def unpack(self) -> Tensor:
        """Returns the weight as [outputs, inputs]."""
        raise NotImplementedError

    def backward_input(self, gradient: Tensor) -> Tensor:
        """Returns the gradient of the input, given that of the output."""
        return gradient @ self.unpack().to(gradient.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _InputGradient.apply(inputs, self)
        return self.multiply(inputs)


class RepackedLinear(PackedLinear):
    """A linear layer that keeps no weight in torch's layout."""

    input_dtype = torch.float32

    @property
    def weight(self) -> Any:
        """Some stock models read a layer's weight in every step, nearly always only for its dtype."""
        return _LazyWeight(self)


class _LazyWeight:
    """Stands for a layer's weight, and unpacks it only if its values are used."""

    def __init__(self, layer: RepackedLinear) -> None:
        self._layer, self.dtype = layer, layer.input_dtype

    def _unpack(self) -> Tensor:
        return self._layer.unpack().to(self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unpack(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._unpack, (args, kwargs or {}))
        return function(*args, **kwargs)


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        context.layer, context.frozen_rows = layer, _frozen_rows.get()
        return layer.multiply(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        input_gradient = context.layer.backward_input(gradient[..., context.frozen_rows :, :])
        return functional.pad(
            input_gradient, (0, 0, context.frozen_rows, 0)
        ) if context.frozen_rows else input_gradient, None


class PlainLinear(PackedLinear):
    """A `PackedLinear` that keeps torch's own layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def unpack(self) -> Tensor:
        return self.weight


class _SharedOutput:
    """Holds a joined layer's output from the call of its first part to that of its last."""

    value: Tensor | None = None


class JoinedPart(nn.Module):
    """Replaces one of several joined layers. The first computes all their outputs, and each returns its
    slice.
    """

    def __init__(self, whole: PackedLinear, index: int, shared: _SharedOutput) -> None:
        super().__init__()
        self.whole = whole if index == 0 else None
        self._start = whole.parts[index].offset
        self._end = self._start + whole.parts[index].size
        self._is_last = index == len(whole.parts) - 1
        self._shared = shared

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._shared.value if self.whole is None else self.whole(inputs)
        assert output is not None
        self._shared.value = None if self._is_last else output
        return output[..., self._start : self._end]


def replacement_modules(layer: PackedLinear) -> dict[str, nn.Module]:
    """Returns the module to install under each stock layer's name."""
    if len(layer.parts) == 1:
        return {layer.parts[0].name: layer}
    shared = _SharedOutput()
    return {part.name: JoinedPart(layer, index, shared) for index, part in enumerate(layer.parts)}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def frozen_copy(
    tensor: Tensor | None, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Copies a host tensor to the device. It is converted first, so that the device compiles nothing."""
    if tensor is None:
        return None
    return frozen(tensor.to(dtype or tensor.dtype).contiguous().to(device, copy=True))


# Builds a device's linear layer from a weight and a bias.
Packer = Callable[[Tensor, Tensor | None], PackedLinear]
