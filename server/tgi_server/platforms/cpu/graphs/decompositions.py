"""Decomposes torch operators into the few that the replay implements.

A decomposition that returns NotImplemented leaves its operator to run in torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_MAX_UNROLLED_TERMS = 32


def is_last_axis(tensor: Tensor, axes: Sequence[int] | None) -> bool:
    return list(axes or ()) in ([-1], [tensor.dim() - 1])


def _power(values: Tensor, exponent: float) -> Any:
    if exponent not in (2, 3):
        return NotImplemented
    return values * values if exponent == 2 else values * values * values


def _mean(values: Tensor, axes: Sequence[int] | None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not is_last_axis(values, axes):
        return NotImplemented
    return values.sum(-1, keepdim=keepdim, dtype=dtype) / values.shape[-1]


def _sum(values: Tensor, axes: Sequence[int] | None, keepdim: bool = False, dtype: Any = None) -> Any:
    """Adds the slices of a short inner axis in order, such as the outputs of a token's experts."""
    if not axes or len(axes) > 1 or is_last_axis(values, axes) or dtype not in (None, values.dtype):
        return NotImplemented
    if not 0 < values.shape[axes[0]] <= _MAX_UNROLLED_TERMS:
        return NotImplemented
    total = reduce(torch.add, values.unbind(axes[0])).clone()
    return total.unsqueeze(axes[0]) if keepdim else total


def _clamp(values: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    values = values if low is None else values.maximum(torch.full((), float(low)))
    return values if high is None else values.minimum(torch.full((), float(high)))


def _gelu(values: Tensor, approximate: str = "none") -> Any:
    if approximate != "tanh":
        return NotImplemented
    return values * (math.sqrt(8 / math.pi) * (values + 0.044715 * values**3)).sigmoid()


def _layer_norm(
    values: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Any:
    if len(shape) > 1:
        return NotImplemented
    mean = values.mean(-1, keepdim=True)
    centred = values - mean
    factor = ((centred * centred).mean(-1, keepdim=True) + epsilon).rsqrt()
    scaled = centred * factor if weight is None else centred * factor * weight
    return scaled if bias is None else scaled + bias, mean, factor


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.neg.default: lambda values: values * -1,
    aten.silu.default: lambda values: values * values.sigmoid(),
    aten.tanh.default: lambda values: (values * 2).sigmoid() * 2 - 1,
    aten.rsqrt.default: lambda values: torch.ones(()) / values.sqrt(),
    aten.pow.Tensor_Scalar: _power,
    aten.mean.dim: _mean,
    aten.sum.dim_IntList: _sum,
    aten.clamp.default: _clamp,
    aten.relu.default: lambda values: _clamp(values, 0),
    aten.gelu.default: _gelu,
    aten.native_layer_norm.default: _layer_norm,
    aten.add_.Tensor: lambda values, *rest, **named: values.copy_(values.add(*rest, **named)),
    aten.mul_.Tensor: lambda values, other: values.copy_(values * other),
    aten.div_.Tensor: lambda values, other: values.copy_(values / other),
}

# Routers mark their choices in place. The recorder runs the second operator, and then copies its result.
OUT_OF_PLACE: dict[Any, Any] = {
    aten.scatter_.value: aten.scatter.value,
    aten.scatter_.src: aten.scatter.src,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
}
