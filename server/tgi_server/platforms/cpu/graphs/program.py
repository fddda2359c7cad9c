"""The intermediate representation of a recorded step.

Every value is a vector of floats for each token, so one program serves any number of tokens.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor


class NotRecordableError(Exception):
    """The model cannot be recorded. The message completes "The model cannot be recorded, because ..."."""


class OpCode(IntEnum):
    """The arithmetic operations of the replay. The numbers match kernels/replay.cpp."""

    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    SQUARE_ROOT = 5
    SIGMOID = 6
    SUM = 7
    MINIMUM = 8
    MAXIMUM = 9
    SOFTMAX = 10
    TOP_K = 11  # writes the indices
    GATHER = 12  # reads the values and the indices


class Span(NamedTuple):
    """A range of elements within one value."""

    value: int
    start: int
    size: int
    step: int = 1  # 0 broadcasts one element, and 2 takes every other one


class Arithmetic(NamedTuple):
    """An elementwise operation, or one on a whole vector, such as a sum."""

    code: OpCode
    reads: tuple[Span, ...]
    writes: tuple[Span]


class Linear(NamedTuple):
    """A call of the linear kernel."""

    weights: tuple[Tensor | None, ...]  # the panels, the scales, the bias and the groups
    reads: tuple[Span]
    writes: tuple[Span]


class GroupedLinear(NamedTuple):
    """A call of the grouped linear kernel, which applies each token's experts."""

    weights: tuple[list[Tensor], ...]  # the same for each expert
    inputs: int
    reads: tuple[Span, ...]  # input, expert ids
    writes: tuple[Span]


class Lora(NamedTuple):
    """A call of the LoRA kernel."""

    slots: tuple[Tensor, ...]  # lora_a, lora_b, the ranks and the tokens' slots, all updated in place
    reads: tuple[Span, ...]  # base, input
    writes: tuple[Span]


class Attention(NamedTuple):
    """A call of the paged attention kernel."""

    keys: Tensor
    values: Tensor | None
    head_dims: tuple[int, ...]  # of the query, the key, the value and the output
    metadata_inputs: tuple[int, ...]  # the input indices of the block table, its starts and the positions
    settings: tuple[Any, ...]  # the operator's arguments from the scale on
    reads: tuple[Span, ...]  # query, key, value
    writes: tuple[Span]


class TorchCall(NamedTuple):
    """An operator that has no kernel, and runs in torch between two native segments of the replay."""

    name: str
    function: Callable[[list[Tensor]], list[Tensor]]  # every tensor is [tokens, size]
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]


Node = Arithmetic | Linear | GroupedLinear | Lora | Attention | TorchCall


class InputBinding(NamedTuple):
    """Says which span of the tokens' frames an input tensor is copied to before a replay."""

    input: int
    token_axis: int
    span: Span


class Program(NamedTuple):
    """A recorded step: its values, its inputs, its operations in order, and its result."""

    sizes: list[int]  # indexed by value
    constants: dict[int, Tensor]  # indexed by value
    bindings: list[InputBinding]
    nodes: list[Node]
    result: Span
