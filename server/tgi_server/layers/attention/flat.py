"""Paged attention from ordinary operators, on static shapes: the form that needs no custom kernel.

Masks and sums multiply by zero, which does not remove a NaN. So none is let into the cache or across
rows: it is replaced by zero, and put back in the output of the token that it came from.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.layers.attention import latent
from tgi_server.layers.attention.backend import (
    NO_WEIGHTS,
    AttentionMetadata,
    LayerCache,
    LayerWeights,
)
from tgi_server.layers.attention.cache_codecs import SCALE_DTYPE, CacheCodec, Encoded
from tgi_server.layers.attention.dense import (
    DenseAttention,
    additive_mask,
    torch_attention,
    with_score_changes,
)
from tgi_server.layers.attention.flat_decode import Decode, SharedBlocks, decode
from tgi_server.layers.attention.token_layout import Ints, TokenLayout, padded, shared_columns
from tgi_server.planner.attention_shapes import block_list, query_tiles
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec, KVCacheSpec

_NO_TOKEN_OWNER, _NO_BLOCK_OWNER = -1, -2


class _Prefill(NamedTuple):
    cache_rows: Tensor  # [tokens x kv_heads]: where the new keys and values go
    nan: Tensor  # Gaudi would run an operator with a NaN scalar outside the layer's graph
    head_blocks: Tensor | None  # [kv_heads x blocks]: the context to gather, one head after another
    masks: tuple[Tensor, ...]  # [1, 1, queries, keys] for each tile; none if attention is plainly causal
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
        dtype, count = self._codec.stored_dtype(dtype), 1 if group.latent else 2
        keys, *values = (
            torch.zeros((rows, group.head_dim), dtype=dtype, device=device) for _ in range(count)
        )
        scales = (
            torch.zeros((rows, count), dtype=SCALE_DTYPE, device=device) if self._codec.has_scales else None
        )
        return LayerCache(keys, next(iter(values), None), scales)

    def up_projection(self, key_weight: Tensor, value_weight: Tensor) -> latent.UpProjection:
        key, value = (each.to(self._dtype, copy=True).contiguous() for each in (key_weight, value_weight))
        return latent.UpProjection(key, value, value.shape[1])

    def metadata_sizes(self, bucket: Bucket, group: KVCacheSpec) -> dict[str, int]:
        tokens, (sliced, gathered, shared) = bucket.tokens, block_list(bucket, group, self._limits)
        # A token's place is sent as a block and an offset, since one number may not be exact in float32.
        sizes = {"token_blocks": tokens, "token_offsets": tokens, "token_owners": tokens}
        if group.lookahead and bucket.kind == "prefill":
            sizes.update(last_visible=tokens)
        if gathered:
            blocks = sliced + gathered
            sizes.update(block_ids=gathered, block_owners=blocks, block_starts=blocks, context_ends=blocks)
        if bucket.drafts:
            sizes.update(owner_rows=sliced + gathered)
        if shared:
            sizes.update(shared_ids=shared, shared_starts=shared, is_reader=tokens * shared)
        return sizes

    def build_metadata(
        self, bucket: Bucket, group: KVCacheSpec, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        size, tokens, spare_block = self._block_size, bucket.tokens, self._limits.pool_blocks(group)
        token_indices, offsets = np.divmod(layout.positions, size)
        token_blocks = block_table[layout.table_starts[layout.owners] + token_indices]
        token_offsets = np.arange(tokens, dtype=np.int32) % size
        token_offsets[: len(offsets)] = offsets

        sliced, gathered, shared = block_list(bucket, group, self._limits)
        owners, indices = layout.visible_blocks(bucket.kind, group, size)
        block_ids, arrays = block_table[layout.table_starts[owners] + indices], {}
        if shared:
            is_listed = (columns := shared_columns(block_ids, shared)) < 0
            is_reader, (ids, starts) = np.zeros((tokens, shared), np.int32), np.zeros((2, shared), np.int32)
            readers, columns = owners[~is_listed], columns[~is_listed]
            is_reader[readers, columns] = 1
            is_reader[: len(layout.owners)] = is_reader[layout.owners]
            ids[columns], starts[columns] = block_ids[~is_listed], indices[~is_listed] * size
            arrays = {"shared_ids": ids, "shared_starts": starts, "is_reader": is_reader.ravel()}
            owners, indices, block_ids = owners[is_listed], indices[is_listed], block_ids[is_listed]
        entries, is_gathered = _list_entries(block_ids, sliced)

        def listed(values: Ints, padding: int) -> NDArray[np.int32]:
            array = np.full(sliced + gathered, padding, np.int32)
            array[entries] = values
            return array

        if bucket.drafts:  # a block's owner is then the last of its request's rows
            arrays["owner_rows"] = listed(layout.lengths[owners], 0)
        owner_ids = layout.lengths.cumsum()[owners] - 1 if bucket.drafts else owners
        return arrays | {
            "token_blocks": padded(token_blocks, tokens, spare_block),
            "token_offsets": token_offsets,
            "last_visible": padded(layout.last_visible, tokens, 0),
            "token_owners": padded(layout.owners, tokens, _NO_TOKEN_OWNER),
            "block_ids": padded(block_ids[is_gathered], gathered, spare_block),
            "block_owners": listed(owner_ids, _NO_BLOCK_OWNER),
            "block_starts": listed(indices * size, 0),
            "context_ends": listed(layout.context_ends(bucket.kind)[owners], 0),
        }

    def prepare(
        self, bucket: Bucket, group: KVCacheSpec, metadata: AttentionMetadata, positions: Tensor
    ) -> _Prefill | Decode:
        heads = torch.arange(group.kv_heads, device=positions.device)
        token_heads = metadata["token_blocks"][:, None] * group.kv_heads + heads
        cache_rows = (token_heads * self._block_size + metadata["token_offsets"][:, None]).flatten()
        nan = torch.full((1, 1, 1), torch.nan, dtype=self._dtype, device=positions.device)
        options = group.softcap, group.float32_scores
        if bucket.kind == "decode":
            shared = self._prepare_decode(group, metadata, positions, 1 + bucket.drafts)
            return Decode(cache_rows, nan, *shared, *options)
        key_owners, key_positions, head_blocks = metadata["token_owners"], positions, None
        if "block_ids" in metadata:  # a prefill without context has none, as no tensor may be empty
            head_blocks = _by_head(metadata["block_ids"], group)
            cached_positions = self._positions(metadata["block_starts"])
            is_masked = cached_positions >= metadata["context_ends"][:, None]
            cached_owners = torch.where(is_masked, _NO_BLOCK_OWNER, metadata["block_owners"][:, None])
            key_owners = torch.cat([cached_owners.flatten(), key_owners])
            key_positions = torch.cat([cached_positions.flatten(), key_positions])
        tiles = query_tiles(bucket, group, self._limits, self._keeps_scores)
        owners, last_visible = metadata["token_owners"], metadata.get("last_visible", positions)
        masks, start = [], 0
        for queries, keys in [] if tiles.is_causal else tiles.planes:
            rows, start = slice(start, start + queries), start + queries
            is_hidden = group.hides(key_positions[:keys], positions[rows, None], last_visible[rows, None])
            is_hidden = is_hidden | (owners[rows, None] != key_owners[:keys])
            masks.append(additive_mask(group, is_hidden, positions[rows], key_positions[:keys], self._dtype))
        return _Prefill(cache_rows, nan, head_blocks, tuple(masks), *options)

    def _prepare_decode(
        self, group: KVCacheSpec, metadata: AttentionMetadata, positions: Tensor, width: int
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, SharedBlocks | None]:
        rows, owners, shared = (
            torch.arange(len(positions), device=positions.device),
            metadata["block_owners"],
            None,
        )
        keys, queries = self._positions(metadata["block_starts"]), metadata["context_ends"][:, None] - 1
        if "owner_rows" in metadata:  # each block has a query for each of its owner's rows, the last first
            back = torch.arange(width, dtype=owners.dtype, device=owners.device)
            owners = torch.where(back < metadata["owner_rows"][:, None], owners[:, None] - back, -1).flatten()
            queries = (queries - back)[..., None].expand(-1, -1, group.heads // group.kv_heads).flatten(1)
        keys, queries = keys[:, None, None, :], queries[:, None, :, None]
        is_masked = group.hides(keys, queries)
        offsets = (keys - queries).float() if group.has_alibi else None
        if "shared_ids" in metadata:
            keys, queries = self._positions(metadata["shared_starts"]), positions[:, None, None]
            is_hidden = group.hides(keys, queries) | (metadata["is_reader"].view(len(rows), -1, 1) == 0)
            shared = SharedBlocks(
                _by_head(metadata["shared_ids"], group),
                is_hidden.flatten(1)[:, None],
                (keys - queries).float().flatten(1)[:, None] if group.has_alibi else None,
            )
            owners = torch.cat([owners, rows.int()])
        mapping = (rows[:, None] == owners).float()
        return metadata["block_ids"], is_masked, offsets, owners.clamp(min=0).long(), mapping, shared

    def _positions(self, block_starts: Tensor) -> Tensor:
        """Returns the position of each token of these blocks, as [blocks, block_size]."""
        return block_starts[:, None] + torch.arange(self._block_size, device=block_starts.device)

    def attend(
        self,
        cache: LayerCache,
        prepared: _Prefill | Decode,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        weights: LayerWeights = NO_WEIGHTS,
    ) -> Tensor:
        projection = weights.up_projection
        cast = [
            self._codec.cast(each, cache.keys.dtype)
            for each in (key, value)[: 1 if cache.values is None else 2]
        ]
        is_finite = (cast[0].float() + cast[-1].float()).sum((1, 2), keepdim=True).isfinite()
        new = [self._codec.encode(torch.where(is_finite, each, 0)) for each in cast]
        blocks = self._store(cache, prepared.cache_rows, new)
        if not isinstance(prepared, Decode):
            joined = [self._after_context(prepared, *pair) for pair in zip(blocks, new, strict=True)]
            # For many queries, expanding the latents costs less than products with their whole width.
            key, value = joined if projection is None else latent.expand(projection, joined[0][0, 0])
            output = self._prefill(prepared, query.transpose(0, 1)[None], key, value, scale, weights)
        elif projection is None:
            output = decode(prepared, query, blocks, scale, self._codec, weights)
        else:
            output = decode(prepared, latent.absorb(projection, query), blocks, scale, self._codec, weights)
            output = latent.project_output(projection, output)
        return torch.where(is_finite, output, prepared.nan)

    def _store(self, cache: LayerCache, cache_rows: Tensor, new: list[Encoded]) -> list[Encoded]:
        """Writes the new keys and values, and returns all as [blocks, kv_heads, block_size, head_dim]."""
        rows, scales = [each.codes for each in new], [each.scales for each in new if each.scales is not None]
        if scales:
            rows.append(torch.cat(scales, -1))
        for tensor, written in zip(cache.tensors(), rows, strict=True):
            tensor.index_copy_(0, cache_rows, written.flatten(0, 1))
        blocks = [tensor.unflatten(0, (-1, rows[0].shape[1], self._block_size)) for tensor in cache.tensors()]
        return [
            Encoded(blocks[index], blocks[-1][..., index : index + 1] if scales else None)
            for index in range(len(new))
        ]

    def _after_context(self, prepared: _Prefill, blocks: Encoded, new: Encoded) -> Tensor:
        """Returns the cached keys or values and then the new ones, as [1, kv_heads, tokens, head_dim]."""

        def join(cached: Tensor, own: Tensor) -> Tensor:
            own = own.transpose(0, 1)
            if prepared.head_blocks is None:
                return own
            context = cached.flatten(0, 1).index_select(0, prepared.head_blocks)
            return torch.cat([context.view(len(own), -1, own.shape[2]), own], 1)

        # The new ones are used as they were stored, so that it does not matter where a prompt is chunked.
        scales = None if blocks.scales is None or new.scales is None else join(blocks.scales, new.scales)
        return self._codec.decode(Encoded(join(blocks.codes, new.codes), scales), self._dtype)[None]

    def _prefill(
        self,
        prepared: _Prefill,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        weights: LayerWeights,
    ) -> Tensor:
        attention = with_score_changes(self._dense_attention, prepared.softcap, weights)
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


def _by_head(block_ids: Tensor, group: KVCacheSpec) -> Tensor:
    """Returns the indices of these blocks' heads, one head after another."""
    return (
        block_ids * group.kv_heads + torch.arange(group.kv_heads, device=block_ids.device)[:, None]
    ).flatten()


def _list_entries(block_ids: NDArray[np.int32], sliced: int) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns each block's entry in the flat list, and whether it is gathered.

    A block within the slice has its own place there, which only one of the rows that share it can take.
    """
    inside, readers = np.flatnonzero(block_ids < sliced), np.full(sliced, -1)
    readers[block_ids[inside]] = inside
    is_gathered = np.ones(len(block_ids), bool)
    is_gathered[readers[readers >= 0]] = False
    return np.where(is_gathered, sliced + is_gathered.cumsum() - 1, block_ids), is_gathered
