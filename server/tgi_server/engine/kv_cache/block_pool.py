"""Reference-counted cache blocks. A released block keeps its content until its place is needed."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._owners = [0] * size
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # unowned; the least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.free + self.cached

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            self.withdraw(block)
        self._owners[block] = 1
        return block

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks = []
        for key in keys:
            if (block := self._block_by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_unowned(self, blocks: Iterable[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._owners[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later requests. Of two blocks with one content, the first stays."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def withdraw(self, block: int) -> None:
        """From what is on offer, as its owner is about to change it."""
        del self._block_by_key[self._key_by_block.pop(block)]

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self._owners[block] -= 1
            if self._owners[block]:
                continue
            if block in self._key_by_block:
                self._cached[block] = None
            else:
                self._free.append(block)
