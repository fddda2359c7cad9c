"""A recorded step. Every value is a few floats for each token, so one program serves any number of tokens."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor


class NotRecordableError(Exception):
    """The message completes the sentence "The model cannot be recorded, as ..."."""


class Code(IntEnum):
    """As in kernels/replay.cpp."""

    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    SQUARE_ROOT = 5
    SIGMOID = 6
    SUM = 7


class Span(NamedTuple):
    value: int
    start: int
    size: int
    step: int = 1  # 0 repeats one element


class Arithmetic(NamedTuple):
    code: Code
    reads: tuple[Span, ...]
    writes: tuple[Span]


class Linear(NamedTuple):
    panels: Tensor
    scales: Tensor | None
    bias: Tensor | None
    reads: tuple[Span]
    writes: tuple[Span]


class Lora(NamedTuple):
    slots: tuple[Tensor, ...]  # they are updated in place
    reads: tuple[Span, ...]  # base, input
    writes: tuple[Span]


class Attention(NamedTuple):
    keys: Tensor
    values: Tensor
    places: tuple[int, ...]  # the inputs that are the block tables, their starts and the positions
    settings: tuple[Any, ...]  # the scale, the window and the soft cap
    reads: tuple[Span, ...]  # query, key, value
    writes: tuple[Span]


class Call(NamedTuple):
    """An operator that has no kernel, and runs in torch between two stretches of the replay."""

    name: str
    function: Callable[[list[Tensor]], list[Tensor]]  # each is [tokens, size]
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]


Node = Arithmetic | Linear | Lora | Attention | Call


class Feed(NamedTuple):
    input: int
    token_axis: int
    span: Span


class Program(NamedTuple):
    sizes: list[int]  # by value
    constants: dict[int, Tensor]  # by value
    feeds: list[Feed]
    nodes: list[Node]
    result: Span
