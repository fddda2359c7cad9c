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

from tgi_server.layers.attention.backend import AttentionMetadata, CacheCodec, LayerCache
from tgi_server.layers.attention.token_layout import TokenLayout, enumerate_runs, padded
from tgi_server.planner.buckets import Bucket, BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import KVCacheSpec

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

# (query, key, value, additive mask, scale) -> output. Tensors are [1, heads, tokens, head_dim].
MaskedAttention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_NO_TOKEN_OWNER, _NO_BLOCK_OWNER = -1, -2
# Finite, so that a block with nothing visible gets no weight instead of a NaN.
_MASKED = -1e30


class _Prefill(NamedTuple):
    slot_mapping: Tensor  # [tokens]
    block_ids: Tensor | None  # [blocks]
    mask: Tensor  # [1, 1, tokens, context + tokens]
    softcap: float | None


class _Decode(NamedTuple):
    slot_mapping: Tensor  # [rows]
    block_ids: Tensor  # [blocks]
    owners: Tensor  # [blocks]; padding names row 0, and has no part in `mapping`
    mapping: Tensor  # [rows, blocks]: 1 where the row owns the block
    is_masked: Tensor  # [blocks, 1, 1, block_size]: true where the owner may not look
    softcap: float | None


def _capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def torch_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None = None
) -> Tensor:
    """Attends with plain products. It holds every score at once, but needs no fused operator."""
    tokens, kv_heads = query.shape[2], key.shape[1]
    grouped = (query * scale).reshape(kv_heads, -1, query.shape[3])
    scores = _capped(grouped @ key.squeeze(0).transpose(1, 2), softcap).unflatten(1, (-1, tokens)) + mask
    weights = scores.float().softmax(-1).to(value.dtype).flatten(1, 2)
    return (weights @ value.squeeze(0)).view(query.shape)


def with_softcap(attention: MaskedAttention, softcap: float | None) -> MaskedAttention:
    """Returns an attention that applies the soft cap, which no fused operator does."""
    return attention if softcap is None else partial(matmul_attention, softcap=softcap)


class FlatAttention:
    """The backend of Gaudi, CUDA and XLA. A step gathers the blocks that it lists, as one flat list."""

    def __init__(
        self,
        limits: Limits,
        dtype: torch.dtype,
        masked_attention: MaskedAttention = torch_attention,
        codec: CacheCodec | None = None,
    ) -> None:
        self._block_size = limits.block_size
        self._spare_block = limits.num_kv_blocks
        self._dtype = dtype
        self._masked_attention = masked_attention
        self._codec = codec or CacheCodec()

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        width = group.head_dim + self._codec.extra_columns
        size = ((self._spare_block + 1) * self._block_size, group.kv_heads, width)
        dtype = self._codec.stored_dtype(dtype)
        return LayerCache(*(torch.zeros(size, dtype=dtype, device=device) for _ in range(2)))

    def metadata_sizes(self, bucket: Bucket) -> dict[str, int]:
        tokens, blocks = bucket.tokens, bucket.blocks
        # The slot mapping is sent as blocks and offsets, since a slot's number may not be exact in float32.
        sizes = {"token_blocks": tokens, "token_offsets": tokens, "token_owners": tokens}
        if blocks:
            sizes.update(block_ids=blocks, block_owners=blocks, block_starts=blocks, context_ends=blocks)
        return sizes

    def build_metadata(
        self, bucket: Bucket, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        size, tokens, blocks = self._block_size, bucket.tokens, bucket.blocks
        token_indices, offsets = np.divmod(layout.positions, size)
        token_blocks = block_table[layout.table_starts[layout.owners] + token_indices]
        token_offsets = np.arange(tokens, dtype=np.int32) % size
        token_offsets[: len(offsets)] = offsets
        # A decode row reads its own token back from the cache. A prefill has its own tokens at hand.
        ends = layout.starts + (bucket.kind == "decode")
        owners, indices = enumerate_runs(-(-ends // size))
        return {
            "token_blocks": padded(token_blocks, tokens, self._spare_block),
            "token_offsets": token_offsets,
            "token_owners": padded(layout.owners, tokens, _NO_TOKEN_OWNER),
            "block_ids": padded(
                block_table[layout.table_starts[owners] + indices], blocks, self._spare_block
            ),
            "block_owners": padded(owners, blocks, _NO_BLOCK_OWNER),
            "block_starts": padded(indices * size, blocks, 0),
            "context_ends": padded(ends[owners], blocks, 1),
        }

    def prepare(
        self, kind: BucketKind, metadata: AttentionMetadata, positions: Tensor, group: KVCacheSpec
    ) -> _Prefill | _Decode:
        device, token_owners = positions.device, metadata["token_owners"]
        slot_mapping = (metadata["token_blocks"] * self._block_size + metadata["token_offsets"]).long()
        if "block_ids" not in metadata:  # a prefill without context, in which no tensor may be empty
            return _Prefill(
                slot_mapping, None, self._mask(token_owners, positions, [], [], group), group.softcap
            )
        block_ids, owners, ends = metadata["block_ids"], metadata["block_owners"], metadata["context_ends"]
        key_positions = metadata["block_starts"][:, None] + torch.arange(self._block_size, device=device)
        is_masked = key_positions >= ends[:, None]
        if kind == "prefill":
            key_owners = torch.where(is_masked, _NO_BLOCK_OWNER, owners[:, None]).flatten()
            mask = self._mask(token_owners, positions, [key_owners], [key_positions.flatten()], group)
            return _Prefill(slot_mapping, block_ids, mask, group.softcap)
        if group.window is not None:
            is_masked = is_masked | (key_positions < ends[:, None] - group.window)
        mapping = (torch.arange(len(positions), device=device)[:, None] == owners).float()
        owners, is_masked = owners.clamp(min=0).long(), is_masked[:, None, None, :]
        return _Decode(slot_mapping, block_ids, owners, mapping, is_masked, group.softcap)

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
        key, value = self._codec.cast(key, cache.keys.dtype), self._codec.cast(value, cache.values.dtype)
        is_finite = (key.float() + value.float()).sum((1, 2), keepdim=True).isfinite()
        key, value = (self._codec.encode(torch.where(is_finite, tensor, 0)) for tensor in (key, value))
        cache.keys.index_copy_(0, prepared.slot_mapping, key)
        cache.values.index_copy_(0, prepared.slot_mapping, value)
        if isinstance(prepared, _Decode):
            output = self._decode(cache, prepared, query, scale)
        else:
            output = self._prefill(cache, prepared, query, key, value, scale)
        return torch.where(is_finite, output, torch.nan)

    def _gather(self, stored: Tensor, block_ids: Tensor) -> Tensor:
        """Copies blocks out of the cache, as [blocks, block_size, kv_heads, head_dim]."""
        blocks = stored.unflatten(0, (-1, self._block_size)).index_select(0, block_ids)
        return self._codec.decode(blocks, self._dtype)

    def _prefill(
        self, cache: LayerCache, prepared: _Prefill, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        # They are used as they were stored, so that it does not matter where a prompt is chunked.
        key, value = self._codec.decode(key, self._dtype), self._codec.decode(value, self._dtype)
        if prepared.block_ids is not None:
            key = torch.cat([self._gather(cache.keys, prepared.block_ids).flatten(0, 1), key])
            value = torch.cat([self._gather(cache.values, prepared.block_ids).flatten(0, 1), value])
        query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
        attention = with_softcap(self._masked_attention, prepared.softcap)
        return attention(query, key, value, prepared.mask, scale).squeeze(0).transpose(0, 1)

    def _decode(self, cache: LayerCache, prepared: _Decode, query: Tensor, scale: float) -> Tensor:
        """Takes a softmax within each block, rescales it to its row's largest score, and sums by row."""
        rows, heads, head_dim = query.shape
        keys, values = (self._gather(stored, prepared.block_ids).transpose(1, 2) for stored in cache)
        queries = (query * scale).index_select(0, prepared.owners).unflatten(1, (keys.shape[1], -1))
        scores = _capped((queries @ keys.transpose(2, 3)).float(), prepared.softcap)
        scores = scores.masked_fill(prepared.is_masked, _MASKED)
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        mass = weights.sum(-1).flatten(1)
        partial = (weights.to(self._dtype) @ values).flatten(1, 2)

        # Padding entries look only at the spare block, and must not raise row 0's peak.
        listed = prepared.mapping.sum(0)[:, None] > 0
        is_finite = mass.isfinite()
        counts = is_finite & listed
        peak = torch.where(counts, peak.flatten(1), _MASKED)
        row_peak = peak.new_full((rows, heads), _MASKED).index_reduce(0, prepared.owners, peak, "amax")
        rescale = torch.where(counts, (peak - row_peak.index_select(0, prepared.owners)).exp(), 0)
        row_mass = prepared.mapping @ torch.where(counts, rescale * mass, 0)
        share = rescale / row_mass.index_select(0, prepared.owners).clamp(min=1)
        partial = torch.where(counts[..., None], partial * share[..., None].to(self._dtype), 0)
        output = (prepared.mapping.to(self._dtype) @ partial.flatten(1)).view(rows, heads, head_dim)
        return torch.where((prepared.mapping @ (~is_finite).float())[..., None] > 0, torch.nan, output)
