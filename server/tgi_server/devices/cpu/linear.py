"""The CPU's packed linear layers."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.devices.cpu.native import PANEL, STRIP
from tgi_server.model.linear import PackedLinear, frozen


class NativeLinear(PackedLinear):
    """Keeps the weight at its own precision, in the order in which our kernel reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs = len(weight)
        if padding := -self._outputs % STRIP:
            weight = functional.pad(weight, (0, 0, 0, padding))
        self.panels = frozen(weight.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous())
        self.bias = None if bias is None else frozen(bias.float().contiguous())

    def multiply(self, inputs: Tensor) -> Tensor:
        return torch.ops.tgi_cpu.linear.default(inputs, self.panels, self.bias, self._outputs)

    def unpack(self) -> Tensor:
        return self.panels.transpose(1, 2).flatten(0, 1)[: self._outputs]


class OneDnnLinear(PackedLinear):
    """torch's own packed form, in float32: its 16-bit kernels are slow without hardware for them."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), None)
        self.bias = None if bias is None else frozen(bias.float())

    def multiply(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")

    def unpack(self) -> Tensor:
        return self.packed.to_dense()
