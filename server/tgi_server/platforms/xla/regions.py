"""A region of a step as one jitted function.

A region reads weights, and writes the state, as plain torch tensors that it holds. Tracing finds them. Each
gets a twin on the device, which becomes an argument; those that are written are donated, and come back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import torchax
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torchax.view import View

_Traced = (torchax.tensor.Tensor, View)


class OnDevice:
    """A region's result, with as much of a tensor's surface as the code between regions uses."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def tolist(self) -> Any:
        return np.asarray(self.array).tolist()

    def cpu(self) -> Tensor:
        return torch.from_numpy(np.array(self.array))


class Twins:
    def __init__(self) -> None:
        self.arrays: dict[int, Any] = {}  # by the tensor's id
        self._tensors: list[Tensor] = []  # so that no id is used again

    def add(self, tensor: Tensor) -> None:
        if id(tensor) not in self.arrays:
            self._tensors.append(tensor)
            self.arrays[id(tensor)] = jax.device_put(_as_numpy(tensor))


class JittedRegion:
    def __init__(self, region: Callable[..., Any], twins: Twins) -> None:
        self._region = region
        self._twins = twins
        self._read: list[int] = []
        self._written: list[int] = []
        self._compiled: dict[Any, tuple[Any, list[int], list[int]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        given = {
            at: _as_array(each) for at, each in enumerate(arguments) if isinstance(each, Tensor | OnDevice)
        }
        key = tuple(
            (given[at].shape, given[at].dtype) if at in given else each for at, each in enumerate(arguments)
        )
        if key not in self._compiled:
            self._compiled[key] = self._compile(arguments, given)
        (run, read, written), arrays = self._compiled[key], self._twins.arrays
        result, state = run([arrays[each] for each in read], [arrays[each] for each in written], given)
        arrays.update(zip(written, state, strict=True))
        return jax.tree.map(OnDevice, result)

    def _compile(self, arguments: tuple[Any, ...], given: dict[int, Any]) -> tuple[Any, list[int], list[int]]:
        """A trace that meets a tensor anew, or writes to one anew, is made again."""
        while True:
            read, written, arrays = self._read, self._written, self._twins.arrays
            swap = _Swap(read, written)
            function = jax.jit(partial(self._trace, swap, arguments), donate_argnums=1)
            traced = function.trace(
                [arrays[each] for each in read], [arrays[each] for each in written], given
            )
            if not swap.met and swap.changed <= {*written}:
                return traced.lower().compile(), read, written
            for tensor in swap.met.values():
                self._twins.add(tensor)
            # In the order of their first use, which is the same in every process, as the cache needs.
            known, changed = [*read, *written, *swap.met], swap.changed.union(written)
            self._written = [each for each in known if each in changed]
            self._read = [each for each in known if each not in changed]

    def _trace(self, swap: "_Swap", arguments: tuple[Any, ...], read: Any, written: Any, given: Any) -> Any:
        env = torchax.default_env()
        with torch.inference_mode(False):
            swap.begin([*read, *written])
        with torch.inference_mode(False), torch.no_grad(), env, swap:
            result = self._region(
                *(env.j2t_iso(given[at]) if at in given else each for at, each in enumerate(arguments))
            )
            result = tree_map(lambda each: each.jax(), result)
        return result, swap.end()


class _Swap(TorchFunctionMode):
    """Gives each operator the twins in place of the tensors that were there before the trace."""

    def __init__(self, read: list[int], written: list[int]) -> None:
        super().__init__()
        self.met: dict[int, Tensor] = {}
        self.changed: set[int] = set()
        self._ids, self._written = [*read, *written], written
        self._made: dict[int, Tensor] = {}  # on the host, within the trace

    def begin(self, arrays: list[Any]) -> None:
        self._first = dict(zip(self._ids, arrays, strict=True))
        self._standing = torchax.default_env().j2t_iso(self._first)

    def end(self) -> list[Any]:
        self.changed = {key for key, tensor in self._standing.items() if tensor.jax() is not self._first[key]}
        return [self._standing[key].jax() for key in self._written]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._twin, (args, kwargs or {}))
        result = function(*args, **kwargs)
        self._made.update({id(each): each for each in tree_leaves(result) if type(each) is Tensor})
        return result

    def _twin(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, _Traced):
            return tensor
        if (key := id(tensor)) in self._made:
            return torchax.default_env().j2t_iso(jax.numpy.asarray(_as_numpy(tensor)))
        if key not in self._standing:  # this trace is only good for finding it
            self.met[key] = tensor
            self._first[key] = jax.numpy.zeros(tensor.shape, _as_numpy(tensor).dtype)
            self._standing[key] = torchax.default_env().j2t_iso(self._first[key])
        return self._standing[key]


def _as_array(value: Tensor | OnDevice) -> Any:
    return value.array if isinstance(value, OnDevice) else _as_numpy(value)


def _as_numpy(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        plain = tensor.detach()
        if plain.dtype == torch.bfloat16:
            return plain.view(torch.int16).numpy().view(jax.numpy.bfloat16)
        return (plain.int() if plain.dtype == torch.int64 else plain).numpy()
