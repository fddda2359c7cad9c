"""Traces a function on a few tokens, and records the operators that it calls.

It works on any model family.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tgi_server.platforms.cpu import operators
from tgi_server.platforms.cpu.graphs.decompositions import DECOMPOSITIONS, OUT_OF_PLACE, aten, is_last_axis
from tgi_server.platforms.cpu.graphs.program import (
    Arithmetic,
    Attention,
    GroupedLinear,
    InputBinding,
    Linear,
    Lora,
    Node,
    NotRecordableError,
    OpCode,
    Program,
    Span,
    TorchCall,
)
from tgi_server.platforms.cpu.graphs.values import (
    TRACE_TOKENS,
    IntArray,
    ValueTracker,
    find_token_axis,
    token_order,
)
from tgi_server.platforms.cpu.linear import NativeLinear

_ELEMENTWISE = {
    aten.add.Tensor: OpCode.ADD,
    aten.sub.Tensor: OpCode.SUBTRACT,
    aten.mul.Tensor: OpCode.MULTIPLY,
    aten.div.Tensor: OpCode.DIVIDE,
    aten.sqrt.default: OpCode.SQUARE_ROOT,
    aten.sigmoid.default: OpCode.SIGMOID,
    aten.minimum.default: OpCode.MINIMUM,
    aten.maximum.default: OpCode.MAXIMUM,
}
# These only move elements, so the recorder applies them to the addresses and emits no node.
_DATA_MOVEMENT = (aten.cat.default, aten.stack.default, aten.clone.default)
# A router multiplies by a plain parameter, of which the program keeps a packed copy. The memory plan has no
# room for a copy of a wider weight.
_MAX_ROUTER_OUTPUTS = 1024


def record(run: Callable[[], Tensor], inputs: Sequence[Tensor], token_axes: Sequence[int | None]) -> Program:
    """Traces `run` into a program.

    `run` reads `inputs`, which hold TRACE_TOKENS tokens and share no memory. Every other tensor is treated as
    a constant.
    """
    recorder = _Recorder(inputs)
    values, bindings = recorder.values, []
    for index, (tensor, axis) in enumerate(zip(inputs, token_axes, strict=True)):
        values.addresses(tensor)
        if axis is not None:
            bindings.append(InputBinding(index, axis, values.bind(tensor, token_order(tensor, axis))))
    with recorder:
        output = run()
    result = recorder.row_of(output)
    read = {span.value for node in recorder.nodes for span in node.reads} | {result.value}
    bindings = [binding for binding in bindings if binding.span.value in read]
    return Program(values.sizes, values.constants, bindings, recorder.nodes, result)


class _Recorder(TorchDispatchMode):
    """Intercepts each torch operator, runs it, and appends the nodes that compute the same result."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.values = ValueTracker()
        self.nodes: list[Node] = []
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, values = kwargs or {}, self.values
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if values.depends_on_input(leaf)]
        are_floats = all(operand.dtype == torch.float32 for operand in operands)
        decomposition = DECOMPOSITIONS.get(operator) if operands and are_floats else None
        with self:
            if operator in OUT_OF_PLACE and values.depends_on_input(args[0]):
                return args[0].copy_(OUT_OF_PLACE[operator](*args, **kwargs))
            result = (decomposition or operator.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operator(*args, **kwargs)
        storages = {_storage(operand) for operand in operands}
        if operator is operators.attention:
            self._attention(result, *args)
        elif operator is aten.copy_.default and len(operands) == 2 and are_floats:
            values.addresses(args[0]).copy_(values.addresses(args[1]))
        elif operator._schema.is_mutable:
            raise NotRecordableError(f"it writes in place, with {operator}")
        elif not operands or {_storage(leaf) for leaf in tree_leaves(result)} <= storages:
            pass  # a constant, or a view
        elif operator in (aten.new_empty.default, aten.empty_like.default):
            values.addresses(result)  # its elements belong to no token until they are written
        elif operator in _DATA_MOVEMENT and len(operands) == len(tree_leaves(args[0])):
            moved = operator(*tree_map_only(Tensor, values.addresses, args), **kwargs)
            values.addresses(result).copy_(moved)
        elif operator is operators.linear:
            self.nodes.append(Linear(args[1:5], (self.row_of(args[0]),), (self._new_row(result),)))
        elif operator is operators.grouped_linear:
            reads, width = tuple(map(self.row_of, args[:2])), args[0].shape[-1]
            self.nodes.append(GroupedLinear(args[2:6], width, reads, (self._new_row(result),)))
        elif operator in (aten.mm.default, aten.addmm.default) and not kwargs and self._is_router(*args):
            layer = NativeLinear(args[-1].T, args[0] if len(args) > 2 else None)
            row = self.row_of(args[-2])
            self.nodes.append(Linear(layer.tensors(), (row,), (self._new_row(result),)))
        elif operator is operators.lora:
            self.nodes.append(Lora(args[2:], tuple(map(self.row_of, args[:2])), (self._new_row(result),)))
        elif operator in _ELEMENTWISE and are_floats and result.dtype == torch.float32 and not kwargs:
            self._elementwise(_ELEMENTWISE[operator], args, result)
        elif operator is aten.sum.dim_IntList and are_floats and is_last_axis(*args[:2]):
            self._by_vector(OpCode.SUM, result, args[0])
        elif operator is aten._softmax.default and are_floats and is_last_axis(args[0], args[1:2]):
            self._by_vector(OpCode.SOFTMAX, result, args[0])
        elif operator is aten.topk.default and are_floats and _takes_largest_of_last_axis(*args):
            self._by_vector(OpCode.TOP_K, result[1], args[0])
            self._by_vector(OpCode.GATHER, result[0], args[0], result[1])
        elif operator is aten.gather.default and len(operands) == 2 and _gathers_from_last_axis(*args):
            self._by_vector(OpCode.GATHER, result, args[0], args[2])
        else:
            self._torch_call(operator, (args, kwargs), result)
        return result

    def row_of(self, tensor: Tensor, token_axis: int | None = None) -> Span:
        """Returns a contiguous span that holds one token's elements of the tensor.

        Without `token_axis`, the tensor must be laid out token by token.
        """
        order, slots = self.values.token_map(tensor)
        expected = _rows(tensor) if token_axis is None else token_order(tensor, token_axis)
        if not np.array_equal(order, expected):
            raise NotRecordableError("it mixes tokens outside attention")
        return self._gather(slots)

    def _new_row(self, tensor: Tensor) -> Span:
        return self.values.bind(tensor, _rows(tensor))

    def _gather(self, slots: IntArray) -> Span:
        """Returns the slots as one span, and emits a copy first if they are not contiguous."""
        [span], *others = self.values.split_into_spans(slots)
        if others or span.step != 1:
            span = self.values.create(len(slots))
            self._emit(OpCode.COPY, span, slots)
        return span

    def _emit(self, code: OpCode, target: Span, *sources: IntArray) -> None:
        for written, *read in self.values.split_into_spans(self.values.slots(target), *sources):
            self.nodes.append(Arithmetic(code, tuple(read), (written,)))

    def _elementwise(self, code: OpCode, operands: Sequence[Any], result: Tensor) -> None:
        values = self.values
        token_maps = [
            values.token_map(operand, result.shape) if values.depends_on_input(operand) else None
            for operand in operands
        ]
        order, *others = (mapped.order for mapped in token_maps if mapped)
        if not all(np.array_equal(order, other) for other in others):
            raise NotRecordableError("it mixes tokens outside attention")
        sources = [
            mapped.slots if mapped else values.constant(torch.as_tensor(operand).expand(result.shape), order)
            for operand, mapped in zip(operands, token_maps, strict=True)
        ]
        self._emit(code, values.bind(result, order), *sources)

    def _by_vector(self, code: OpCode, result: Tensor, *operands: Tensor) -> None:
        """Records an operation that maps each vector along the operands' last axis to one of the result."""
        sources, orders = [], []
        for operand in operands:
            (order, slots), width = self.values.token_map(operand), operand.shape[-1]
            tokens = self.values.addresses(operand) % TRACE_TOKENS
            orders.append(order[:, ::width] // width)
            if not (tokens == tokens[..., :1]).all() or not np.array_equal(orders[0], orders[-1]):
                raise NotRecordableError("it mixes tokens outside attention")
            sources.append(self._gather(slots))
        count, width = orders[0].shape[1], result.numel() // orders[0].size
        order = (orders[0][..., None] * width + np.arange(width)).reshape(TRACE_TOKENS, -1)
        target = self.values.bind(result, order)
        for index in range(count):
            written, *read = (
                Span(value, start + index * size // count, size // count)
                for value, start, size, _ in (target, *sources)
            )
            self.nodes.append(Arithmetic(code, tuple(read), (written,)))

    def _is_router(self, *operands: Tensor) -> bool:
        """Returns whether a product's operands are a router's: any bias, each token's row, and a weight."""
        *biases, rows, weight = operands
        return (
            not any(map(self.values.depends_on_input, (weight, *biases)))
            and all(bias.shape == weight.shape[1:] for bias in biases)
            and weight.dtype == torch.float32
            and weight.shape[1] <= _MAX_ROUTER_OUTPUTS
            and len(rows) == TRACE_TOKENS
        )

    def _attention(self, result: Tensor, *args: Any) -> None:
        query, key, value, keys, values, *others = args
        metadata, settings = others[:3], tuple(others[3:])
        reads = tuple(self.row_of(heads) for heads in (query, key, value))
        inputs = tuple(self._inputs[id(tensor)] for tensor in metadata)
        head_dims = tuple(heads.shape[-1] for heads in (query, key, value, result))
        self.nodes.append(
            Attention(keys, values, head_dims, inputs, settings, reads, (self._new_row(result),))
        )

    def _torch_call(self, operator: Any, arguments: Any, result: Any) -> None:
        """Records an operator that stays in torch. Running it on one token fewer reveals its token axes."""
        leaves, structure = tree_flatten(arguments)
        operands = {index: leaf for index, leaf in enumerate(leaves) if self.values.depends_on_input(leaf)}
        axes = {index: self._token_axis(leaf) for index, leaf in operands.items()}
        layouts = {index: leaf.movedim(axes[index], 0) for index, leaf in operands.items()}

        def run(rows: Sequence[Tensor]) -> list[Tensor]:
            call_leaves = list(leaves)
            for (index, layout), tensor in zip(layouts.items(), rows, strict=True):
                call_leaves[index] = (
                    tensor.to(layout.dtype).view(-1, *layout.shape[1:]).movedim(0, axes[index])
                )
            args, kwargs = tree_unflatten(call_leaves, structure)
            return tree_leaves(operator(*args, **kwargs))

        outputs = tree_leaves(result)
        try:
            shorter_outputs = run([layout[:-1].contiguous() for layout in layouts.values()])
            found_axes = [find_token_axis(*pair) for pair in zip(outputs, shorter_outputs, strict=True)]
        except (RuntimeError, AttributeError, IndexError):
            found_axes = [None]
        if len(result_axes := [axis for axis in found_axes if axis is not None]) < len(found_axes):
            raise NotRecordableError(f"{operator} does not return a separate result for each token")

        def function(rows: list[Tensor]) -> list[Tensor]:
            pairs = zip(run(rows), result_axes, strict=True)
            return [output.movedim(axis, 0).reshape(len(rows[0]), -1) for output, axis in pairs]

        reads = tuple(self.row_of(leaf, axes[index]) for index, leaf in operands.items())
        pairs = zip(outputs, result_axes, strict=True)
        writes = tuple(self.values.bind(output, token_order(output, axis)) for output, axis in pairs)
        self.nodes.append(TorchCall(str(operator), function, reads, writes))

    def _token_axis(self, tensor: Tensor) -> int:
        order = self.values.token_map(tensor).order
        for axis, size in enumerate(tensor.shape):
            if size == TRACE_TOKENS and np.array_equal(order, token_order(tensor, axis)):
                return axis
        raise NotRecordableError("it merges the token axis with another axis")


def _takes_largest_of_last_axis(
    values: Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any
) -> bool:
    return largest and is_last_axis(values, [axis])


def _gathers_from_last_axis(values: Tensor, axis: int, indices: Tensor) -> bool:
    return is_last_axis(values, [axis]) and values.shape[:-1] == indices.shape[:-1]


def _rows(tensor: Tensor) -> IntArray:
    return np.arange(tensor.numel()).reshape(TRACE_TOKENS, -1)


def _storage(leaf: Any) -> int | None:
    return leaf.untyped_storage().data_ptr() if isinstance(leaf, Tensor) else None
