"""Where each element of a recorded tensor lies: in which token's row, in which value, and at which place."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.platforms.cpu.graphs.program import NotRecordableError, Span

TOKENS = 3
MIXED = -1  # the address of an element that belongs to no one token

Ints = NDArray[np.int64]


class Spread(NamedTuple):
    """A tensor's elements by token."""

    order: Ints  # [TOKENS, size]: indices into the flattened tensor
    slots: Ints  # [size]: where each token keeps them


class Values:
    """An element's address is its slot times TOKENS, plus its token. Addresses are kept by storage, so
    views need no recording, and an operator that only moves elements can be run on the addresses."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.constants: dict[int, Tensor] = {}
        self._starts: list[int] = []
        self._next_slot = 0
        # With the tensor, so that its memory is not used again.
        self._by_storage: dict[int, tuple[Tensor, Tensor]] = {}

    def varies(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.untyped_storage().data_ptr() in self._by_storage

    def addresses(self, tensor: Tensor) -> Tensor:
        """Writing to them gives the tensor, and its views, new content."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._by_storage:
            flat = torch.full((storage.nbytes() // tensor.element_size(),), MIXED)
            self._by_storage[storage.data_ptr()] = flat, tensor
        flat, first = self._by_storage[storage.data_ptr()]
        if first.dtype != tensor.dtype:
            raise NotRecordableError("it reads one type's bits as another's")
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def spread(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Spread:
        flat = self.addresses(tensor).expand(tensor.shape if shape is None else shape).numpy().ravel()
        if flat.size and not flat.size % TOKENS and flat.min() > MIXED:
            order = np.argsort((flat % TOKENS).astype(np.int8), kind="stable").reshape(TOKENS, -1)
            if (flat[order] == flat[order[0]] + np.arange(TOKENS)[:, None]).all():
                return Spread(order, flat[order[0]] // TOKENS)
        raise NotRecordableError("it treats a step's tokens unalike, or mixes them outside attention")

    def create(self, size: int) -> Span:
        self._starts.append(self._next_slot)
        self.sizes.append(size)
        self._next_slot += size + 1  # the gap ends any run of slots
        return Span(len(self.sizes) - 1, 0, size)

    def slots(self, span: Span) -> Ints:
        return self._starts[span.value] + span.start + span.step * np.arange(span.size)

    def constant(self, tensor: Tensor, order: Ints) -> Ints:
        by_token = tensor.flatten()[order]
        if not (by_token == by_token[0]).all():
            raise NotRecordableError("it uses a token's place in the step")
        is_uniform = bool((by_token == by_token[0, 0]).all())
        span = self.create(1 if is_uniform else order.shape[1])
        self.constants[span.value] = by_token[0, : span.size].float()
        return self.slots(span._replace(size=order.shape[1], step=int(not is_uniform)))

    def bind(self, tensor: Tensor, order: Ints) -> Span:
        """Makes a new value the tensor's content."""
        span, flat = self.create(order.shape[1]), np.empty(order.size, np.int64)
        flat[order] = self.slots(span) * TOKENS + np.arange(TOKENS)[:, None]
        self.addresses(tensor).copy_(torch.from_numpy(flat).view(tensor.shape))
        return span

    def runs(self, *columns: Ints) -> Iterator[tuple[Span, ...]]:
        """Cuts lists of slots, of one length, into spans that go side by side."""
        steps = np.diff(np.stack(columns))
        changes = np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1
        start, length = 0, len(columns[0])
        while start < length:
            step, last = [1] * len(columns), start
            if start < length - 1 and set(steps[:, start].tolist()) <= {0, 1}:
                index = np.searchsorted(changes, start, side="right")
                step = steps[:, start].tolist()
                last = int(changes[index]) if index < len(changes) else length - 1
            yield tuple(
                self._span(int(column[start]), last + 1 - start, own_step)
                for column, own_step in zip(columns, step, strict=True)
            )
            start = last + 1

    def _span(self, slot: int, size: int, step: int) -> Span:
        value = bisect_right(self._starts, slot) - 1
        return Span(value, slot - self._starts[value], size, step)


def order_along(tensor: Tensor, token_axis: int) -> Ints:
    return np.moveaxis(np.arange(tensor.numel()).reshape(tensor.shape), token_axis, 0).reshape(TOKENS, -1)


def varying_axis(tensor: Tensor, with_other_tokens: Tensor) -> int | None:
    """The token axis, if there is just one."""
    sizes = enumerate(zip(tensor.shape, with_other_tokens.shape, strict=True))
    axes = [axis for axis, (size, other) in sizes if size != other]
    return axes[0] if len(axes) == 1 and tensor.shape[axes[0]] == TOKENS else None
