"""Copies a rank's part of some KV blocks to the host and back, for a KV connector."""

import numpy as np
import torch
from torch import Tensor

from tgi_server.engine.kv_cache.connector import blocks_per_transfer
from tgi_server.engine.step import BlockIds
from tgi_server.layers.attention.token_layout import padded
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device
from tgi_server.worker.state import State


class BlockCopier:
    """Every copy is padded to one number of blocks, so that it compiles once."""

    def __init__(self, state: State, plan: Plan, device: Device) -> None:
        groups = plan.model.cache_groups
        self._tensors = [
            (index, tensor)
            for index, group in enumerate(groups)
            for layer in group.layers
            for tensor in state.caches[layer]
        ]
        self._spare_block = plan.limits.num_kv_blocks
        self._num_blocks = blocks_per_transfer(plan.limits)
        self._device = device
        self._widths = [tensor.numel() // (self._spare_block + 1) for _, tensor in self._tensors]
        self._gather = device.capture(device.compile(self._gather_rows), "sample")
        self._scatter = device.capture(device.compile(self._scatter_rows), "sample")
        spare = ((self._spare_block,),) * len(groups)
        self.write(spare, self.read(spare))  # so that whatever these compile is not left to a request

    def read(self, blocks: BlockIds) -> bytes:
        with torch.inference_mode():
            rows = self._gather(self._upload(blocks))
        return rows.cpu().view(torch.uint8).numpy()[: len(blocks[0])].tobytes()

    def write(self, blocks: BlockIds, data: bytes) -> None:
        count, dtype = len(blocks[0]), self._tensors[0][1].dtype
        rows = np.zeros((self._num_blocks, sum(self._widths) * dtype.itemsize), np.uint8)
        rows[:count] = np.frombuffer(data, np.uint8).reshape(count, rows.shape[1])
        values = torch.from_numpy(rows).view(dtype)
        with torch.inference_mode():
            self._scatter(self._upload(blocks), values.to(self._device.torch_device))

    def _upload(self, blocks: BlockIds) -> Tensor:
        return self._device.upload(
            np.stack([padded(ids, self._num_blocks, self._spare_block) for ids in blocks])
        )

    def _by_block(self) -> list[tuple[int, Tensor]]:
        """Returns each cache tensor as one row for each block, with the index of its layer group."""
        return [(group, tensor.view(self._spare_block + 1, -1)) for group, tensor in self._tensors]

    def _gather_rows(self, blocks: Tensor) -> Tensor:
        return torch.cat([rows.index_select(0, blocks[group]) for group, rows in self._by_block()], 1)

    def _scatter_rows(self, blocks: Tensor, values: Tensor) -> Tensor:
        for (group, rows), part in zip(self._by_block(), values.split(self._widths, 1), strict=True):
            rows.index_copy_(0, blocks[group].long(), part)
        return blocks + 0  # a graph needs an output
