"""The KV cache manager, which gives each request a block table for each layer group."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tgi_server.engine.kv_cache.block_pool import BlockPool
from tgi_server.engine.step import BlockIds
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.specs import KVCacheSpec


class BlockTables:
    """The blocks that one request holds. All its tables have the same length."""

    def __init__(self, groups: list[list[int]], num_computed_tokens: int = 0, num_cached: int = 0) -> None:
        self.groups = groups
        self.num_blocks = len(groups[0])
        self.num_computed_tokens = num_computed_tokens  # that the blocks held when they were allocated
        self.num_cached = num_cached  # leading blocks that have been added to the prefix cache
        self._ids: BlockIds = ((),) * len(groups)

    def ids(self, num_blocks: int) -> BlockIds:
        """Returns the first blocks of each table. Steps share the result until it gains a block."""
        if len(self._ids[0]) != num_blocks:
            self._ids = tuple([tuple(table[:num_blocks]) for table in self.groups])
        return self._ids


class RetainedBlocks(NamedTuple):
    """The blocks of a finished request, which are kept for a fork or for a KV connector."""

    tables: BlockTables
    is_reclaimable: bool  # whether they may be freed when nothing else can run


class KVCacheManager:
    """Allocates, shares and frees KV blocks. Each layer group has its own spec and its own pool."""

    def __init__(
        self, specs: Iterable[KVCacheSpec], num_blocks: int, block_size: int, prefix_caching: bool
    ) -> None:
        self.specs = tuple(specs)
        self.pools = [BlockPool(num_blocks) for _ in self.specs]
        self.block_size = block_size
        self.retained: dict[int, RetainedBlocks] = {}  # by request id
        self._prefix_caching = prefix_caching

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks by which a request's tables could still grow."""
        return min(pool.num_free for pool in self.pools)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that requests hold."""
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    def allocate(self, num_tokens: int, prefix_hashes: Iterable[bytes], watermark: int) -> BlockTables | None:
        """Allocates blocks for a request, reusing the longest prefix that every group has cached.

        Returns None, and changes nothing, if fewer than `watermark` free blocks would be left.
        """
        hits: list[list[int]] = [[] for _ in self.pools]
        for block_hash in prefix_hashes if self._prefix_caching else ():
            found = [block for pool in self.pools if (block := pool.lookup(block_hash)) is not None]
            if len(found) < len(self.pools):
                break
            for table, block in zip(hits, found, strict=True):
                table.append(block)
        prefix = BlockTables(hits, len(hits[0]) * self.block_size, len(hits[0]))
        return self._extend_prefix(prefix, num_tokens, watermark)

    def fork(self, parent_id: int, num_tokens: int, watermark: int) -> BlockTables | None:
        """Like `allocate`, for a request that continues a retained one and shares its full blocks.

        The parent's partial last block goes to its first child. Later children compute those tokens again.
        """
        parent = self.retained[parent_id].tables
        num_full = parent.num_computed_tokens // self.block_size
        prefix = BlockTables([list(table) for table in parent.groups], parent.num_computed_tokens, num_full)
        if (child := self._extend_prefix(prefix, num_tokens, watermark)) is not None:
            for pool, table in zip(self.pools, parent.groups, strict=True):
                pool.free(table[num_full:])
                del table[num_full:]
            parent.num_blocks, parent.num_computed_tokens = num_full, num_full * self.block_size
        return child

    def append_block(self, tables: BlockTables) -> None:
        """Grows each table by one block. The caller has checked `num_free_blocks`."""
        for pool, table in zip(self.pools, tables.groups, strict=True):
            table.append(pool.allocate())
        tables.num_blocks += 1

    def cache_blocks(self, tables: BlockTables, num_tokens: int, block_hash: Callable[[int], bytes]) -> None:
        """Adds the blocks that the first `num_tokens` tokens fill to the prefix cache."""
        while self._prefix_caching and (index := tables.num_cached) < num_tokens // self.block_size:
            for pool, table in zip(self.pools, tables.groups, strict=True):
                pool.cache(table[index], block_hash(index))
            tables.num_cached += 1

    def free(self, tables: BlockTables) -> None:
        for pool, table in zip(self.pools, tables.groups, strict=True):
            pool.free(table)
            table.clear()
        tables.num_blocks = 0

    def retain(self, request_id: int, tables: BlockTables, num_tokens: int, *, is_reclaimable: bool) -> None:
        """Keeps the blocks of a request's first `num_tokens` tokens after it ends, until `release`."""
        groups = [table[: ceil_div(num_tokens, self.block_size)] for table in tables.groups]
        for pool, table in zip(self.pools, groups, strict=True):
            pool.share(table)
        self.retained[request_id] = RetainedBlocks(BlockTables(groups, num_tokens), is_reclaimable)

    def release(self, request_id: int) -> bool:
        """Frees a request's retained blocks, and returns whether it had any."""
        if (retained := self.retained.pop(request_id, None)) is not None:
            self.free(retained.tables)
        return retained is not None

    def reclaim(self) -> bool:
        """Frees the retained blocks that can be computed again, and returns whether there were any."""
        reclaimable = [request_id for request_id, each in self.retained.items() if each.is_reclaimable]
        for request_id in reclaimable:
            self.release(request_id)
        return bool(reclaimable)

    def _extend_prefix(self, prefix: BlockTables, num_tokens: int, watermark: int) -> BlockTables | None:
        num_new = ceil_div(num_tokens, self.block_size) - prefix.num_blocks
        pairs = list(zip(self.pools, prefix.groups, strict=True))
        if any(num_new + pool.count_evictable(table) + watermark > pool.num_free for pool, table in pairs):
            return None
        for pool, table in pairs:
            pool.share(table)
        for _ in range(num_new):
            self.append_block(prefix)
        return prefix
