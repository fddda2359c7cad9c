"""The CPU's packed linear layers."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.devices.cpu import operators
from tgi_server.devices.cpu.native import PANEL, STRIP
from tgi_server.model.linear import PackedLinear, frozen


class NativeLinear(PackedLinear):
    """Keeps the weight at its own precision, in the order in which our kernel reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs = len(weight)
        self.panels = _panels(weight)
        self.bias = _by_output(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return operators.linear(inputs, self.panels, None, self.bias, self._outputs)

    def unpack(self) -> Tensor:
        return self.panels.transpose(1, 2).flatten(0, 1)[: self._outputs]


class Int8Linear(PackedLinear):
    """One scale for each output. Inputs keep 16 bits and are scaled by row, so neighbours cannot matter."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs, self._inputs = weight.shape
        codes = torch.zeros(self._outputs, self._inputs + self._inputs % 2, dtype=torch.int8)
        scales = torch.empty(self._outputs)
        # In pieces, as a float32 copy of the head would be the peak of the whole run.
        for rows, own_codes, own_scales in zip(*(t.split(256) for t in (weight, codes, scales)), strict=True):
            own_scales.copy_((rows.abs().amax(1).float() / 127).clamp(min=1e-30))
            own_codes[:, : self._inputs] = (rows / own_scales[:, None]).round()
        self.panels = frozen(_panels(codes.view(torch.int16)).view(torch.int8))
        self.scales, self.bias = _by_output(scales), _by_output(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return operators.linear(inputs, self.panels, self.scales, self.bias, self._outputs)

    def unpack(self) -> Tensor:
        assert self.scales is not None
        codes = self.panels.unflatten(2, (PANEL, 2)).transpose(1, 2).reshape(len(self.scales), -1)
        return (codes * self.scales[:, None])[: self._outputs, : self._inputs]


def _panels(weight: Tensor) -> Tensor:
    if padding := -len(weight) % STRIP:
        weight = functional.pad(weight, (0, 0, 0, padding))
    panels = weight.unflatten(0, (-1, PANEL)).transpose(1, 2)
    return frozen(panels.clone(memory_format=torch.contiguous_format))


def _by_output(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else frozen(functional.pad(vector.float(), (0, -len(vector) % STRIP)))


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
