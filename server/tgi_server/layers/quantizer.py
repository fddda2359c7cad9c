"""The seam through which linear layers are quantized as they load."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from tgi_server.layers.linear import PackedLinear

Packer = Callable[[Tensor, Tensor | None], PackedLinear]


class Quantizer:
    """The defaults quantize nothing."""

    def packer(self, names: tuple[str, ...]) -> Packer | None:
        """What packs these joined layers, if not the device's own `pack_linear`."""
        return None

    def wants_stock(self, name: str) -> bool:
        """Whether the layer must stay a lone nn.Linear, on the host, until `finish`."""
        return False

    def finish(self, model: nn.Module) -> None:
        """Once all weights are in, while every module still has its stock name."""


class Measurer(Quantizer, ABC):
    """Leaves the layers exact, and watches the values that pass through them."""

    @abstractmethod
    def save(self) -> str:
        """Writes what was seen, and returns where."""
