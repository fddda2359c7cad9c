"""The FP8 operators that need no calibration: dynamically scaled linear layers, and the KV cache codec."""

from functools import partial

import torch
from habana_frameworks.torch import core, hpu
from torch import Tensor

from tgi_server.layers.attention.cache_codecs import SaturatingCodec
from tgi_server.layers.linear import PackedLinear, Packer, Quantizer, frozen
from tgi_server.platforms.hpu.spec import card_generation

# Gaudi 2 reserves E4M3's top exponent for infinity and NaN, although torch uses the same dtype for both
# cards.
_E4M3_MAX = {"GAUDI2": 240.0, "GAUDI3": 448.0}


def has_fp8(card_name: str) -> bool:
    return card_generation(card_name) in _E4M3_MAX


def max_fp8_value(card_name: str, dtype: torch.dtype) -> float:
    """Returns the largest finite value of an FP8 dtype on this card."""
    return _E4M3_MAX[card_generation(card_name)] if dtype == torch.float8_e4m3fn else torch.finfo(dtype).max


_FP8 = torch.float8_e4m3fn
# This floor keeps the reciprocal of an all-zero row's scale finite.
_MIN_ABSMAX = 1e-20


def _quantize_rows(rows: Tensor, max_value: float) -> tuple[Tensor, Tensor]:
    """Quantizes each row to FP8. Returns the FP8 values, and the scales that dequantize them."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp(min=_MIN_ABSMAX) / max_value
    return torch.ops.hpu.cast_to_fp8_v2(rows, scales.reciprocal(), False, False, _FP8)[0], scales


class Fp8Linear(PackedLinear):
    """An FP8 linear layer with a scale for each output channel and a dynamic scale for each token.

    Because each token has its own scale, other tokens in the batch cannot affect its result.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, max_value: float) -> None:
        super().__init__()
        quantized, scales = _quantize_rows(weight, max_value)
        self.weight = frozen(quantized)
        self.scales = frozen(scales.flatten().clone())
        self.bias = None if bias is None else frozen(bias)
        self._max_value = max_value

    def multiply(self, inputs: Tensor) -> Tensor:
        quantized, scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]), self._max_value)
        # Despite their names, the operator's two `scale_inv` arguments take the scales themselves.
        outputs = torch.ops.hpu.fp8_gemm_v2(
            quantized, False, self.weight, True, None, inputs.dtype, scales, self.scales, self.bias, False
        )
        return outputs.view(*inputs.shape[:-1], -1)

    def unpack(self) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(self.weight, None, torch.float32) * self.scales[:, None]


class DynamicQuantizer(Quantizer):
    """Quantizes the named linear layers to FP8 as they load, for `--quantize fp8`."""

    def __init__(self, linears: tuple[str, ...], card_name: str) -> None:
        self._linears = frozenset(linears)
        self._max_value = max_fp8_value(card_name, _FP8)

    def packer(self, names: tuple[str, ...]) -> Packer | None:
        return partial(_pack, self._max_value) if self._linears.issuperset(names) else None


def _pack(max_value: float, weight: Tensor, bias: Tensor | None) -> PackedLinear:
    layer = Fp8Linear(weight.to("hpu"), None if bias is None else bias.to("hpu"), max_value)
    # Otherwise lazy mode would defer the cast, and keep every 16-bit weight in memory until the first step.
    core.mark_step()
    hpu.synchronize()
    return layer


class Fp8Codec(SaturatingCodec):
    """Stores the KV cache in FP8.

    Values are not scaled, because a scale fitted to some tokens would make other tokens depend on them.
    """

    def __init__(self, dtype: torch.dtype, max_value: float) -> None:
        self._dtype = dtype
        self._max_value = max_value

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype

    def encode(self, tensor: Tensor) -> Tensor:
        bounded = tensor.clamp(-self._max_value, self._max_value)
        return torch.ops.hpu.cast_to_fp8_v2(bounded, None, False, False, self._dtype)[0]

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(stored, None, dtype)
