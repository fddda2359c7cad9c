"""Makes torchax 0.0.13 load on torch 2.13. It changes no model, so it is not in the series.

torchax's operator tables refer to the overloads for named tensors, which torch has removed. This module can
be removed when `import torchax` works on the newest torch, which a test checks.
"""

import importlib
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverloadPacket


def load_torchax() -> Any:
    stock = OpOverloadPacket.__getattr__

    def tolerant_getattr(packet: OpOverloadPacket, name: str) -> Any:
        try:
            return stock(packet, name)
        except AttributeError:
            if "name" not in name.lower() or name.startswith("_"):
                raise
            return object()  # a placeholder key that matches no call

    with mock.patch.object(OpOverloadPacket, "__getattr__", tolerant_getattr):
        torchax = importlib.import_module("torchax")
        torchax.default_env()
    # torchax's `type_as` mutates its tensor, and its `flatten` does not accept a negative axis.
    tensor_class = torchax.tensor.Tensor
    tensor_class.type_as = lambda tensor, other: tensor.to(other.dtype)
    tensor_class.flatten = _flatten
    torchax.default_env().override_op_definition(torch.ops.aten.index_reduce, _index_reduce)
    return torchax


def _index_reduce(start: Any, dim: int, index: Any, source: Any, reduce: str) -> Any:
    """Implements the one form of `index_reduce` that a step uses, because torchax has none."""
    assert (dim, reduce) == (0, "amax")
    return start.apply_jax(lambda array: array.at[index.jax()].max(source.jax()))


def _flatten(tensor: torch.Tensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    shape, count = tensor.shape, max(tensor.ndim, 1)
    return tensor.reshape(*shape[: start_dim % count], -1, *shape[end_dim % count + 1 :])
