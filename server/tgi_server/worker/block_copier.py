"""Copies KV blocks: within a rank's cache to compact it, and to the host and back for a KV connector.

Every copy is padded to one number of blocks, so that it compiles once.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.kv_cache.connector import blocks_per_transfer
from tgi_server.engine.step import NULL_BLOCK
from tgi_server.layers.attention.token_layout import Ints, padded
from tgi_server.planner.limits import Limits
from tgi_server.planner.planner import Plan
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.interface import Device
from tgi_server.worker.block_placement import BlockPlacement
from tgi_server.worker.state import State

BlockPairs = Sequence[tuple[int, int]]  # a block of the pool, and a row of bytes on the host


def _rows(blocks: Tensor, rows_per_block: int) -> Tensor:
    """Returns the indices of the cache rows that hold the blocks along the last dimension."""
    offsets = torch.arange(rows_per_block, device=blocks.device)
    return (blocks.long()[..., None] * rows_per_block + offsets).flatten(-2)


class BlockMover:
    """Copies blocks from place to place in the caches of one layer group."""

    def __init__(self, state: State, group: KVCacheSpec, limits: Limits, device: Device) -> None:
        self._tensors = _tensors(state, group)
        self._spare_block = limits.pool_blocks(group)
        self._num_blocks = limits.compaction_blocks
        self._block_rows = group.kv_heads * limits.block_size
        self._device = device
        if self._num_blocks and self._tensors:
            self._copy = device.capture(device.compile(self._copy_rows), "sample")
            self.copy(*np.zeros((2, 0), np.int64))  # so that whatever it compiles is not left to a request

    def copy(self, sources: Ints, targets: Ints) -> None:
        places = np.stack([padded(each, self._num_blocks, self._spare_block) for each in (sources, targets)])
        with torch.inference_mode():
            self._copy(self._device.upload(places))

    def _copy_rows(self, places: Tensor) -> Tensor:
        rows = _rows(places, self._block_rows)
        for tensor in self._tensors:
            tensor.index_copy_(0, rows[1], tensor.index_select(0, rows[0]))
        return places + 0  # a graph needs an output


class BlockTransfer:
    """Copies a rank's part of one pool's blocks to the host and back, as a row of bytes for each block."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        capacity: int,
        places: NDArray[np.int32],
        num_blocks: int,
        device: Device,
    ) -> None:
        """Each tensor holds `capacity` blocks, and `places` says where. Its last entry is a spare block's."""
        self._tensors: dict[torch.dtype, list[Tensor]] = {}  # an 8-bit cache's scales have their own dtype
        for tensor in tensors:
            self._tensors.setdefault(tensor.dtype, []).append(tensor)
        self._capacity = capacity
        self._places = places
        self._num_blocks = num_blocks
        self._device = device
        self._widths = [sum(each.nbytes for each in same) // capacity for same in self._tensors.values()]
        self.block_bytes = sum(self._widths)
        if tensors:  # a pipeline stage may have no layer of some group
            self._block_rows = len(tensors[0]) // capacity
            self._gather = device.capture(device.compile(self._gather_rows), "sample")
            self._scatter = device.capture(device.compile(self._scatter_rows), "sample")
            # So that whatever these compile is not left to a request.
            host = torch.empty(1, self.block_bytes, dtype=torch.uint8)
            self.save([(NULL_BLOCK, 0)], host)
            self.load([(NULL_BLOCK, 0)], host)

    def save(self, pairs: BlockPairs, host: Tensor) -> None:
        """Copies blocks to rows of `host`. They may still be on their way when this returns."""
        for part in self._parts(pairs):
            with torch.inference_mode():
                gathered = self._gather(self._upload(part))
            for target, source in zip(self._views(part, host), gathered, strict=False):  # less the padding
                self._device.copy_to_host(target, source)

    def load(self, pairs: BlockPairs, host: Tensor) -> None:
        for part in self._parts(pairs):
            # Padding is copied like any block, since a compiler tells repeated arguments from distinct ones.
            filled = [*part, *[part[-1]] * (self._num_blocks - len(part))]
            values = [self._device.copy_to_device(view) for view in self._views(filled, host)]
            with torch.inference_mode():
                self._scatter(self._upload(part), *values)

    def _parts(self, pairs: BlockPairs) -> list[BlockPairs]:
        starts = range(0, len(pairs) if self._tensors else 0, self._num_blocks)
        return [pairs[start : start + self._num_blocks] for start in starts]

    def _views(self, pairs: BlockPairs, host: Tensor) -> list[Tensor]:
        """Returns each block's part of each dtype. They are copied one by one, so the host joins nothing."""
        rows = (zip(host[row].split(self._widths), self._tensors, strict=True) for _, row in pairs)
        return [part.view(dtype) for parts in rows for part, dtype in parts]

    def _upload(self, pairs: BlockPairs) -> Tensor:
        blocks = padded([block for block, _ in pairs], self._num_blocks, NULL_BLOCK)
        return self._device.upload(self._places[blocks])

    def _gather_rows(self, places: Tensor) -> tuple[Tensor, ...]:
        rows = _rows(places, self._block_rows)
        selected = [
            [tensor.index_select(0, rows).view(self._num_blocks, -1) for tensor in same]
            for same in self._tensors.values()
        ]
        blocks = range(self._num_blocks)
        return tuple([torch.cat([each[block] for each in same]) for block in blocks for same in selected])

    def _scatter_rows(self, places: Tensor, *values: Tensor) -> Tensor:
        rows = _rows(places, self._block_rows)
        for index, same in enumerate(self._tensors.values()):
            joined = torch.stack(values[index :: len(self._tensors)])
            parts = joined.split([tensor.numel() // self._capacity for tensor in same], 1)
            # Each tensor is written itself, since a compiled write to a view of it would copy it whole.
            for tensor, part in zip(same, parts, strict=True):
                tensor.index_copy_(0, rows, part.reshape(-1, *tensor.shape[1:]))
        return places + 0  # a graph needs an output


def block_transfers(
    state: State, placements: Sequence[BlockPlacement], plan: Plan, device: Device
) -> list[BlockTransfer]:
    """Returns a transfer for each layer group, and then one for any recurrent states or features."""
    limits, num_blocks = plan.limits, blocks_per_transfer(plan.limits)
    transfers = [
        BlockTransfer(_tensors(state, group), limits.cache_blocks(group), each.places, num_blocks, device)
        for group, each in zip(plan.model.cache_groups, placements, strict=True)
    ]
    if pools := [pool for pools in state.recurrent.values() for pool in pools]:
        places = np.arange(len(pools[0]), dtype=np.int32)
        transfers.append(BlockTransfer(pools, len(places), places, 1, device))
    if state.features is not None:
        places = np.arange(len(state.features) // limits.block_size, dtype=np.int32)
        transfers.append(BlockTransfer([state.features], len(places), places, num_blocks, device))
    return transfers


def _tensors(state: State, group: KVCacheSpec) -> list[Tensor]:
    return [tensor for layer in group.cached_layers for tensor in state.caches[layer].tensors()]
