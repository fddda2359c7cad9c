"""The CPU's packed linear layers."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.linear import PackedLinear, frozen
from tgi_server.layers.quantizer import Packer, Quantizer
from tgi_server.platforms.cpu import operators
from tgi_server.platforms.cpu.native import PANEL, STRIP

_PANELS_AT_ONCE = 32


class NativeLinear(PackedLinear):
    """Keeps the weight at its own size, in the order in which our kernel reads it.

    bfloat16 is kept as float16, which widens in fewer instructions, times a power of two for each output.
    That is exact for every value within 2**31 of its output's largest.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs, scales = len(weight), None
        if weight.dtype == torch.bfloat16:
            scales = torch.exp2((_peaks(weight).frexp().exponent - 15).clamp(min=-126).float())
            weight = _converted(weight, scales, torch.float16, lambda rows: rows)
        self.panels, self.scales, self.bias = _panels(weight), _by_output(scales), _by_output(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return operators.linear(inputs, self.panels, self.scales, self.bias, self._outputs)

    def unpack(self) -> Tensor:
        weight = self.panels.transpose(1, 2).flatten(0, 1)
        return (weight if self.scales is None else weight * self.scales[:, None])[: self._outputs]

    def multiply_back(self, gradient: Tensor) -> Tensor:
        """A few panels at a time, which are widened within the cache."""
        rows = gradient.reshape(-1, self._outputs)
        rows = rows if self.scales is None else rows * self.scales[: self._outputs]
        total = rows.new_zeros(len(rows), self.panels.shape[1])
        widened = rows.new_empty(self.panels.shape[1], _PANELS_AT_ONCE, PANEL)
        for panels, part in zip(
            self.panels.split(_PANELS_AT_ONCE), rows.split(_PANELS_AT_ONCE * PANEL, 1), strict=True
        ):
            widened[:, : len(panels)] = panels.transpose(0, 1)
            total.addmm_(part, widened.flatten(1)[:, : part.shape[1]].T)
        return total.view(*gradient.shape[:-1], -1)


class Int8Linear(PackedLinear):
    """One scale for each output. Inputs keep 16 bits and are scaled by row, so neighbours cannot matter."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs, self._inputs = weight.shape
        scales = (_peaks(weight) / 127).clamp(min=1e-30)
        codes = functional.pad(_converted(weight, scales, torch.int8, torch.round), (0, self._inputs % 2))
        self.panels = frozen(_panels(codes.view(torch.int16)).view(torch.int8))
        self.scales, self.bias = _by_output(scales), _by_output(bias)

    def multiply(self, inputs: Tensor) -> Tensor:
        return operators.linear(inputs, self.panels, self.scales, self.bias, self._outputs)

    def unpack(self) -> Tensor:
        assert self.scales is not None
        codes = self.panels.unflatten(2, (PANEL, 2)).transpose(1, 2).reshape(len(self.scales), -1)
        return (codes * self.scales[:, None])[: self._outputs, : self._inputs]


class Int8Quantizer(Quantizer):
    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def packer(self, names: tuple[str, ...]) -> Packer | None:
        return Int8Linear if self._names.issuperset(names) else None


def _peaks(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax(1), -weight.amin(1)).float()


def _converted(weight: Tensor, scales: Tensor, dtype: torch.dtype, fit: Callable[[Tensor], Tensor]) -> Tensor:
    """In pieces, as a float32 copy of the head would be the peak of the whole run."""
    codes = torch.empty(weight.shape, dtype=dtype)
    for rows, own_codes, own_scales in zip(
        *(each.split(128) for each in (weight, codes, scales)), strict=True
    ):
        own_codes.copy_(fit(rows / own_scales[:, None]))
    return codes


def _panels(weight: Tensor) -> Tensor:
    """In whole strips, and with no copy but the result."""
    outputs, inputs = weight.shape
    panels = weight.new_zeros((outputs + -outputs % STRIP) // PANEL, inputs, PANEL)
    rows, (whole, rest) = panels.transpose(1, 2), divmod(outputs, PANEL)
    rows[:whole] = weight[: whole * PANEL].unflatten(0, (whole, PANEL))
    if rest:
        rows[whole, :rest] = weight[whole * PANEL :]
    return frozen(panels)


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
