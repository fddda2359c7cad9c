"""The card's FP8 operators, with the bridge's schemas. Casts saturate where this card's range ends."""

import warnings

import torch

from habana_frameworks import CARD
from habana_frameworks.torch._library import define

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WIDE = (torch.bfloat16, torch.float32)


def largest(dtype):
    name = CARD.get("name", "GAUDI2")
    assert name != "GAUDI", "the first Gaudi has no FP8"
    return 240 if (name, dtype) == ("GAUDI2", torch.float8_e4m3fn) else torch.finfo(dtype).max


def values(codes):
    """Gaudi 2 reads E4M3's top exponent as infinity or NaN."""
    assert codes.dtype in _FP8
    return torch.where(codes.double().abs() > largest(codes.dtype), torch.nan, codes.double())


def _scaled(tensor, scale):
    return tensor.float() if scale is None else tensor.float() * scale


def cast_to(input, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    assert input.dtype in _WIDE
    assert dtype in _FP8
    assert not stochastic_rounding, "an answer would not repeat"
    assert not is_amax
    codes = _scaled(input, scale).clamp(-largest(dtype), largest(dtype)).to(dtype)
    return codes.contiguous(), input.new_empty(0, dtype=torch.float32)


def cast_from(input, scale, out_dtype, scale_shape=None):
    assert input.dtype in _FP8
    assert out_dtype in _WIDE
    return _scaled(values(input), scale).to(out_dtype).contiguous()


def gemm(a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False):
    assert a.dtype == b.dtype
    assert a.dtype in _FP8
    assert out_dtype in _WIDE
    assert d is None
    assert not accumulate
    assert bias is None or bias.dtype == out_dtype
    # In float64 the sums are exact, so no row's result depends on how many rows there are.
    product = (values(a).mT if trans_a else values(a)) @ (values(b).mT if trans_b else values(b))
    product = _scaled(_scaled(product, a_scale), b_scale)
    return (product if bias is None else product + bias).to(out_dtype)


for _overload, _scale, _default in (("", "Tensor?", "=None"), (".scalar", "float", "")):
    define(
        f"cast_to_fp8_v2{_overload}",
        f"(Tensor input, {_scale} scale{_default}, bool stochastic_rounding=False, bool is_amax=False, "
        "ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
        cast_to,
    )
    define(
        f"cast_from_fp8{_overload}",
        f"(Tensor input, {_scale} scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
        cast_from,
    )
    define(
        f"fp8_gemm_v2{_overload}",
        "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
        f"{_scale} A_scale_inv{_default}, {_scale} B_scale_inv{_default}, Tensor? bias=None, "
        "bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
        gemm,
    )


_stock_index_copy = torch.library.get_kernel("aten::index_copy_", "CPU")


def _index_copy(keys, target, dim, index, source):
    """The card copies FP8 rows. torch's CPU kernel does not, but moves the same bytes as integers."""
    if target.dtype in _FP8:
        assert source.dtype == target.dtype
        _stock_index_copy.call_boxed(keys, target.view(torch.uint8), dim, index, source.view(torch.uint8))
        return target
    return _stock_index_copy.call_boxed(keys, target, dim, index, source)


_aten = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is overridden
    _aten.impl("index_copy_", _index_copy, "CPU", with_keyset=True)
