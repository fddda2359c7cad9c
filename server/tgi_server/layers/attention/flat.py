"""Paged attention from ordinary operators, on static shapes: the form that needs no custom kernel.

Masks and sums multiply by zero, which does not remove a NaN. So none is let into the cache or across
rows: it is replaced by zero, and put back in the output of the token that it came from.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tgi_server.engine.step import Step
from tgi_server.layers.attention.backend import CacheCodec, LayerCache
from tgi_server.layers.attention.token_layout import TokenLayout, enumerate_runs
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import KVCacheSpec

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

# (query, key, value, additive mask, scale) -> output. Tensors are [1, heads, tokens, head_dim].
MaskedAttention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_NO_TOKEN_OWNER, _NO_BLOCK_OWNER = -1, -2
# Finite, so that a block with nothing visible gets no weight instead of a NaN.
_MASKED = -1e30


class _Prefill(NamedTuple):
    write_slots: Tensor  # [tokens]
    block_ids: Tensor | None  # [blocks]
    mask: Tensor  # [1, 1, tokens, context + tokens]
    softcap: float | None


class _Decode(NamedTuple):
    write_slots: Tensor  # [rows]
    block_ids: Tensor  # [blocks]
    owners: Tensor  # [blocks]; padding names row 0, and has no part in `mapping`
    mapping: Tensor  # [rows, blocks]: 1 where the row owns the block
    hidden: Tensor  # [blocks, 1, 1, block_size]: true where the owner may not look
    softcap: float | None


def _capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def torch_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None = None
) -> Tensor:
    """Holds every score at once, but needs no fused operator."""
    tokens, kv_heads = query.shape[2], key.shape[1]
    grouped = (query * scale).reshape(kv_heads, -1, query.shape[3])
    scores = _capped(grouped @ key.squeeze(0).transpose(1, 2), softcap).unflatten(1, (-1, tokens)) + mask
    weights = scores.float().softmax(-1).to(value.dtype).flatten(1, 2)
    return (weights @ value.squeeze(0)).view(query.shape)


def with_softcap(attention: MaskedAttention, softcap: float | None) -> MaskedAttention:
    """No fused operator caps its scores."""
    return attention if softcap is None else partial(matmul_attention, softcap=softcap)


class FlatAttention:
    def __init__(
        self,
        limits: Limits,
        dtype: torch.dtype,
        masked_attention: MaskedAttention = torch_attention,
        codec: CacheCodec | None = None,
    ) -> None:
        self._block_size = limits.block_size
        self._spare_block = limits.pool_blocks
        self._dtype = dtype
        self._masked_attention = masked_attention
        self._codec = codec or CacheCodec()

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        width = group.head_dim + self._codec.extra_columns
        size = ((self._spare_block + 1) * self._block_size, group.kv_heads, width)
        dtype = self._codec.stored_dtype(dtype)
        return LayerCache(*(torch.zeros(size, dtype=dtype, device=device) for _ in range(2)))

    def describe(self, step: Step, layout: TokenLayout) -> NDArray[np.int32]:
        """Per token: its block, place and owner. Per block: its id, owner, first position and the end."""
        size, shape = self._block_size, step.bucket
        tokens = np.empty((3, shape.tokens), np.int32)
        tokens[0], tokens[1], tokens[2] = self._spare_block, np.arange(shape.tokens) % size, _NO_TOKEN_OWNER
        indices, places = np.divmod(layout.positions, size)
        written = layout.tables[layout.table_starts[layout.owners] + indices]
        tokens[:, : len(places)] = written, places, layout.owners
        # A decode row reads its own token back from the cache; a prefill has its own at hand.
        ends = layout.starts + (shape.kind == "decode")
        owners, indices = enumerate_runs(-(-ends // size))
        blocks = np.empty((4, shape.blocks), np.int32)
        blocks[:] = [[self._spare_block], [_NO_BLOCK_OWNER], [0], [1]]
        listed = layout.tables[layout.table_starts[owners] + indices]
        blocks[:, : len(owners)] = listed, owners, indices * size, ends[owners]
        return np.concatenate([tokens.ravel(), blocks.ravel()])

    def prepare(
        self,
        kind: BucketKind,
        tokens: int,
        blocks: int,
        description: Tensor,
        positions: Tensor,
        group: KVCacheSpec,
    ) -> _Prefill | _Decode:
        device = description.device
        written, places, token_owners = description[: 3 * tokens].view(3, tokens).unbind()
        write_slots = written * self._block_size + places
        if not blocks:  # kept apart, so that no tensor is empty
            mask = self._mask(token_owners, positions, [], [], group)
            return _Prefill(write_slots.long(), None, mask, group.softcap)
        block_ids, owners, firsts, ends = description[3 * tokens :].view(4, blocks).unbind()
        key_positions = firsts[:, None] + torch.arange(self._block_size, device=device)
        unwritten = key_positions >= ends[:, None]
        if kind == "prefill":
            key_owners = torch.where(unwritten, _NO_BLOCK_OWNER, owners[:, None])
            mask = self._mask(
                token_owners, positions, [key_owners.flatten()], [key_positions.flatten()], group
            )
            return _Prefill(write_slots.long(), block_ids, mask, group.softcap)
        if group.window is not None:
            unwritten = unwritten | (key_positions < ends[:, None] - group.window)
        mapping = (torch.arange(tokens, device=device)[:, None] == owners).float()
        hidden = unwritten[:, None, None, :]
        return _Decode(
            write_slots.long(), block_ids, owners.clamp(min=0).long(), mapping, hidden, group.softcap
        )

    def _mask(
        self,
        owners: Tensor,
        positions: Tensor,
        context_owners: list[Tensor],
        context_positions: list[Tensor],
        group: KVCacheSpec,
    ) -> Tensor:
        distance = positions[:, None] - torch.cat([*context_positions, positions])
        visible = (owners[:, None] == torch.cat([*context_owners, owners])) & (distance >= 0)
        if group.window is not None:
            visible = visible & (distance < group.window)
        return torch.zeros_like(visible, dtype=self._dtype).masked_fill(~visible, -torch.inf)[None, None]

    def attend(
        self,
        cache: LayerCache,
        prepared: _Prefill | _Decode,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        key, value = self._codec.narrow(key, cache.keys.dtype), self._codec.narrow(value, cache.values.dtype)
        sound = (key.float() + value.float()).sum((1, 2), keepdim=True).isfinite()
        key, value = (self._codec.encode(torch.where(sound, tensor, 0)) for tensor in (key, value))
        cache.keys.index_copy_(0, prepared.write_slots, key)
        cache.values.index_copy_(0, prepared.write_slots, value)
        if isinstance(prepared, _Decode):
            output = self._decode(cache, prepared, query, scale)
        else:
            output = self._prefill(cache, prepared, query, key, value, scale)
        return torch.where(sound, output, torch.nan)

    def _gather(self, stored: Tensor, block_ids: Tensor) -> Tensor:
        """[blocks, block_size, kv_heads, head_dim]"""
        blocks = stored.unflatten(0, (-1, self._block_size)).index_select(0, block_ids)
        return self._codec.decode(blocks, self._dtype)

    def _prefill(
        self, cache: LayerCache, prepared: _Prefill, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        # As they were stored, so that it does not matter where a prompt is cut into chunks.
        key, value = self._codec.decode(key, self._dtype), self._codec.decode(value, self._dtype)
        if prepared.block_ids is not None:
            key = torch.cat([self._gather(cache.keys, prepared.block_ids).flatten(0, 1), key])
            value = torch.cat([self._gather(cache.values, prepared.block_ids).flatten(0, 1), value])
        query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
        attention = with_softcap(self._masked_attention, prepared.softcap)
        return attention(query, key, value, prepared.mask, scale).squeeze(0).transpose(0, 1)

    def _decode(self, cache: LayerCache, prepared: _Decode, query: Tensor, scale: float) -> Tensor:
        """A softmax within each block, then rescaled to its owner's largest score and summed by owner."""
        rows, heads, head_dim = query.shape
        keys, values = (self._gather(stored, prepared.block_ids).transpose(1, 2) for stored in cache)
        queries = (query * scale).index_select(0, prepared.owners).unflatten(1, (keys.shape[1], -1))
        scores = _capped((queries @ keys.transpose(2, 3)).float(), prepared.softcap)
        scores = scores.masked_fill(prepared.hidden, _MASKED)
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        mass = weights.sum(-1).flatten(1)
        partial = (weights.to(self._dtype) @ values).flatten(1, 2)

        # Padding entries look only at the spare block, and must not raise row 0's peak.
        listed = prepared.mapping.sum(0)[:, None] > 0
        sound = mass.isfinite()
        counts = sound & listed
        peak = torch.where(counts, peak.flatten(1), _MASKED)
        row_peak = peak.new_full((rows, heads), _MASKED).index_reduce(0, prepared.owners, peak, "amax")
        rescale = torch.where(counts, (peak - row_peak.index_select(0, prepared.owners)).exp(), 0)
        row_mass = prepared.mapping @ torch.where(counts, rescale * mass, 0)
        share = rescale / row_mass.index_select(0, prepared.owners).clamp(min=1)
        partial = torch.where(counts[..., None], partial * share[..., None].to(self._dtype), 0)
        output = (prepared.mapping.to(self._dtype) @ partial.flatten(1)).view(rows, heads, head_dim)
        return torch.where((prepared.mapping @ (~sound).float())[..., None] > 0, torch.nan, output)
