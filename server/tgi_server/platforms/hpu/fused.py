"""Calls Gaudi's fused operators, in the tensor layouts that they are known to accept.

These operators take only positional arguments.
"""

from typing import Any

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from tgi_patches.patch import FusedOperators
from tgi_server.layers.linear import PlainLinear

_ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu_pytorch_tanh": "gelu"}


def attention(
    recompute: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    in_float32: bool,
) -> Tensor:
    """Computes attention with FusedSDPA. Padding comes last, so the causal form needs no valid lengths."""
    # "None" is a softmax in the inputs' precision. The "fast" one costs some families accuracy.
    softmax_mode = "fp32" if in_float32 and query.dtype == torch.bfloat16 else "None"
    dropout, is_causal = 0.0, mask is None
    return FusedSDPA.apply(query, key, value, mask, dropout, is_causal, scale, softmax_mode, recompute)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    dtype = weight.dtype if hidden.dtype == weight.dtype else torch.float32
    rows = hidden.reshape(1, -1, hidden.shape[-1]).to(dtype)
    return FusedRMSNorm.apply(rows, weight.to(dtype), epsilon).view(hidden.shape).to(hidden.dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if heads.requires_grad:  # the fused operator has no backward pass
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin
    return apply_rotary_pos_emb(heads, cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE)


def _experts(
    layers: list[tuple[Any, Any]],
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: str,
    first: int,
) -> Tensor | None:
    """Runs the fused mixture-of-experts operator, or returns None if it does not support these layers.

    It needs plain 16- or 32-bit weights: no bias, no FP8, no LoRA adapter and no gradient.
    """
    pairs = [(getattr(gate, "whole", None), down) for gate, down in layers]
    are_plain = all(type(layer) is PlainLinear and layer.bias is None for pair in pairs for layer in pair)
    if not are_plain or activation not in _ACTIVATIONS or hidden.requires_grad:
        return None
    gates_and_ups, downs = ([layer.weight for layer in side] for side in zip(*pairs, strict=True))
    routing, is_permuted, last = (expert_ids.long(), weights.to(hidden.dtype)), True, first + len(layers) - 1
    return torch.ops.hpu.mixture_of_experts(
        hidden, *routing, gates_and_ups, downs, is_permuted, _ACTIVATIONS[activation], first, last
    )


OPERATORS = FusedOperators(rms_norm=_rms_norm, rotate=_rotate, experts=_experts)
