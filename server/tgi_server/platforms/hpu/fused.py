"""Calls Gaudi's fused operators, in the tensor layouts that they are known to accept.

These operators take only positional arguments.
"""

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from tgi_patches.patch import FusedOperators
from tgi_server.platforms.hpu.experts import fused_experts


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


OPERATORS = FusedOperators(rms_norm=_rms_norm, rotate=_rotate, experts=fused_experts)
