"""Paged attention through our kernel, which reads blocks where they lie and skips padding."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.layers.attention.backend import NO_WEIGHTS, AttentionMetadata, LayerCache, LayerWeights
from tgi_server.layers.attention.latent import UpProjection
from tgi_server.layers.attention.token_layout import TokenLayout, padded
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import CACHE_SCALE_BYTES, DeviceSpec, KVCacheSpec
from tgi_server.platforms.cpu import operators, pages
from tgi_server.platforms.cpu.native import DTYPE_CODES, PANEL

_PADDING = -1


class _Prepared(NamedTuple):
    block_table: Tensor
    table_starts: Tensor  # for each token, where its request's blocks begin in the table
    positions: Tensor  # [tokens, 2]: each token's own, and the last that it sees
    window: int  # 0 for none, like the next
    softcap: float
    is_chunked: bool
    fp8_code: int


def supports(group: KVCacheSpec) -> bool:
    latent = (group.latent.rank, group.latent.value_dim) if group.latent else ()
    return all(size % PANEL == 0 for size in (group.head_dim, *latent))


def live_tokens(prepared: _Prepared) -> int:
    return int(np.count_nonzero(prepared.table_starts.numpy() != _PADDING))


class NativeAttention:
    """The CPU's attention backend."""

    def __init__(self, limits: Limits, device: DeviceSpec) -> None:
        self._dtype, self._cache_dtype = getattr(torch, device.dtype), getattr(torch, device.cache_dtype)
        # FP8 values are stored as bytes, since few of torch's operators take an FP8 tensor.
        self._fp8_code = DTYPE_CODES[self._cache_dtype] * device.cache_dtype.startswith("float8")
        self._limits = limits

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        # Within a block, the kernel lays keys out in an order of its own.
        dtype = torch.uint8 if self._fp8_code else self._cache_dtype
        width = group.head_dim + CACHE_SCALE_BYTES * (dtype.itemsize == 1)
        size = (self._limits.cache_blocks(group), group.kv_heads, self._limits.block_size, width)
        return LayerCache(pages.zeros(size, dtype), None if group.latent else pages.zeros(size, dtype))

    def up_projection(self, key_weight: Tensor, value_weight: Tensor) -> UpProjection:
        # The kernel takes [heads, panels of outputs, inputs, PANEL].
        key, value = (
            each.unflatten(2, (-1, PANEL)).transpose(1, 2).to(self._dtype, copy=True).contiguous()
            for each in (key_weight, value_weight.transpose(1, 2))
        )
        return UpProjection(key, value, value_weight.shape[1])

    def metadata_sizes(self, bucket: Bucket, group: KVCacheSpec) -> dict[str, int]:
        # Besides its context, a chunk lists at most one new block for each of its tokens.
        sizes = {"table_starts": bucket.tokens, "block_table": bucket.tokens + bucket.blocks}
        return {**sizes, "last_visible": bucket.tokens} if group.lookahead else sizes

    def build_metadata(
        self, bucket: Bucket, group: KVCacheSpec, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        return {
            "table_starts": padded(layout.table_starts[layout.owners], bucket.tokens, _PADDING),
            "block_table": padded(block_table, bucket.tokens + bucket.blocks, _PADDING),
            "last_visible": padded(layout.last_visible, bucket.tokens, 0),
        }

    def prepare(
        self, bucket: Bucket, group: KVCacheSpec, metadata: AttentionMetadata, positions: Tensor
    ) -> _Prepared:
        # These are copies, since the compiler would tie a graph to the offsets of views.
        tables, table_starts = metadata["block_table"].clone(), metadata["table_starts"].clone()
        settings = group.window or 0, group.softcap or 0.0, group.is_chunked, self._fp8_code
        both = torch.stack([positions, metadata.get("last_visible", positions)], 1)
        return _Prepared(tables, table_starts, both, *settings)

    def attend(
        self,
        cache: LayerCache,
        prepared: _Prepared,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        weights: LayerWeights = NO_WEIGHTS,
    ) -> Tensor:
        tables, table_starts, positions, *settings = prepared
        sinks, slopes, projection = weights
        panels = () if projection is None else (projection.key_weight, projection.value_weight)
        return operators.attention(
            query,
            key,
            value,
            cache.keys,
            cache.values,
            tables,
            table_starts,
            positions,
            scale,
            *settings,
            sinks,
            slopes,
            *panels,
        )
