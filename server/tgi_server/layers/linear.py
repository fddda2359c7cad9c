"""Linear layers in the form that a device multiplies fastest, behind their original names."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

_frozen_rows = ContextVar("frozen_rows", default=0)


@contextlib.contextmanager
def leading_rows_frozen(count: int) -> Iterator[None]:
    """So many rows of each input are a request's, and the backward pass spends nothing on them."""
    token = _frozen_rows.set(count)
    try:
        yield
    finally:
        _frozen_rows.reset(token)


def is_linear(module: nn.Module) -> bool:
    # Not their subclasses, which may compute something else.
    return type(module) in (nn.Linear, Conv1D)


def is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D)


def linear_sizes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """(outputs, inputs), by name."""
    return {name: _size(module) for name, module in model.named_modules() if is_linear(module)}


def _size(module: Any) -> tuple[int, int]:
    rows, columns = module.weight.shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


class Part(NamedTuple):
    """One of the stock layers inside a packed one."""

    name: str
    offset: int
    size: int


class PackedLinear(nn.Module):
    """A frozen weight in a device's own layout. Gradients pass through it, so training needs no copy."""

    parts: tuple[Part, ...] = ()

    def multiply(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def unpack(self) -> Tensor:
        """The weight as [outputs, inputs]."""
        raise NotImplementedError

    def multiply_back(self, gradient: Tensor) -> Tensor:
        return gradient @ self.unpack().to(gradient.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _InputGradient.apply(inputs, self)
        return self.multiply(inputs)


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        context.layer, context.front = layer, _frozen_rows.get()
        return layer.multiply(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = context.layer.multiply_back(gradient[..., context.front :, :])
        return functional.pad(own, (0, 0, context.front, 0)) if context.front else own, None


class PlainLinear(PackedLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def unpack(self) -> Tensor:
        return self.weight


class _Product:
    """A joined layer's output, between the calls of its first and last parts."""

    value: Tensor | None = None


class JoinedPart(nn.Module):
    """Stands where one of several layers with the same input stood. The first computes for them all."""

    def __init__(self, whole: PackedLinear, index: int, product: _Product) -> None:
        super().__init__()
        self.whole = whole if index == 0 else None
        self._start = whole.parts[index].offset
        self._end = self._start + whole.parts[index].size
        self._is_last = index == len(whole.parts) - 1
        self._product = product

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._product.value if self.whole is None else self.whole(inputs)
        assert output is not None
        self._product.value = None if self._is_last else output
        return output[..., self._start : self._end]


def stand_ins(layer: PackedLinear) -> dict[str, nn.Module]:
    """The module to put under each original name."""
    if len(layer.parts) == 1:
        return {layer.parts[0].name: layer}
    product = _Product()
    return {part.name: JoinedPart(layer, index, product) for index, part in enumerate(layer.parts)}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
