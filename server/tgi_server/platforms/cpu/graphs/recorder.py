"""Runs a function on a few tokens, and notes the operators that it calls. It knows no model family."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tgi_server.platforms.cpu import operators
from tgi_server.platforms.cpu.graphs.program import (
    Arithmetic,
    Attention,
    Call,
    Code,
    Feed,
    Linear,
    Lora,
    Node,
    NotRecordableError,
    Program,
    Span,
)
from tgi_server.platforms.cpu.graphs.rewrites import REWRITES, aten, is_last_axis
from tgi_server.platforms.cpu.graphs.values import TOKENS, Ints, Values, order_along, varying_axis

_ELEMENTWISE = {
    aten.add.Tensor: Code.ADD,
    aten.sub.Tensor: Code.SUBTRACT,
    aten.mul.Tensor: Code.MULTIPLY,
    aten.div.Tensor: Code.DIVIDE,
    aten.sqrt.default: Code.SQUARE_ROOT,
    aten.sigmoid.default: Code.SIGMOID,
}
_MOVES = (aten.cat.default, aten.stack.default, aten.clone.default)


def record(run: Callable[[], Tensor], inputs: Sequence[Tensor], token_axes: Sequence[int | None]) -> Program:
    """`run` reads `inputs`, which hold TOKENS tokens and share no memory. All else is taken as constant."""
    recorder = _Recorder(inputs)
    values, feeds = recorder.values, []
    for index, (tensor, axis) in enumerate(zip(inputs, token_axes, strict=True)):
        values.addresses(tensor)
        if axis is not None:
            feeds.append(Feed(index, axis, values.bind(tensor, order_along(tensor, axis))))
    with recorder:
        output = run()
    result = recorder.row_of(output)
    read = {span.value for node in recorder.nodes for span in node.reads} | {result.value}
    feeds = [feed for feed in feeds if feed.span.value in read]
    return Program(values.sizes, values.constants, feeds, recorder.nodes, result)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.values = Values()
        self.nodes: list[Node] = []
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, values = kwargs or {}, self.values
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if values.varies(leaf)]
        are_floats = all(operand.dtype == torch.float32 for operand in operands)
        rewrite = REWRITES.get(operator) if operands and are_floats else None
        with self:
            result = (rewrite or operator.decompose)(*args, **kwargs)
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
        elif operator in _MOVES and len(operands) == len(tree_leaves(args[0])):
            moved = operator(*tree_map_only(Tensor, values.addresses, args), **kwargs)
            values.addresses(result).copy_(moved)
        elif operator is operators.linear:
            inputs, panels, scales, bias, _ = args
            self.nodes.append(Linear(panels, scales, bias, (self.row_of(inputs),), (self._new_row(result),)))
        elif operator is operators.lora:
            self.nodes.append(Lora(args[2:], tuple(map(self.row_of, args[:2])), (self._new_row(result),)))
        elif operator in _ELEMENTWISE and are_floats and result.dtype == torch.float32 and not kwargs:
            self._elementwise(_ELEMENTWISE[operator], args, result)
        elif operator is aten.sum.dim_IntList and are_floats and is_last_axis(*args[:2]):
            self._sum(args[0], result)
        else:
            self._call(operator, (args, kwargs), result)
        return result

    def row_of(self, tensor: Tensor, token_axis: int | None = None) -> Span:
        """Each token's elements, side by side. By default they must follow one another in the tensor."""
        order, slots = self.values.spread(tensor)
        wanted = _rows(tensor) if token_axis is None else order_along(tensor, token_axis)
        if not np.array_equal(order, wanted):
            raise NotRecordableError("it mixes a step's tokens outside attention")
        return self._gathered(slots)

    def _new_row(self, tensor: Tensor) -> Span:
        return self.values.bind(tensor, _rows(tensor))

    def _gathered(self, slots: Ints) -> Span:
        [span], *others = self.values.runs(slots)
        if others or not span.step:
            span = self.values.create(len(slots))
            self._emit(Code.COPY, span, slots)
        return span

    def _emit(self, code: Code, target: Span, *sources: Ints) -> None:
        for written, *read in self.values.runs(self.values.slots(target), *sources):
            self.nodes.append(Arithmetic(code, tuple(read), (written,)))

    def _elementwise(self, code: Code, operands: Sequence[Any], result: Tensor) -> None:
        values = self.values
        spreads = [values.spread(each, result.shape) if values.varies(each) else None for each in operands]
        order, *others = (spread.order for spread in spreads if spread)
        if not all(np.array_equal(order, other) for other in others):
            raise NotRecordableError("it mixes a step's tokens outside attention")
        sources = [
            spread.slots if spread else values.constant(torch.as_tensor(each).expand(result.shape), order)
            for each, spread in zip(operands, spreads, strict=True)
        ]
        self._emit(code, values.bind(result, order), *sources)

    def _sum(self, terms: Tensor, result: Tensor) -> None:
        (order, slots), width = self.values.spread(terms), terms.shape[-1]
        tokens = self.values.addresses(terms) % TOKENS
        if not (tokens == tokens[..., :1]).all():
            raise NotRecordableError("it mixes a step's tokens outside attention")
        source, target = self._gathered(slots), self.values.bind(result, order[:, ::width] // width)
        for index in range(target.size):
            read = source._replace(start=source.start + index * width, size=width)
            self.nodes.append(Arithmetic(Code.SUM, (read,), (target._replace(start=index, size=1),)))

    def _attention(self, result: Tensor, *args: Any) -> None:
        query, key, value, keys, values, *others = args
        places, settings = others[:3], tuple(others[3:])
        reads = tuple(self.row_of(heads) for heads in (query, key, value))
        inputs = tuple(self._inputs[id(tensor)] for tensor in places)
        self.nodes.append(Attention(keys, values, inputs, settings, reads, (self._new_row(result),)))

    def _call(self, operator: Any, arguments: Any, result: Any) -> None:
        leaves, structure = tree_flatten(arguments)
        operands = {index: leaf for index, leaf in enumerate(leaves) if self.values.varies(leaf)}
        axes = {index: self._token_axis(leaf) for index, leaf in operands.items()}
        layouts = {index: leaf.movedim(axes[index], 0) for index, leaf in operands.items()}

        def run(rows: Sequence[Tensor]) -> list[Tensor]:
            given = list(leaves)
            for (index, like), tensor in zip(layouts.items(), rows, strict=True):
                given[index] = tensor.to(like.dtype).view(-1, *like.shape[1:]).movedim(0, axes[index])
            args, kwargs = tree_unflatten(given, structure)
            return tree_leaves(operator(*args, **kwargs))

        outputs = tree_leaves(result)
        try:
            fewer = run([like[:-1].contiguous() for like in layouts.values()])
            found = [varying_axis(*pair) for pair in zip(outputs, fewer, strict=True)]
        except (RuntimeError, AttributeError, IndexError):
            found = [None]
        if len(result_axes := [axis for axis in found if axis is not None]) < len(found):
            raise NotRecordableError(f"{operator} gives no result for each token")

        def function(rows: list[Tensor]) -> list[Tensor]:
            pairs = zip(run(rows), result_axes, strict=True)
            return [output.movedim(axis, 0).reshape(len(rows[0]), -1) for output, axis in pairs]

        reads = tuple(self.row_of(leaf, axes[index]) for index, leaf in operands.items())
        pairs = zip(outputs, result_axes, strict=True)
        writes = tuple(self.values.bind(output, order_along(output, axis)) for output, axis in pairs)
        self.nodes.append(Call(str(operator), function, reads, writes))

    def _token_axis(self, tensor: Tensor) -> int:
        order = self.values.spread(tensor).order
        for axis, size in enumerate(tensor.shape):
            if size == TOKENS and np.array_equal(order, order_along(tensor, axis)):
                return axis
        raise NotRecordableError("it folds its tokens into another axis")


def _rows(tensor: Tensor) -> Ints:
    return np.arange(tensor.numel()).reshape(TOKENS, -1)


def _storage(leaf: Any) -> int | None:
    return leaf.untyped_storage().data_ptr() if isinstance(leaf, Tensor) else None
