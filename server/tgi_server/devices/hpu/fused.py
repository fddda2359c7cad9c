"""Gaudi's fused operators, in the layouts that they are known to take. Arguments must be positional."""

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from tgi_patches.patch import FusedOperators


def attention(
    recompute: bool, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    # The mask is already causal. The exact softmax, since the fast one costs some families accuracy.
    dropout, is_causal, softmax_mode = 0.0, False, "None"
    return FusedSDPA.apply(query, key, value, mask, dropout, is_causal, scale, softmax_mode, recompute)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows = hidden.reshape(1, -1, hidden.shape[-1]).to(weight.dtype)
    return FusedRMSNorm.apply(rows, weight, epsilon).view(hidden.shape).to(hidden.dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if heads.requires_grad:  # the fused form has no backward
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin
    return apply_rotary_pos_emb(heads, cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE)


OPERATORS = FusedOperators(rms_norm=_rms_norm, rotate=_rotate)
