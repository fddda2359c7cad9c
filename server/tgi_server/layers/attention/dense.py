"""Attention over whole tensors of keys and values, for prefill, training and calibration."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.attention.backend import LayerWeights
from tgi_server.planner.attention_shapes import SINK_COLUMNS
from tgi_server.planner.specs import KVCacheSpec


class DenseAttention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, in_float32: bool
    ) -> Tensor:
        """Attends under an additive mask, or causally if there is none.

        The tensors are [1, heads, tokens, head_dim]. With `in_float32`, no score is rounded to 16 bits.
        """


def additive_mask(
    group: KVCacheSpec, is_hidden: Tensor, queries: Tensor, keys: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns [1, 1, queries, keys], given the tokens' positions.

    With ALiBi, a visible pair holds minus its distance, which each layer multiplies by its heads' slopes.
    """
    visible = (
        (keys - queries[:, None]).to(dtype) if group.has_alibi else torch.zeros_like(is_hidden, dtype=dtype)
    )
    return visible.masked_fill(is_hidden, -torch.inf)[None, None]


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
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends with plain products. It holds every score at once, but needs no fused operator."""
    tokens, kv_heads = query.shape[2], key.shape[1]
    if mask is None:
        mask = query.new_full((1, 1, tokens, tokens), -torch.inf).triu(1)
    elif mask.shape[1] > 1:
        mask = mask.squeeze(0).unflatten(0, (kv_heads, -1))
    if in_float32:
        query, key = query.float(), key.float()
    grouped = (query * scale).reshape(kv_heads, -1, query.shape[3])
    scores = capped(grouped @ key.squeeze(0).transpose(1, 2), softcap).unflatten(1, (-1, tokens)) + mask
    if sinks is None:
        weights = scores.float().softmax(-1)
    else:
        column = sinks.float().view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores.float(), column], -1).softmax(-1)[..., :-1]
    return (weights.to(value.dtype).flatten(1, 2) @ value.squeeze(0)).view(query.shape)


def with_score_changes(
    attention: DenseAttention, softcap: float | None, weights: LayerWeights
) -> DenseAttention:
    """Returns an attention that applies the soft cap, the sinks and ALiBi, which no fused operator does."""
    if softcap is not None or attention is matmul_attention:
        attention = partial(matmul_attention, softcap=softcap, sinks=weights.sinks)
    elif weights.sinks is not None:
        attention = partial(_attend_with_sink_key, attention, weights.sinks)
    slopes = weights.alibi_slopes
    return attention if slopes is None else partial(_attend_with_alibi, attention, slopes)


def _attend_with_alibi(
    attention: DenseAttention,
    slopes: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *options: Any,
) -> Tensor:
    return attention(query, key, value, (mask.float() * slopes[:, None, None]).to(mask.dtype), *options)


def _attend_with_sink_key(
    attention: DenseAttention,
    sinks: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    in_float32: bool,
) -> Tensor:
    """Attends to one more key, which comes first, has a value of zero, and scores each head's sink.

    The sinks are extra columns of the queries. That key has ones there, and every other key has zeros.
    """
    tokens, head_dim = query.shape[2:]
    exact = sinks.float()[:, None, None] / scale
    rounded = exact.to(query.dtype)
    columns = torch.cat([rounded, (exact - rounded).to(query.dtype)], -1)
    columns = functional.pad(columns, (0, SINK_COLUMNS - 2)).expand(1, -1, tokens, -1)
    query = torch.cat([query, columns], -1)
    sink_key = functional.pad(key.new_ones(1, key.shape[1], 1, SINK_COLUMNS), (head_dim, 0))
    key = torch.cat([sink_key, functional.pad(key, (0, SINK_COLUMNS))], 2)
    value = functional.pad(value, (0, SINK_COLUMNS, 1, 0))
    if mask is None:  # the causal form needs a query for each key
        query = functional.pad(query, (0, 0, 1, 0))
    else:
        mask = functional.pad(mask, (1, 0))
    return attention(query, key, value, mask, scale, in_float32)[:, :, -tokens:, :head_dim]
