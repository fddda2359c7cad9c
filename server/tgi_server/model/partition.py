"""The interface through which a rank loads only its part of a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorSlice(NamedTuple):
    """The ranges of one axis that a rank holds. A linear weight's axes are [outputs, inputs]."""

    axis: int
    spans: tuple[range, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def take(self, tensor: Tensor, axis: int) -> Tensor:
        return torch.cat([tensor.narrow(axis, span.start, len(span)) for span in self.spans], axis)


class ModelPartition:
    """The part of a model that a rank loads. This base class is the whole model."""

    def holds(self, name: str) -> bool:
        """Returns whether the rank has the module or parameter of this name."""
        return True

    def tensor_slice(self, name: str) -> TensorSlice | None:
        """Returns the rank's slice of a parameter, or None if it has all of it."""
        return None

    def strip(self, model: Any) -> None:
        """Removes what the rank does not hold, before the weights load."""


WHOLE = ModelPartition()
