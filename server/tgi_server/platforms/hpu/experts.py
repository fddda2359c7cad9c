"""Runs a block's experts through the form of Gaudi's fused operator that suits their weights.

Each form is called by its own name, since a search among them reads tensors on the host.
"""

from typing import Any

import torch
from torch import Tensor

from tgi_patches.patch import Gate
from tgi_server.layers.linear import PlainLinear
from tgi_server.layers.quantization.dequantizing import DequantizingLinear
from tgi_server.planner.specs import MXFP4_GROUP_SIZE
from tgi_server.platforms.hpu.fp8.operators import Fp8Linear, quantize_rows
from tgi_server.platforms.hpu.linear_methods import Int4Linear, Mxfp4Linear

_ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu_pytorch_tanh": "gelu"}


def fused_experts(
    layers: list[tuple[Any, Any]], hidden: Tensor, expert_ids: Tensor, weights: Tensor, gate: Gate, first: int
) -> Tensor | None:
    """Returns None if no form supports these layers, as when one has a LoRA adapter or needs a gradient."""
    ups, downs = [getattr(layer, "whole", None) for layer, _ in layers], [layer for _, layer in layers]
    kind, last = type(downs[0]), first + len(layers) - 1
    every: list[Any] = ups + downs
    if hidden.requires_grad or any(type(layer) is not kind for layer in every):
        return None
    if kind is Mxfp4Linear:
        return _mxfp4(ups, downs, hidden, expert_ids, weights, gate, first)
    if kind not in (PlainLinear, Fp8Linear, Int4Linear, DequantizingLinear):
        return None
    if gate.name not in _ACTIVATIONS or any(layer.bias is not None for layer in every):
        return None
    settings = kind is not Int4Linear, _ACTIVATIONS[gate.name], first, last
    if kind is Fp8Linear and downs[0].max_input is not None:
        return _fp8(ups, downs, hidden, expert_ids, weights, settings)
    # The first setting says whether these are [outputs, inputs].
    plain = [(layer.convert() if kind is Int4Linear else layer.unpack()).to(hidden.dtype) for layer in every]
    routing = expert_ids.long(), weights.to(hidden.dtype)
    return torch.ops.hpu.mixture_of_experts.fused_weights(
        hidden, *routing, plain[: len(ups)], plain[len(ups) :], *settings
    )


def _fp8(
    ups: list[Any],
    downs: list[Any],
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    settings: tuple[Any, ...],
) -> Tensor:
    is_static = all(layer.input_scale is not None for layer in ups + downs)
    # All the experts read one copy of the hidden states, which therefore takes the largest of their scales.
    static_scale = (
        torch.cat([layer.input_scale for layer in ups]).amax(0, keepdim=True) if is_static else None
    )
    codes, scale = quantize_rows(hidden, downs[0].max_input, static_scale)
    operators = torch.ops.hpu.mixture_of_experts
    return (operators.fp8_fused_weights if is_static else operators.fp8_fused_weights_dynamic)(
        *(codes, expert_ids.long(), weights.bfloat16()),
        *([layer.codes for layer in ups], [layer.codes for layer in downs], scale),
        *([[layer.input_scale for layer in downs]] if is_static else []),
        *([layer.scales for layer in ups], [layer.scales for layer in downs], *settings),
    ).to(hidden.dtype)


def _mxfp4(
    ups: list[Any],
    downs: list[Any],
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate: Gate,
    first: int,
) -> Tensor | None:
    if not (downs[0].is_lazy or torch.compiler.is_compiling()):  # the operator has no eager form
        return None
    return torch.ops.hpu.mixture_of_experts.bias_mxfp4_fused_weights(
        *(hidden.bfloat16(), expert_ids.int(), weights.bfloat16()),
        *([layer.codes for layer in ups], [layer.codes for layer in downs]),
        *([layer.bias.bfloat16() for layer in ups], [layer.bias.bfloat16() for layer in downs]),
        *([layer.scales for layer in ups], [layer.scales for layer in downs]),
        block_size=MXFP4_GROUP_SIZE,
        permuted_weights=True,
        experts_min=first,
        experts_max=first + len(downs) - 1,
        is_fp4=True,
        alpha=gate.alpha,
        limit=gate.limit,
    ).to(hidden.dtype)
