"""A quantized weight on the host, in the one form that every checkpoint format is read into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.planner.specs import Element

E8M0_BIAS = 127  # an MXFP4 scale is stored as its exponent plus this


class QuantizedWeight(NamedTuple):
    """The weight of output o and input i is (value(codes[o, i]) - zeros[o, g]) * scales[o, g].

    There, g is groups[i]. An integer code is its own value, and a float's is that of its bits.
    """

    element: Element
    codes: Tensor  # [outputs, inputs], a byte each
    scales: Tensor  # [outputs, groups], in float32
    zeros: Tensor | None  # likewise, a byte each; only integers have them
    groups: Tensor  # [inputs]
    input_scale: float | None = None  # the checkpoint's static scale for FP8 inputs

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def group_size(self) -> int | None:
        """The size of the groups, or None unless they are in order and all have one size."""
        size, rest = divmod(len(self.groups), self.scales.shape[1])
        return None if rest or not torch.equal(self.groups, group_indices(len(self.groups), size)) else size

    def dequantize(self) -> Tensor:
        """Returns the weight in float32."""
        values = code_values(self.element, self.codes, torch.float32)
        if self.zeros is not None:
            values -= self.zeros.index_select(1, self.groups)
        return values.mul_(self.scales.index_select(1, self.groups))

    def select_outputs(self, select: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Returns the rows that `select` takes from a tensor's first axis."""
        zeros = None if self.zeros is None else select(self.zeros)
        return self._replace(codes=select(self.codes), scales=select(self.scales), zeros=zeros)

    def select_inputs(self, inputs: Tensor) -> "QuantizedWeight":
        """Returns these columns, with only the groups that they belong to."""
        used, groups = self.groups[inputs].unique(return_inverse=True)
        zeros = None if self.zeros is None else self.zeros[:, used]
        codes = self.codes.index_select(1, inputs)
        return self._replace(codes=codes, scales=self.scales[:, used], zeros=zeros, groups=groups)

    def joins(self, other: "QuantizedWeight") -> bool:
        """Returns whether one matrix can hold both. With act-order, their groups may differ."""
        return self.scales.shape[1] == other.scales.shape[1] and torch.equal(self.groups, other.groups)


def join_outputs(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stacks weights that read the same input. Of their input scales, the largest serves them all."""
    if len(weights) == 1:
        return weights[0]
    zeros = [each.zeros for each in weights if each.zeros is not None]
    return weights[0]._replace(
        codes=torch.cat([each.codes for each in weights]),
        scales=torch.cat([each.scales for each in weights]),
        zeros=torch.cat(zeros) if zeros else None,
        input_scale=max((each.input_scale for each in weights if each.input_scale), default=None),
    )


def group_indices(count: int, size: int) -> Tensor:
    """Returns the group of each of `count` inputs, for groups in order. A size below 1 means one group."""
    return torch.arange(count) // (size if size > 0 else count)


def code_values(element: Element, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what each code stands for, before its zero point and its scale. Every value is exact."""
    if element == "fp8":
        return codes.view(torch.float8_e4m3fn).to(dtype)
    if element != "fp4":
        return codes.to(dtype)
    # E2M1 has a sign, and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    index = (codes & 7).to(dtype)
    magnitude = (index + (index - 4).relu()) / 2 + (index - 6).relu()
    return torch.where(codes > 7, -magnitude, magnitude)


def e4m3_values(codes: Tensor) -> Tensor:
    """Returns the same as `code_values` in float32, for a device that cannot convert all of E4M3."""
    exponent, mantissa = (codes >> 3 & 15).float(), (codes & 7).float()
    magnitude = (mantissa + 8 * exponent.clamp(max=1)) * (exponent.clamp(min=1) - 10).exp2()
    return torch.where(codes > 127, -magnitude, magnitude)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs two 4-bit codes into each byte along the last axis, the first in the low bits."""
    codes = functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Unpacks bytes into a byte for each code along the last axis, lowest bits first."""
    if bits == 8:
        return packed
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def to_e8m0(scales: Tensor) -> Tensor:
    """Returns the byte of each MXFP4 scale, which is the exponent of its float32."""
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.float() - E8M0_BIAS).exp2()
