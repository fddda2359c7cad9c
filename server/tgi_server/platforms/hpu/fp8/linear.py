"""FP8 linear layers that need no calibration."""

from functools import partial

import torch
from habana_frameworks.torch import core, hpu
from torch import Tensor

from tgi_server.layers.linear import PackedLinear, frozen
from tgi_server.layers.quantizer import Packer, Quantizer
from tgi_server.platforms.hpu.fp8.formats import largest_value

_FP8 = torch.float8_e4m3fn
# Keeps the scale of a row of zeros, and its reciprocal, finite.
_SMALLEST_PEAK = 1e-20


def _quantize_rows(rows: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """The codes, and for each row the scale that they must be multiplied by."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp(min=_SMALLEST_PEAK) / largest
    return torch.ops.hpu.cast_to_fp8_v2(rows, scales.reciprocal(), False, False, _FP8)[0], scales


class Fp8Linear(PackedLinear):
    """Each token has its own scale, so that its neighbours in a step cannot change its result."""

    def __init__(self, weight: Tensor, bias: Tensor | None, largest: float) -> None:
        super().__init__()
        codes, scales = _quantize_rows(weight, largest)
        self.weight = frozen(codes)
        self.scales = frozen(scales.flatten().clone())
        self.bias = None if bias is None else frozen(bias)
        self._largest = largest

    def multiply(self, inputs: Tensor) -> Tensor:
        codes, scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]), self._largest)
        # Despite their names, the operator's two `scale_inv` arguments take the scales themselves.
        outputs = torch.ops.hpu.fp8_gemm_v2(
            codes, False, self.weight, True, None, inputs.dtype, scales, self.scales, self.bias, False
        )
        return outputs.view(*inputs.shape[:-1], -1)

    def unpack(self) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(self.weight, None, torch.float32) * self.scales[:, None]


class DynamicQuantizer(Quantizer):
    def __init__(self, linears: tuple[str, ...], card_name: str) -> None:
        self._linears = frozenset(linears)
        self._largest = largest_value(card_name, _FP8)

    def packer(self, names: tuple[str, ...]) -> Packer | None:
        return partial(_pack, self._largest) if self._linears.issuperset(names) else None


def _pack(largest: float, weight: Tensor, bias: Tensor | None) -> PackedLinear:
    layer = Fp8Linear(weight.to("hpu"), None if bias is None else bias.to("hpu"), largest)
    # Lazy mode would put the cast off, and hold every 16-bit weight until the first step.
    core.mark_step()
    hpu.synchronize()
    return layer
