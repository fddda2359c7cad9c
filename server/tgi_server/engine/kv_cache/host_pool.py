"""The host memory behind one pool of the device: which blocks it has, and which are yet to be copied."""

from itertools import islice
from typing import NamedTuple

from tgi_server.engine.kv_cache.block_pool import BlockPool


class HostPool:
    """Takes the blocks that the device's pool evicts, and drops the least recently used of its own.

    An evicted block keeps its content until its new owner writes to it, so the copy can wait until then.
    """

    def __init__(self, device: BlockPool, size: int) -> None:
        self.device = device
        self.blocks = BlockPool(size)
        # The host blocks that are yet to be copied, by their device block. Each holds a reference.
        self.unsaved: dict[int, int] = {}
        device.on_evict = self._add

    def fetch(self, hashes: list[bytes]) -> "list[BlockLoad]":
        """Allocates a device block for each of these host blocks, which stay until their loads end."""
        found = [block for block in map(self.blocks.lookup, hashes) if block is not None]
        self.blocks.share(found)  # first, since each allocation may evict
        pairs = zip(hashes, found, strict=True)
        return [BlockLoad(self, block_hash, block, self.device.allocate()) for block_hash, block in pairs]

    def expect_evictions(self, count: int) -> None:
        """Adds the blocks that the device will evict next. The caller must copy them at once."""
        for block, block_hash in islice(self.device.eviction_order(), count):
            self._add(block, block_hash)

    def _add(self, device_block: int, block_hash: bytes) -> None:
        if (block := self.blocks.lookup(block_hash)) is not None:
            self.blocks.share([block])
            self.blocks.free([block])  # it is now the most recently used
        elif self.blocks.num_free:
            block = self.unsaved[device_block] = self.blocks.allocate()
            self.blocks.cache(block, block_hash)


class BlockLoad(NamedTuple):
    """A block of a request's prefix that must come back from the host before the request can run."""

    pool: HostPool
    block_hash: bytes
    host_block: int
    device_block: int

    @property
    def is_lost(self) -> bool:
        """Whether a copy of the block has failed."""
        return self.pool.blocks.lookup(self.block_hash) != self.host_block
