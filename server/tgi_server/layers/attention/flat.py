"""Paged attention from ordinary operators, on static shapes: the form that needs no custom kernel.

Masks and sums multiply by zero, which does not remove a NaN. So none is let into the cache or across
rows: it is replaced by zero, and put back in the output of the token that it came from.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.layers.attention.backend import AttentionMetadata, CacheCodec, LayerCache
from tgi_server.layers.attention.dense import DenseAttention, capped, torch_attention, with_softcap
from tgi_server.layers.attention.token_layout import Ints, TokenLayout, padded
from tgi_server.planner.attention_shapes import block_list, query_tiles
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec, KVCacheSpec

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

_NO_TOKEN_OWNER, _NO_BLOCK_OWNER = -1, -2
# Finite, so that a block with nothing visible gets no weight instead of a NaN.
_MASKED = -1e30


class _Prefill(NamedTuple):
    cache_rows: Tensor  # [tokens x kv_heads]: where the new keys and values go
    nan: Tensor  # Gaudi would run an operator with a NaN scalar outside the layer's graph
    head_blocks: Tensor | None  # [kv_heads x blocks]: the context to gather, one head after another
    masks: tuple[Tensor, ...]  # [1, 1, queries, keys] for each tile; none if attention is plainly causal
    softcap: float | None
    in_float32: bool


class _Decode(NamedTuple):
    cache_rows: Tensor
    nan: Tensor
    block_ids: Tensor  # [gathered blocks], which follow the sliced ones in the next three
    owners: Tensor  # [blocks]; padding names row 0, and has no part in `mapping`
    mapping: Tensor  # [rows, blocks]: 1 where the row owns the block
    is_masked: Tensor  # [blocks, 1, 1, block_size]: true where the owner may not look
    softcap: float | None
    in_float32: bool


class FlatAttention:
    """The backend of Gaudi, CUDA and XLA, in which a step reads the blocks of all its requests as one list.

    A layer's cache is [blocks, kv_heads, block_size, head_dim], so that a slice of it is an operand of
    decode's products. It is stored with the first three axes joined, so that a write needs no view.
    """

    def __init__(
        self,
        limits: Limits,
        device: DeviceSpec,
        dense_attention: DenseAttention = torch_attention,
        codec: CacheCodec | None = None,
    ) -> None:
        self._limits = limits
        self._block_size = limits.block_size
        self._dtype: torch.dtype = getattr(torch, device.activation_dtype)
        self._keeps_scores = device.prefill_keeps_scores
        self._dense_attention = dense_attention
        self._codec = codec or CacheCodec()

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        rows = self._limits.cache_blocks(group) * group.kv_heads * self._block_size
        size, dtype = (rows, group.head_dim + self._codec.extra_columns), self._codec.stored_dtype(dtype)
        return LayerCache(*(torch.zeros(size, dtype=dtype, device=device) for _ in range(2)))

    def metadata_sizes(self, bucket: Bucket, group: KVCacheSpec) -> dict[str, int]:
        tokens, (sliced, gathered) = bucket.tokens, block_list(bucket, group, self._limits)
        # A token's place is sent as a block and an offset, since one number may not be exact in float32.
        sizes = {"token_blocks": tokens, "token_offsets": tokens, "token_owners": tokens}
        if gathered:
            blocks = sliced + gathered
            sizes.update(block_ids=gathered, block_owners=blocks, block_starts=blocks, context_ends=blocks)
        return sizes

    def build_metadata(
        self, bucket: Bucket, group: KVCacheSpec, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        size, tokens, spare_block = self._block_size, bucket.tokens, self._limits.pool_blocks(group)
        token_indices, offsets = np.divmod(layout.positions, size)
        token_blocks = block_table[layout.table_starts[layout.owners] + token_indices]
        token_offsets = np.arange(tokens, dtype=np.int32) % size
        token_offsets[: len(offsets)] = offsets

        sliced, gathered = block_list(bucket, group, self._limits)
        owners, indices = layout.visible_blocks(bucket.kind, group.window, size)
        block_ids = block_table[layout.table_starts[owners] + indices]
        entries, is_gathered = _list_entries(block_ids, sliced)

        def listed(values: Ints, padding: int) -> NDArray[np.int32]:
            array = np.full(sliced + gathered, padding, np.int32)
            array[entries] = values
            return array

        return {
            "token_blocks": padded(token_blocks, tokens, spare_block),
            "token_offsets": token_offsets,
            "token_owners": padded(layout.owners, tokens, _NO_TOKEN_OWNER),
            "block_ids": padded(block_ids[is_gathered], gathered, spare_block),
            "block_owners": listed(owners, _NO_BLOCK_OWNER),
            "block_starts": listed(indices * size, 0),
            "context_ends": listed(layout.context_ends(bucket.kind)[owners], 0),
        }

    def prepare(
        self, bucket: Bucket, group: KVCacheSpec, metadata: AttentionMetadata, positions: Tensor
    ) -> _Prefill | _Decode:
        device, size = positions.device, self._block_size
        heads = torch.arange(group.kv_heads, device=device)
        token_heads = metadata["token_blocks"][:, None] * group.kv_heads + heads
        cache_rows = (token_heads * size + metadata["token_offsets"][:, None]).flatten()
        nan = torch.full((1, 1, 1), torch.nan, dtype=self._dtype, device=device)
        options, block_ids = (group.softcap, group.float32_scores), metadata.get("block_ids")
        key_owners, key_positions, head_blocks = metadata["token_owners"], positions, None
        if block_ids is not None:  # a prefill without context has none, as no tensor may be empty
            owners, ends = metadata["block_owners"], metadata["context_ends"][:, None]
            cached_positions = metadata["block_starts"][:, None] + torch.arange(size, device=device)
            is_masked = cached_positions >= ends
            if bucket.kind == "decode":
                if group.window is not None:
                    is_masked = is_masked | (cached_positions < ends - group.window)
                mapping = (torch.arange(len(positions), device=device)[:, None] == owners).float()
                owners, is_masked = owners.clamp(min=0).long(), is_masked[:, None, None, :]
                return _Decode(cache_rows, nan, block_ids, owners, mapping, is_masked, *options)
            head_blocks = (block_ids * group.kv_heads + heads[:, None]).flatten()
            cached_owners = torch.where(is_masked, _NO_BLOCK_OWNER, owners[:, None])
            key_owners = torch.cat([cached_owners.flatten(), key_owners])
            key_positions = torch.cat([cached_positions.flatten(), key_positions])
        tiles = query_tiles(bucket, group, self._limits, self._keeps_scores)
        masks = [
            self._mask(key_owners[:keys], key_positions[:keys], queries, group.window)
            for queries, keys in ([] if tiles.is_causal else tiles.planes)
        ]
        return _Prefill(cache_rows, nan, head_blocks, tuple(masks), *options)

    def _mask(self, owners: Tensor, positions: Tensor, queries: int, window: int | None) -> Tensor:
        """Returns the mask under which the last `queries` of these keys attend to all of them."""
        query_positions = positions[-queries:, None]
        is_hidden = (owners[-queries:, None] != owners) | (positions > query_positions)
        if window is not None:
            is_hidden = is_hidden | (positions <= query_positions - window)
        return torch.zeros_like(is_hidden, dtype=self._dtype).masked_fill(is_hidden, -torch.inf)[None, None]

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
        cache.keys.index_copy_(0, prepared.cache_rows, key.flatten(0, 1))
        cache.values.index_copy_(0, prepared.cache_rows, value.flatten(0, 1))
        keys, values = (stored.unflatten(0, (-1, key.shape[1], self._block_size)) for stored in cache)
        if isinstance(prepared, _Decode):
            output = self._decode(prepared, query, keys, values, scale)
        else:
            key, value = (
                self._after_context(prepared, keys, key),
                self._after_context(prepared, values, value),
            )
            output = self._prefill(prepared, query.transpose(0, 1)[None], key, value, scale)
        return torch.where(is_finite, output, prepared.nan)

    def _after_context(self, prepared: _Prefill, blocks: Tensor, new: Tensor) -> Tensor:
        """Returns the cached keys or values and then the new ones, as [1, kv_heads, tokens, head_dim]."""
        # The new ones are used as they were stored, so that it does not matter where a prompt is chunked.
        joined = new.transpose(0, 1)
        if prepared.head_blocks is not None:
            context = blocks.flatten(0, 1).index_select(0, prepared.head_blocks)
            joined = torch.cat([context.view(len(joined), -1, joined.shape[2]), joined], 1)
        return self._codec.decode(joined, self._dtype)[None]

    def _prefill(self, prepared: _Prefill, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        attention = with_softcap(self._dense_attention, prepared.softcap)
        if len(prepared.masks) <= 1:
            mask = prepared.masks[0] if prepared.masks else None
            return attention(query, key, value, mask, scale, prepared.in_float32).squeeze(0).transpose(0, 1)
        outputs, start = [], 0
        for mask in prepared.masks:
            end, keys = start + mask.shape[2], mask.shape[3]
            tile = query[:, :, start:end], key[:, :, :keys], value[:, :, :keys]
            outputs.append(attention(*tile, mask, scale, prepared.in_float32).squeeze(0).transpose(0, 1))
            start = end
        return torch.cat(outputs)

    def _decode(self, prepared: _Decode, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Takes a softmax within each block, rescales it to its row's largest score, and sums by row."""
        (rows, heads, head_dim), block_ids = query.shape, prepared.block_ids
        sliced = len(prepared.owners) - len(block_ids)
        query = (query.float() if prepared.in_float32 else query) * scale
        gathered = keys.index_select(0, block_ids), values.index_select(0, block_ids)
        peak, mass, partial = self._attend_blocks(prepared, slice(sliced, None), query, *gathered)
        if sliced:
            first = self._attend_blocks(prepared, slice(sliced), query, keys[:sliced], values[:sliced])
            peak, mass, partial = (torch.cat(pair) for pair in zip(first, (peak, mass, partial), strict=True))

        # A padding entry may be another request's block, and must not count for row 0.
        listed = prepared.mapping.sum(0)[:, None] > 0
        is_finite = mass.isfinite()
        counts = is_finite & listed
        peak = torch.where(counts, peak, _MASKED)
        row_peak = peak.new_full((rows, heads), _MASKED).index_reduce(0, prepared.owners, peak, "amax")
        rescale = torch.where(counts, (peak - row_peak.index_select(0, prepared.owners)).exp(), 0)
        row_mass = prepared.mapping @ torch.where(counts, rescale * mass, 0)
        share = rescale / row_mass.index_select(0, prepared.owners).clamp(min=1)
        partial = torch.where(counts[..., None], partial * share[..., None].to(self._dtype), 0)
        output = (prepared.mapping.to(self._dtype) @ partial.flatten(1)).view(rows, heads, head_dim)
        return torch.where((prepared.mapping @ (~is_finite).float())[..., None] > 0, prepared.nan, output)

    def _attend_blocks(
        self, prepared: _Decode, part: slice, query: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each block's and head's largest score, sum of weights, and weighted sum of values."""
        keys, values = (self._codec.decode(stored, self._dtype) for stored in (keys, values))
        queries = query.index_select(0, prepared.owners[part]).unflatten(1, (keys.shape[1], -1))
        scores = capped((queries @ keys.to(query.dtype).transpose(2, 3)).float(), prepared.softcap)
        scores = scores.masked_fill(prepared.is_masked[part], _MASKED)
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        partial = weights.to(self._dtype) @ values
        return peak.flatten(1), weights.sum(-1).flatten(1), partial.flatten(1, 2)


def _list_entries(block_ids: NDArray[np.int32], sliced: int) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns each block's entry in the flat list, and whether it is gathered.

    A block within the slice has its own place there, which only one of the rows that share it can take.
    """
    inside, readers = np.flatnonzero(block_ids < sliced), np.full(sliced, -1)
    readers[block_ids[inside]] = inside
    is_gathered = np.ones(len(block_ids), bool)
    is_gathered[readers[readers >= 0]] = False
    return np.where(is_gathered, sliced + is_gathered.cumsum() - 1, block_ids), is_gathered
