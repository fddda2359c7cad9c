"""Gaudi's FP8 linear layer and KV cache. Their operators are looked up only when they run."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.attention.cache_codecs import Encoded, ScaledCodec, absmax_scales
from tgi_server.layers.linear import RepackedLinear, frozen
from tgi_server.platforms.hpu.spec import card_generation

# Gaudi 2 reserves E4M3's top exponent for infinity and NaN, although torch uses the same dtype for both
# cards.
_E4M3_MAX = {"GAUDI2": 240.0, "GAUDI3": 448.0}


def has_fp8(card_name: str) -> bool:
    return card_generation(card_name) in _E4M3_MAX


def max_fp8_value(card_name: str, dtype: torch.dtype) -> float:
    """Returns the largest finite value of an FP8 dtype on this card."""
    return _E4M3_MAX[card_generation(card_name)] if dtype == torch.float8_e4m3fn else torch.finfo(dtype).max


FP8 = torch.float8_e4m3fn


def quantize_rows(rows: Tensor, max_value: float, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns FP8 values, and the scales that dequantize them: the static `scale`, or one for each row."""
    if scale is None:
        scale = absmax_scales(rows, max_value)
    else:
        bound = (scale * max_value).to(rows.dtype)
        rows = torch.minimum(torch.maximum(rows, -bound), bound)
    return torch.ops.hpu.cast_to_fp8_v2(rows, scale.reciprocal(), False, False, FP8)[0], scale


class Fp8Linear(RepackedLinear):
    """An FP8 linear layer with a scale for each output channel.

    Its inputs have a static scale or one for each token, so other tokens cannot affect a token's result.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        max_input: float | None,
        input_scale: Tensor | None = None,
    ) -> None:
        """`max_input` is the largest FP8 value that an input is given, or None for unquantized inputs."""
        super().__init__()
        self.codes, self.scales = frozen(codes), frozen(scales)
        self.bias, self.input_scale = (None if each is None else frozen(each) for each in (bias, input_scale))
        self.input_dtype, self.max_input = dtype, max_input

    def multiply(self, inputs: Tensor) -> Tensor:
        if self.max_input is None:
            return functional.linear(inputs, self.unpack().to(inputs.dtype), self.bias)
        quantized, scales = quantize_rows(
            inputs.reshape(-1, inputs.shape[-1]), self.max_input, self.input_scale
        )
        # Despite their names, the operator's two `scale_inv` arguments take the scales themselves.
        outputs = torch.ops.hpu.fp8_gemm_v2(
            quantized, False, self.codes, True, None, inputs.dtype, scales, self.scales, self.bias, False
        )
        return outputs.view(*inputs.shape[:-1], -1)

    def unpack(self) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(self.codes, None, torch.float32) * self.scales[:, None]


class Fp8Codec(ScaledCodec):
    """Stores the KV cache in FP8. With `multiplies`, decode's products read it without a conversion."""

    def __init__(self, dtype: torch.dtype, max_value: float, multiplies: bool) -> None:
        super().__init__(dtype)
        self._largest, self._multiplies = max_value, multiplies

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype

    def encode_query(self, query: Tensor) -> Encoded:
        return Encoded(*quantize_rows(query, self._largest)) if self._multiplies else Encoded(query)

    def scores(self, queries: Encoded, keys: Encoded, dtype: torch.dtype) -> Tensor:
        if queries.scales is None or keys.scales is None:
            return super().scores(queries, keys, dtype)
        return _product(queries.codes, keys.codes, True, dtype).float() * queries.scales * keys.scales.mT

    def weighted_sum(self, weights: Tensor, values: Encoded, dtype: torch.dtype) -> Tensor:
        if not self._multiplies or values.scales is None:
            return super().weighted_sum(weights, values, dtype)
        # The sum runs over the tokens, so their scales go into the weights.
        codes, scales = quantize_rows(weights * values.scales.mT, self._largest)
        return (_product(codes, values.codes, False, dtype) * scales).to(dtype)

    def _round(self, values: Tensor) -> Tensor:
        return torch.ops.hpu.cast_to_fp8_v2(values, None, False, False, self._dtype)[0]

    def _values(self, codes: Tensor) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(codes, None, torch.float32)


def _product(left: Tensor, right: Tensor, transposes_right: bool, dtype: torch.dtype) -> Tensor:
    return torch.ops.hpu.fp8_gemm_v2(
        left, False, right, transposes_right, None, dtype, None, None, None, False
    )
