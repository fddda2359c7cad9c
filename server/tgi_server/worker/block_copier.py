"""Copies KV blocks: within a rank's cache to compact it, and to the host and back for a KV connector.

Every copy is padded to one number of blocks, so that it compiles once.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tgi_server.engine.kv_cache.connector import blocks_per_transfer
from tgi_server.engine.step import NULL_BLOCK, BlockIds
from tgi_server.layers.attention.token_layout import Ints, padded
from tgi_server.planner.limits import Limits
from tgi_server.planner.planner import Plan
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.interface import Device
from tgi_server.worker.block_placement import BlockPlacement
from tgi_server.worker.state import State


def _rows(blocks: Tensor, rows_per_block: int) -> Tensor:
    """Returns the indices of the cache rows that hold the blocks along the last dimension."""
    offsets = torch.arange(rows_per_block, device=blocks.device)
    return (blocks.long()[..., None] * rows_per_block + offsets).flatten(-2)


class BlockMover:
    """Copies blocks from place to place in the caches of one layer group."""

    def __init__(self, state: State, group: KVCacheSpec, limits: Limits, device: Device) -> None:
        self._tensors = [tensor for layer in group.cached_layers for tensor in state.caches[layer].tensors()]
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
    """Copies a rank's part of some blocks to the host and back."""

    def __init__(
        self, state: State, placements: Sequence[BlockPlacement], plan: Plan, device: Device
    ) -> None:
        groups, limits = plan.model.cache_groups, plan.limits
        # Each tensor, with the index of its layer group. An 8-bit cache's scales have a dtype of their own.
        self._tensors: dict[torch.dtype, list[tuple[int, Tensor]]] = {}
        for index, group in enumerate(groups):
            for layer in group.cached_layers:
                for tensor in state.caches[layer].tensors():
                    self._tensors.setdefault(tensor.dtype, []).append((index, tensor))
        self._placements = placements
        self._num_blocks = blocks_per_transfer(limits)
        self._device = device
        self._cache_blocks = [limits.cache_blocks(group) for group in groups]
        self._block_bytes = [  # for each dtype
            sum(each.nbytes // self._cache_blocks[group] for group, each in same)
            for same in self._tensors.values()
        ]
        self._rows_per_block = {  # all the tensors of a layer group have one length
            group: len(each) // self._cache_blocks[group]
            for same in self._tensors.values()
            for group, each in same
        }
        self._gather = device.capture(device.compile(self._gather_rows), "sample")
        self._scatter = device.capture(device.compile(self._scatter_rows), "sample")
        spare = ((NULL_BLOCK,),) * len(groups)
        self.write(spare, self.read(spare))  # so that whatever these compile is not left to a request

    def read(self, blocks: BlockIds) -> bytes:
        with torch.inference_mode():
            parts = self._gather(self._upload(blocks))
        as_bytes = [rows.cpu().view(torch.uint8)[: len(blocks[0])] for rows in parts]
        return torch.cat(as_bytes, 1).numpy().tobytes()

    def write(self, blocks: BlockIds, data: bytes) -> None:
        count, sizes = len(blocks[0]), self._block_bytes
        rows = np.zeros((self._num_blocks, sum(sizes)), np.uint8)
        rows[:count] = np.frombuffer(data, np.uint8).reshape(count, rows.shape[1])
        parts = [
            part.contiguous().view(dtype).to(self._device.torch_device)
            for part, dtype in zip(torch.from_numpy(rows).split(sizes, 1), self._tensors, strict=True)
        ]
        with torch.inference_mode():
            self._scatter(self._upload(blocks), *parts)

    def _upload(self, blocks: BlockIds) -> Tensor:
        pairs = zip(self._placements, blocks, strict=True)
        places = [placement.places[padded(ids, self._num_blocks, NULL_BLOCK)] for placement, ids in pairs]
        return self._device.upload(np.stack(places))

    def _rows_by_group(self, blocks: Tensor) -> dict[int, Tensor]:
        return {group: _rows(blocks[group], count) for group, count in self._rows_per_block.items()}

    def _gather_rows(self, blocks: Tensor) -> tuple[Tensor, ...]:
        rows, joined = self._rows_by_group(blocks), []
        for same in self._tensors.values():
            parts = [tensor.index_select(0, rows[group]) for group, tensor in same]
            joined.append(torch.cat([part.view(self._num_blocks, -1) for part in parts], 1))
        return tuple(joined)

    def _scatter_rows(self, blocks: Tensor, *values: Tensor) -> Tensor:
        rows = self._rows_by_group(blocks)
        for same, joined in zip(self._tensors.values(), values, strict=True):
            parts = joined.split([tensor.numel() // self._cache_blocks[group] for group, tensor in same], 1)
            # Each tensor is written itself, since a compiled write to a view of it would copy it whole.
            for (group, tensor), part in zip(same, parts, strict=True):
                tensor.index_copy_(0, rows[group], part.reshape(-1, *tensor.shape[1:]))
        return blocks + 0  # a graph needs an output
