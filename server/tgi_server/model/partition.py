"""The seam through which a rank loads only its part of a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_server.model.parts import ModelParts
from tgi_server.model.structure import ModelStructure


class Cut(NamedTuple):
    """These stretches of one axis, side by side. A linear weight's axes are [outputs, inputs]."""

    axis: int
    spans: tuple[range, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def take(self, tensor: Tensor, axis: int) -> Tensor:
        return torch.cat([tensor.narrow(axis, span.start, len(span)) for span in self.spans], axis)


class ModelPartition:
    """The defaults are the whole."""

    def holds(self, name: str) -> bool:
        """Of a module or a parameter."""
        return True

    def cut(self, name: str) -> Cut | None:
        """Of a parameter."""
        return None

    def strip(self, model: Any) -> None:
        """Removes what it does not hold, before the weights load."""

    def take_apart(self, model: Any, structure: ModelStructure) -> ModelParts:
        """Once they have loaded."""
        return ModelParts(model, structure)


WHOLE = ModelPartition()
