"""Turns a region of a step into one jitted JAX function.

A region reads the weights and the worker's state as plain torch tensors. Each has an array on the device,
which becomes an argument of the function. The state's arrays are donated, and come back as results.
"""

from collections.abc import Callable, Sequence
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


class DeviceResult:
    """A region's result, with those methods of a tensor that the code between regions uses."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def tolist(self) -> Any:
        return np.asarray(self.array).tolist()

    def cpu(self) -> Tensor:
        return torch.from_numpy(np.array(self.array))


class DeviceArrays:
    """The device's copy of each host tensor that a region uses. After a write, only the copy is current."""

    def __init__(self) -> None:
        self.by_id: dict[int, Any] = {}  # by the id of the host tensor
        self.state_ids: set[int] = set()
        self._tensors: list[Tensor] = []  # these are kept alive, so that no id is used again

    def add(self, tensor: Tensor) -> None:
        if id(tensor) not in self.by_id:
            self._tensors.append(tensor)
            self.by_id[id(tensor)] = jax.device_put(_as_numpy(tensor))

    def add_state(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.add(tensor)
            self.state_ids.add(id(tensor))

    def write_row(self, buffer: Tensor, row: int, values: Tensor) -> None:
        self.by_id[id(buffer)] = _write_row(self.by_id[id(buffer)], _as_numpy(values), np.int32(row))


@partial(jax.jit, donate_argnums=0)
def _write_row(array: Any, values: Any, row: Any) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(array, values, row, 0)


class JittedRegion:
    """Compiles a region once for each combination of its arguments' shapes and scalar values."""

    def __init__(self, region: Callable[..., Any], arrays: DeviceArrays) -> None:
        self._region = region
        self._arrays = arrays
        # In the order of their first use, which is the same in every process, as the compile cache needs.
        self._used_ids: list[int] = []
        self._compiled: dict[Any, tuple[Any, list[int], list[int]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        inputs = {
            at: _as_array(each)
            for at, each in enumerate(arguments)
            if isinstance(each, Tensor | DeviceResult)
        }
        key = tuple(
            (inputs[at].shape, inputs[at].dtype) if at in inputs else each
            for at, each in enumerate(arguments)
        )
        if key not in self._compiled:
            self._compiled[key] = self._compile(arguments, inputs)
        (run, weight_ids, state_ids), arrays = self._compiled[key], self._arrays.by_id
        result, state = run(
            [arrays[each] for each in weight_ids], [arrays[each] for each in state_ids], inputs
        )
        arrays.update(zip(state_ids, state, strict=True))
        return jax.tree.map(DeviceResult, result)

    def _compile(
        self, arguments: tuple[Any, ...], inputs: dict[int, Any]
    ) -> tuple[Any, list[int], list[int]]:
        """Traces the region. A trace that meets new tensors only finds them, and is then made again."""
        while True:
            arrays, all_state = self._arrays.by_id, self._arrays.state_ids
            weight_ids = [each for each in self._used_ids if each not in all_state]
            state_ids = [each for each in self._used_ids if each in all_state]
            mode = _Substitution(weight_ids, state_ids)
            traced = jax.jit(partial(self._trace, mode, arguments), donate_argnums=1).trace(
                [arrays[each] for each in weight_ids], [arrays[each] for each in state_ids], inputs
            )
            if not mode.new_tensors:
                return traced.lower().compile(), weight_ids, state_ids
            for tensor in mode.new_tensors.values():
                self._arrays.add(tensor)
            self._used_ids = [*self._used_ids, *mode.new_tensors]

    def _trace(
        self, mode: "_Substitution", arguments: tuple[Any, ...], weights: Any, state: Any, inputs: Any
    ) -> Any:
        env = torchax.default_env()
        with torch.inference_mode(False):
            mode.begin([*weights, *state])
        with torch.inference_mode(False), torch.no_grad(), env, mode:
            result = self._region(
                *(env.j2t_iso(inputs[at]) if at in inputs else each for at, each in enumerate(arguments))
            )
            result = tree_map(lambda each: each.jax(), result)
        return result, mode.final_state()


class _Substitution(TorchFunctionMode):
    """Gives each operator the traced arrays in place of the host tensors that existed before the trace."""

    def __init__(self, weight_ids: list[int], state_ids: list[int]) -> None:
        super().__init__()
        self.new_tensors: dict[int, Tensor] = {}
        self._weight_ids, self._state_ids = weight_ids, state_ids
        self._host_results: dict[int, Tensor] = {}  # made on the host within the trace

    def begin(self, arrays: list[Any]) -> None:
        self._initial = dict(zip([*self._weight_ids, *self._state_ids], arrays, strict=True))
        self._traced = torchax.default_env().j2t_iso(self._initial)

    def final_state(self) -> list[Any]:
        if any(self._traced[key].jax() is not self._initial[key] for key in self._weight_ids):
            raise RuntimeError("A step wrote to a tensor that is not listed in the worker's State.")
        return [self._traced[key].jax() for key in self._state_ids]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._substitute, (args, kwargs or {}))
        result = function(*args, **kwargs)
        self._host_results.update({id(each): each for each in tree_leaves(result) if type(each) is Tensor})
        return result

    def _substitute(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, _Traced):
            return tensor
        if (key := id(tensor)) in self._host_results:
            return torchax.default_env().j2t_iso(jax.numpy.asarray(_as_numpy(tensor)))
        if key not in self._traced:
            self.new_tensors[key] = tensor
            zeros = jax.numpy.zeros(tensor.shape, _as_numpy(tensor).dtype)
            self._traced[key] = torchax.default_env().j2t_iso(zeros)
        return self._traced[key]


def _as_array(value: Tensor | DeviceResult) -> Any:
    return value.array if isinstance(value, DeviceResult) else _as_numpy(value)


def _as_numpy(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        plain = tensor.detach()
        if plain.dtype == torch.bfloat16:
            return plain.view(torch.int16).numpy().view(jax.numpy.bfloat16)
        return (plain.int() if plain.dtype == torch.int64 else plain).numpy()
