"""The forms of the card's fused operator for experts. Each gives every token only its own experts."""

import torch
from torch import nn
from torch.nn import functional

from habana_frameworks.torch import _fp8, _runtime
from habana_frameworks.torch._library import define

_ACTIVATIONS = {"silu": functional.silu, "relu": functional.relu, "gelu": nn.GELU("tanh")}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP8 = torch.float8_e4m3fn


def _route(hidden, expert_ids, weights, first, last, count, run_expert):
    assert (hidden.dim(), last - first + 1) == (2, count)
    total = torch.zeros_like(hidden)
    for index in range(count):
        rows, places = (expert_ids == first + index).nonzero().T
        total[rows] += run_expert(index, hidden[rows]) * weights[rows, places, None]
    return total


def _gated(projected, activation):
    gate, up = projected.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def plain(hidden, expert_ids, weights, w12, w3, is_permuted, activation, first, last):
    assert expert_ids.dtype == torch.int64
    assert all(each.dtype == hidden.dtype and each.is_contiguous() for each in w12 + w3)
    assert weights.dtype == hidden.dtype

    def run(index, rows):
        up, down = (each[index].T if is_permuted else each[index] for each in (w12, w3))
        return _gated(rows @ up, activation) @ down

    return _route(hidden, expert_ids, weights, first, last, len(w12), run)


def fp8(hidden, expert_ids, weights, w12, w3, scale, inner_scales, scales12, scales3, is_permuted, *settings):
    """Without `inner_scales`, each token's intermediate values are taken to get a scale of their own."""
    assert (hidden.dtype, expert_ids.dtype, weights.dtype) == (_FP8, torch.int64, torch.bfloat16)
    assert is_permuted
    assert scale.shape == ((1,) if inner_scales else (len(hidden), 1))
    activation, first, last = settings

    def run(index, rows):
        inner = _gated(rows @ _fp8.values(w12[index]).T * scales12[index], activation).float()
        peaks = inner.abs().amax(-1, keepdim=True).clamp(min=1e-20)
        inner_scale = inner_scales[index] if inner_scales else peaks / _fp8.largest(_FP8)
        codes = _fp8.cast_to(inner, 1 / inner_scale, dtype=_FP8)[0]
        return _fp8.values(codes) @ _fp8.values(w3[index]).T * scales3[index] * inner_scale

    return _route(_fp8.values(hidden) * scale, expert_ids, weights, first, last, len(w12), run).bfloat16()


def _from_mxfp4(codes, exponents, block_size):
    assert codes.dtype == exponents.dtype == torch.uint8
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float64)
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    return values * (exponents.double() - 127).exp2().repeat_interleave(block_size, 1)


def mxfp4(hidden, expert_ids, weights, w12, w3, bias12, bias3, scales12, scales3, **settings):
    """Computes gpt-oss's experts. The rows of `w12` are the gate's and the up projection's in turns."""
    assert _runtime.is_lazy() or _runtime.is_in_recipe(), "the operator has no eager form"
    assert (hidden.dtype, expert_ids.dtype, weights.dtype) == (torch.bfloat16, torch.int32, torch.bfloat16)
    assert (settings["permuted_weights"], settings["is_fp4"]) == (True, True)
    size, alpha, limit = (settings[name] for name in ("block_size", "alpha", "limit"))

    def run(index, rows):
        projected = rows @ _from_mxfp4(w12[index], scales12[index], size).T + bias12[index]
        gate, up = projected[:, ::2].clamp(max=limit), projected[:, 1::2].clamp(-limit, limit)
        inner = gate * (alpha * gate).sigmoid() * (up + 1)
        return inner @ _from_mxfp4(w3[index], scales3[index], size).T + bias3[index]

    first, last = settings["experts_min"], settings["experts_max"]
    return _route(hidden.double(), expert_ids, weights, first, last, len(w12), run).bfloat16()


def _in_bfloat16(hidden, *_, **__):
    return hidden.new_empty(hidden.shape, dtype=torch.bfloat16)


_START = (
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3, "
)
_SCALES = "Tensor[] d_scale_w12, Tensor[] d_scale_w3, "
_END = "bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
define(
    "mixture_of_experts.fused_weights",
    _START + _END,
    plain,
    lambda hidden, *_: hidden.new_empty(hidden.shape),
)
define(
    "mixture_of_experts.fp8_fused_weights",
    f"{_START}Tensor d_scale_hidden_states, Tensor[] d_scale_intermediate_hidden_states, {_SCALES}{_END}",
    fp8,
    _in_bfloat16,
)
define(
    "mixture_of_experts.fp8_fused_weights_dynamic",
    f"{_START}Tensor d_scale_hidden_states, {_SCALES}{_END}",
    lambda *args: fp8(*args[:6], None, *args[6:]),
    _in_bfloat16,
)
define(
    "mixture_of_experts.bias_mxfp4_fused_weights",
    f"{_START}Tensor[] w12_bias, Tensor[] w3_bias, {_SCALES}*, int block_size, bool permuted_weights, "
    "int experts_min, int experts_max, bool is_fp4, float alpha, float limit) -> Tensor",
    mxfp4,
    _in_bfloat16,
)
