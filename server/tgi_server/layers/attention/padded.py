"""The fallback runner's view of the paged KV cache: one row for each request, padded on the left."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.layers.attention.backend import AttentionMetadata, LayerCache
from tgi_server.layers.attention.token_layout import TokenLayout, padded
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import KVCacheSpec


class PaddedRows:
    """Copies keys and values between the block pool and the dense tensors that a stock model takes."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._blank_slot = (
            limits.num_kv_blocks * limits.block_size
        )  # padding reads it, and writes to the next

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        size = (self._blank_slot + self._limits.block_size, group.kv_heads, group.head_dim)
        return LayerCache(*(torch.zeros(size, dtype=dtype, device=device) for _ in range(2)))

    def sizes(self, bucket: Bucket) -> tuple[int, int]:
        """Returns a bucket's number of rows, and the padded length of each row's past."""
        rows = bucket.tokens if bucket.kind == "decode" else 1
        return rows, self._limits.row_width(bucket.blocks) - bucket.tokens // rows

    def metadata_sizes(self, bucket: Bucket, group: KVCacheSpec) -> dict[str, int]:
        rows, past_length = self.sizes(bucket)
        return {"slot_mapping": bucket.tokens} | ({"past_slots": rows * past_length} if past_length else {})

    def build_metadata(
        self, bucket: Bucket, group: KVCacheSpec, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        def slots(owners: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
            indices, offsets = np.divmod(positions, self._limits.block_size)
            return block_table[layout.table_starts[owners] + indices] * self._limits.block_size + offsets

        past_slots = np.full(self.sizes(bucket), self._blank_slot, np.int32)
        positions = layout.starts[:, None] + np.arange(-past_slots.shape[1], 0)
        owners, columns = np.nonzero(positions >= 0)
        past_slots[owners, columns] = slots(owners, positions[owners, columns])
        slot_mapping = padded(slots(layout.owners, layout.positions), bucket.tokens, self._blank_slot + 1)
        return {"slot_mapping": slot_mapping, "past_slots": past_slots.ravel()}

    def past_mask(self, metadata: AttentionMetadata, rows: int) -> Tensor:
        """Returns [rows, past length], with 1 for a real token and 0 for padding."""
        return (metadata["past_slots"] != self._blank_slot).long().view(rows, -1)

    def read(
        self, cache: LayerCache, metadata: AttentionMetadata, rows: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Returns a layer's past keys and values, each as [rows, kv_heads, past length, head_dim]."""
        keys, values = (
            stored.index_select(0, metadata["past_slots"]).to(dtype).unflatten(0, (rows, -1)).transpose(1, 2)
            for stored in cache.tensors()
        )
        return keys, values

    def write(self, cache: LayerCache, metadata: AttentionMetadata, new: tuple[Tensor, Tensor]) -> None:
        """Stores the new tokens' keys and values, which are in the form that `read` returns."""
        slot_mapping = metadata["slot_mapping"].long()
        for stored, tensor in zip(cache.tensors(), new, strict=True):
            stored.index_copy_(0, slot_mapping, tensor.transpose(1, 2).flatten(0, 1).to(stored.dtype))
