"""Tracks, for each element of a traced tensor, which token it belongs to and where the program stores it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.platforms.cpu.graphs.program import NotRecordableError, Span

TRACE_TOKENS = 3  # the number of tokens that a function is traced on
MIXED = -1  # the address of an element that does not belong to a single token
_MAX_STEP = 2  # some models interleave two vectors, such as an expert's gate and up projections

IntArray = NDArray[np.int64]


class TokenMap(NamedTuple):
    """A tensor's elements, grouped by token."""

    order: IntArray  # [TRACE_TOKENS, size]: indices into the flattened tensor
    slots: IntArray  # [size]: the slot of each element, which is the same for every token


class ValueTracker:
    """Maps the elements of traced tensors to the program's values.

    A slot is a position among the elements of all values. An element's address is its slot times
    TRACE_TOKENS, plus its token. Addresses are kept for each storage, so views need no recording, and an
    operator that only moves elements can be applied to the addresses instead.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.constants: dict[int, Tensor] = {}
        self._starts: list[int] = []
        self._next_slot = 0
        # Each entry also holds its tensor, so that the storage is not freed and reused.
        self._by_storage: dict[int, tuple[Tensor, Tensor]] = {}

    def depends_on_input(self, tensor: Any) -> bool:
        """Returns whether the argument is a tensor that was computed from the step's inputs."""
        return isinstance(tensor, Tensor) and tensor.untyped_storage().data_ptr() in self._by_storage

    def addresses(self, tensor: Tensor) -> Tensor:
        """Returns the addresses of a tensor's elements. Writing to them redefines it and its views."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._by_storage:
            flat = torch.full((storage.nbytes() // tensor.element_size(),), MIXED)
            self._by_storage[storage.data_ptr()] = flat, tensor
        flat, first = self._by_storage[storage.data_ptr()]
        if first.dtype != tensor.dtype:
            raise NotRecordableError("it reinterprets a tensor's bits as another dtype")
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def token_map(self, tensor: Tensor, shape: Sequence[int] | None = None) -> TokenMap:
        """Groups the elements by token, after broadcasting the tensor to `shape`."""
        flat = self.addresses(tensor).expand(tensor.shape if shape is None else shape).numpy().ravel()
        if flat.size and not flat.size % TRACE_TOKENS and flat.min() > MIXED:
            order = np.argsort((flat % TRACE_TOKENS).astype(np.int8), kind="stable").reshape(TRACE_TOKENS, -1)
            if (flat[order] == flat[order[0]] + np.arange(TRACE_TOKENS)[:, None]).all():
                return TokenMap(order, flat[order[0]] // TRACE_TOKENS)
        raise NotRecordableError(
            "it treats the tokens of a batch differently, or mixes them outside attention"
        )

    def create(self, size: int) -> Span:
        """Allocates a new value."""
        self._starts.append(self._next_slot)
        self.sizes.append(size)
        self._next_slot += size + _MAX_STEP  # the gap keeps a span from crossing into the next value
        return Span(len(self.sizes) - 1, 0, size)

    def slots(self, span: Span) -> IntArray:
        return self._starts[span.value] + span.start + span.step * np.arange(span.size)

    def constant(self, tensor: Tensor, order: IntArray) -> IntArray:
        """Stores a constant operand, which must be the same for every token, and returns its slots."""
        by_token = tensor.flatten()[order]
        if not (by_token == by_token[0]).all():
            raise NotRecordableError("it depends on a token's index in the batch")
        is_uniform = bool((by_token == by_token[0, 0]).all())
        span = self.create(1 if is_uniform else order.shape[1])
        self.constants[span.value] = by_token[0, : span.size].float()
        return self.slots(span._replace(size=order.shape[1], step=int(not is_uniform)))

    def bind(self, tensor: Tensor, order: IntArray) -> Span:
        """Allocates a new value, and records that it holds the tensor's elements."""
        span, flat = self.create(order.shape[1]), np.empty(order.size, np.int64)
        flat[order] = self.slots(span) * TRACE_TOKENS + np.arange(TRACE_TOKENS)[:, None]
        self.addresses(tensor).copy_(torch.from_numpy(flat).view(tensor.shape))
        return span

    def split_into_spans(self, *columns: IntArray) -> Iterator[tuple[Span, ...]]:
        """Splits equally long lists of slots at the same points, so that every piece is a span."""
        steps = np.diff(np.stack(columns))
        changes = np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1
        start, length = 0, len(columns[0])
        while start < length:
            step, last = [1] * len(columns), start
            if start < length - 1 and set(steps[:, start].tolist()) <= set(range(_MAX_STEP + 1)):
                index = np.searchsorted(changes, start, side="right")
                step = steps[:, start].tolist()
                last = int(changes[index]) if index < len(changes) else length - 1
            yield tuple(
                self._span(int(column[start]), last + 1 - start, column_step)
                for column, column_step in zip(columns, step, strict=True)
            )
            start = last + 1

    def _span(self, slot: int, size: int, step: int) -> Span:
        value = bisect_right(self._starts, slot) - 1
        return Span(value, slot - self._starts[value], size, step)


def token_order(tensor: Tensor, token_axis: int) -> IntArray:
    """Returns each token's indices into the flattened tensor, given the tensor's token axis."""
    return np.moveaxis(np.arange(tensor.numel()).reshape(tensor.shape), token_axis, 0).reshape(
        TRACE_TOKENS, -1
    )


def find_token_axis(tensor: Tensor, with_other_tokens: Tensor) -> int | None:
    """Returns the token axis, by comparing with the same tensor for another token count.

    Returns None unless exactly one axis differs.
    """
    sizes = enumerate(zip(tensor.shape, with_other_tokens.shape, strict=True))
    axes = [axis for axis, (size, other) in sizes if size != other]
    return axes[0] if len(axes) == 1 and tensor.shape[axes[0]] == TRACE_TOKENS else None
