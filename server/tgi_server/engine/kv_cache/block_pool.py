"""A pool of reference-counted KV blocks, with the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence


class BlockPool:
    """A freed block stays in the prefix cache until its place is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self.on_evict: Callable[[int, bytes], None] | None = None  # is given the block and its hash
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        """The number of blocks that no request holds, whether they are empty or in the prefix cache."""
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            if self.on_evict is not None:
                self.on_evict(block, self._hash_by_block[block])
            self.uncache(block)
        self.ref_counts[block] = 1
        return block

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def count_evictable(self, blocks: Iterable[int]) -> int:
        return sum(block in self._evictable for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a reference to each block."""
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] += 1

    def cache(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache. Of two blocks with the same content, the first stays."""
        if block_hash not in self._block_by_hash and block not in self._hash_by_block:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def uncache(self, block: int) -> None:
        """Takes a block that is held out of the prefix cache."""
        if (block_hash := self._hash_by_block.pop(block, None)) is not None:
            del self._block_by_hash[block_hash]

    def eviction_order(self) -> Iterator[tuple[int, bytes]]:
        """Yields the cached blocks that no request holds, with their hashes."""
        return ((block, self._hash_by_block[block]) for block in self._evictable)

    def evict_first(self, block: int) -> None:
        """Makes a block the next to be evicted, unless it is held."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def free(self, blocks: Sequence[int]) -> None:
        """Removes a reference from each block."""
        # The last block goes first, so that a cached prefix is evicted from its end.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)
