"""HPU graphs that really record and replay: on a hit, only the recorded operators run."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from habana_frameworks.torch import _runtime


def input_hash(obj):
    """A tensor gives its shape, but neither its dtype nor its values."""
    if isinstance(obj, torch.Tensor):
        return hash((obj.shape, obj.stride()))
    if isinstance(obj, dict):
        return input_hash(list(obj.items()))
    return hash(tuple(map(input_hash, obj))) if isinstance(obj, (list, tuple)) else hash(obj)


class _Slot(NamedTuple):
    """A tensor that the graph computes. Any other tensor stays bound as it was at capture."""

    number: int


def _substitute(value, replace):
    if isinstance(value, (torch.Tensor, _Slot)):
        return replace(value)
    if isinstance(value, dict):
        return {name: _substitute(each, replace) for name, each in value.items()}
    return [_substitute(each, replace) for each in value] if isinstance(value, (list, tuple)) else value


def _tensors(value):
    return (
        [value]
        if isinstance(value, torch.Tensor)
        else [each for each in tree_leaves(value) if torch.is_tensor(each)]
    )


class _Graph:
    def __init__(self, forward, args, kwargs):
        self._inputs = _tensors((args, kwargs))
        self._program = []
        alive, slots = [], {}

        def slot_of(tensor):
            return slots.get(tensor._cdata, tensor)

        def record(operator, args, kwargs, result):
            # What the host reads goes on as a plain number, which is frozen into the operators that use it.
            self._program.append((operator, _substitute(args, slot_of), _substitute(kwargs, slot_of)))
            for tensor in _tensors(result):
                slots[tensor._cdata] = _Slot(len(alive))
                alive.append(tensor)

        _runtime.launch()
        _runtime.observers.append(record)
        try:
            self.outputs = forward(*args, **kwargs)
        finally:
            _runtime.observers.remove(record)
        _runtime.launch()
        self._output_slots = [slot_of(tensor) for tensor in _tensors(self.outputs)]

    def replay(self, args, kwargs):
        _runtime.launch()
        _runtime.calls["replay"] += 1
        values = []

        def value_of(each):
            return values[each.number] if isinstance(each, _Slot) else each

        with _disable_current_modes():
            for buffer, tensor in zip(self._inputs, _tensors((args, kwargs)), strict=True):
                buffer.copy_(tensor)
            for operator, recorded_args, recorded_kwargs in self._program:
                result = operator(
                    *_substitute(recorded_args, value_of), **_substitute(recorded_kwargs, value_of)
                )
                values += _tensors(result)
            for output, slot in zip(_tensors(self.outputs), self._output_slots, strict=True):
                output.copy_(value_of(slot))


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    original, graphs = module.forward, {}

    def forward(*args, **kwargs):
        key = input_hash((args, kwargs))
        if key in graphs:
            graphs[key].replay(args, kwargs)
        else:
            graphs[key] = _Graph(original, args, kwargs)
        return graphs[key].outputs

    module.forward = forward
    return module
