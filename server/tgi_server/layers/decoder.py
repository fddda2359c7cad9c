"""The inputs of a model's decoder layers, in the form that a device can record or compile."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class LayerCall(NamedTuple):
    """What the model passes to a layer, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LayerInputs(NamedTuple):
    """All that the layers read of a step."""

    hidden: Tensor
    calls: list[LayerCall]  # by layer
    prepared: dict[int, Any]  # by layer: the attention's tensors


class Layers(NamedTuple):
    """All of a step's layers, for a device that runs them as one."""

    run: Callable[[LayerInputs], Tensor]
    example: Callable[[int], LayerInputs]  # that many tokens of padding
    max_tokens: int
