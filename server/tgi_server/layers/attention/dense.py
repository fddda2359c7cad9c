"""Attention over whole tensors of keys and values, for prefill, training and calibration."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class DenseAttention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, in_float32: bool
    ) -> Tensor:
        """Attends under an additive mask, or causally if there is none.

        The tensors are [1, heads, tokens, head_dim]. With `in_float32`, no score is rounded to 16 bits.
        """


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, in_float32: bool = False
) -> Tensor:
    """Attends with torch's operator, whose scores are always in float32."""
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def matmul_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    in_float32: bool = False,
    softcap: float | None = None,
) -> Tensor:
    """Attends with plain products. It holds every score at once, but needs no fused operator."""
    tokens, kv_heads = query.shape[2], key.shape[1]
    if mask is None:
        mask = query.new_full((1, 1, tokens, tokens), -torch.inf).triu(1)
    if in_float32:
        query, key = query.float(), key.float()
    grouped = (query * scale).reshape(kv_heads, -1, query.shape[3])
    scores = capped(grouped @ key.squeeze(0).transpose(1, 2), softcap).unflatten(1, (-1, tokens)) + mask
    weights = scores.float().softmax(-1).to(value.dtype).flatten(1, 2)
    return (weights @ value.squeeze(0)).view(query.shape)


def with_softcap(attention: DenseAttention, softcap: float | None) -> DenseAttention:
    """Returns an attention that applies the soft cap, which no fused operator does."""
    return attention if softcap is None else partial(matmul_attention, softcap=softcap)
