"""The inputs of a model's decoder layers, in the form that a device can record or compile."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Streams(NamedTuple):
    """The several hidden states of a token, as in hyper-connections. Outside a layer they are joined."""

    axis: int  # where the stock model has them
    size: int

    def join(self, hidden: Tensor) -> Tensor:
        return hidden.movedim(self.axis, 2).flatten(2)

    def split(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(2, (self.size, -1)).movedim(2, self.axis)


class LayerCall(NamedTuple):
    """The arguments that the stock model passes to a layer, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    added: Tensor | None = None  # what the model adds to the layer's output
    streams: Streams | None = None


class LayerInputs(NamedTuple):
    """Everything that the layers read in one step."""

    hidden: Tensor
    calls: list[LayerCall]  # by layer
    prepared: dict[int, Any]  # by layer: the result of `AttentionBackend.prepare` for its group
    recurrent: Mapping[str, Tensor]  # the indices of the recurrent layers' states


class Layers(NamedTuple):
    """All of a rank's decoder layers, for a device that runs them as one unit."""

    run: Callable[[LayerInputs], Tensor]
    example: Callable[[int], LayerInputs]  # returns the inputs of that many tokens of padding
    max_tokens: int


class Head(NamedTuple):
    """All that follows the last layer, for a device that runs it as one unit."""

    run: Callable[[Tensor], Tensor]  # from [1, rows, hidden_size] to [rows, vocabulary]
    hidden_size: int
    max_rows: int
