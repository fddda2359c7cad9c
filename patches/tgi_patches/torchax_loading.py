"""Loads torchax 0.0.13 on torch 2.13. It changes no model, and so stands outside the series.

Its tables name the overloads for named tensors, which torch has removed. This can go when `import torchax`
works on the newest torch, which a test checks.
"""

import importlib
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverloadPacket


def load_torchax() -> Any:
    stock = OpOverloadPacket.__getattr__

    def tolerant(packet: OpOverloadPacket, name: str) -> Any:
        try:
            return stock(packet, name)
        except AttributeError:
            if "name" not in name.lower() or name.startswith("_"):
                raise
            return object()  # a key that no call will have

    with mock.patch.object(OpOverloadPacket, "__getattr__", tolerant):
        torchax = importlib.import_module("torchax")
        torchax.default_env()
    # Its own `type_as` changes the tensor that it is called on, and its `flatten` takes no negative axis.
    own = torchax.tensor.Tensor
    own.type_as = lambda tensor, other: tensor.to(other.dtype)
    own.flatten = _flatten
    torchax.default_env().override_op_definition(torch.ops.aten.index_reduce, _index_reduce)
    return torchax


def _index_reduce(start: Any, dim: int, index: Any, source: Any, reduce: str) -> Any:
    """It has none. This is the one form that a step uses."""
    assert (dim, reduce) == (0, "amax")
    return start.apply_jax(lambda array: array.at[index.jax()].max(source.jax()))


def _flatten(tensor: torch.Tensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    shape, count = tensor.shape, max(tensor.ndim, 1)
    return tensor.reshape(*shape[: start_dim % count], -1, *shape[end_dim % count + 1 :])
