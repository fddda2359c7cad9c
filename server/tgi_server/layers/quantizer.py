"""The interface through which linear layers are quantized as they load."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from tgi_server.layers.linear import PackedLinear

# Builds a device's linear layer from a weight and a bias.
Packer = Callable[[Tensor, Tensor | None], PackedLinear]


class Quantizer:
    """Decides how each linear layer is quantized. This base class quantizes nothing."""

    def packer(self, names: tuple[str, ...]) -> Packer | None:
        """Returns the packer for these joined layers, or None to use the device's `pack_linear`."""
        return None

    def wants_stock(self, name: str) -> bool:
        """Returns whether the layer must stay an unjoined nn.Linear, on the host, until `finish`."""
        return False

    def finish(self, model: nn.Module) -> None:
        """Called once all weights have loaded, while every module still has its stock name."""


class Measurer(Quantizer, ABC):
    """Leaves the layers unquantized, and records calibration statistics of the values that pass through."""

    @abstractmethod
    def save(self) -> str:
        """Writes the statistics, and returns their location."""
