"""Cache blocks to the host and back, in pieces of one static size. Each rank copies its own part."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from tgi_server.executor.rank_rpc import Handlers, Ranks
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.platforms.interface import Device
from tgi_server.worker.state import State

_PIECE_TOKENS = 128


def piece_blocks(limits: Limits) -> int:
    return ceil_div(_PIECE_TOKENS, limits.block_size)


class BlockCopier:
    def __init__(self, state: State, limits: Limits, device: Device) -> None:
        self._stores = [tensor for cache in state.caches for tensor in cache]
        self._spare_block = limits.pool_blocks
        self._piece = piece_blocks(limits)
        self._device = device
        self._widths = [tensor.numel() // (self._spare_block + 1) for tensor in self._stores]
        self._gather = device.capture(device.compile(self._gather_rows), "sample")
        self._scatter = device.capture(device.compile(self._scatter_rows), "sample")
        self._write(msgpack.encode(([self._spare_block], self._read(msgpack.encode([self._spare_block])))))

    def handlers(self) -> Handlers:
        return {"read blocks": self._read, "write blocks": self._write}

    def _read(self, argument: bytes) -> bytes:
        blocks = msgpack.decode(argument)
        with torch.inference_mode():
            rows = self._gather(self._padded(blocks))
        return rows.cpu().view(torch.uint8).numpy()[: len(blocks)].tobytes()

    def _write(self, argument: bytes) -> bytes:
        (blocks, data), dtype = msgpack.decode(argument), self._stores[0].dtype
        padded = np.zeros((self._piece, sum(self._widths) * dtype.itemsize), np.uint8)
        padded[: len(blocks)] = np.frombuffer(data, np.uint8).reshape(len(blocks), padded.shape[1])
        rows = torch.from_numpy(padded).view(dtype)
        with torch.inference_mode():
            self._scatter(self._padded(blocks), rows.to(self._device.torch_device))
        return b""

    def _padded(self, blocks: list[int]) -> Tensor:
        return self._device.upload_ints(
            [*blocks, *[self._spare_block] * (self._piece - len(blocks))], self._piece
        )

    def _by_block(self) -> list[Tensor]:
        return [tensor.view(self._spare_block + 1, -1) for tensor in self._stores]

    def _gather_rows(self, blocks: Tensor) -> Tensor:
        return torch.cat([rows.index_select(0, blocks) for rows in self._by_block()], 1)

    def _scatter_rows(self, blocks: Tensor, given: Tensor) -> Tensor:
        for rows, part in zip(self._by_block(), given.split(self._widths, 1), strict=True):
            rows.index_copy_(0, blocks.long(), part)
        return blocks + 0  # a graph needs an output


class ReplicaBlocks:
    """As engine/handover.py wants them."""

    def __init__(self, ranks: Ranks, limits: Limits, layout: str) -> None:
        self.piece = piece_blocks(limits)
        self.layout = layout
        self._ranks = ranks

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        return self._ranks.call("read blocks", msgpack.encode(blocks))

    def write(self, blocks: Sequence[int], parts: Sequence[bytes]) -> None:
        self._ranks.call("write blocks", [msgpack.encode((blocks, part)) for part in parts])
