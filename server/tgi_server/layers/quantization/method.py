"""The interface through which linear layers are quantized."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from tgi_server.layers.linear import PackedLinear
from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.planner.specs import DeviceSpec


class LinearMethod:
    """One format of weights on one device: its cost in the plan, and the layers that multiply by it.

    It applies to the layers in the plan's `Quantization`, experts among them. A method either packs the
    checkpoint's own codes, or quantizes plain weights as they load.
    """

    # If true, the layers stay unjoined nn.Linear modules on the host, until `finish` converts them.
    needs_stock_linears = False

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        """Returns the device's spec with this method's costs."""
        return device

    def pack(self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]) -> PackedLinear:
        """Returns a layer on the device. `sizes` are the outputs of the stock layers that it joins."""
        raise NotImplementedError

    def quantize(self, name: str, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        """Returns the layer `name` on the device, for a plain weight that may be a view of a file."""
        raise NotImplementedError

    def finish(self, model: nn.Module) -> None:
        """Called once all weights have loaded, while every module still has its stock name."""


class Calibrator(LinearMethod, ABC):
    """Leaves `linears` unquantized, and records calibration statistics of the values that pass through."""

    needs_stock_linears = True
    linears: tuple[str, ...]

    @abstractmethod
    def save(self) -> str:
        """Writes the statistics, and returns their location."""
