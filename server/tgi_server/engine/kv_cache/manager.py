"""The KV cache manager, which gives each request a block table for each layer group."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tgi_server.engine.kv_cache.block_pool import BlockPool
from tgi_server.engine.kv_cache.host_pool import BlockLoad, HostPool
from tgi_server.engine.kv_cache.recurrent_state import RecurrentState
from tgi_server.engine.step import NO_STATE, NULL_BLOCK, BlockIds
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.specs import KVCacheSpec

# Saving a recurrent state costs a step, which must spare a later request at least this many blocks.
_MIN_SAVED_BLOCKS = 2
_ON_HOST = -2  # in a prefix that is not yet allocated, stands for a block or a state of the host tier


class BlockTables:
    """The blocks that one request holds.

    The table of a sliding window or of chunked attention has `NULL_BLOCK` where the window has passed. It
    grows with each chunk of the prompt, while the other tables cover the whole prompt from the start.
    """

    def __init__(self, groups: list[list[int]], num_computed_tokens: int = 0, num_cached: int = 0) -> None:
        self.groups = groups
        self.num_blocks = min(map(len, groups))  # that every table has
        self.num_computed_tokens = num_computed_tokens  # that the blocks held when they were allocated
        self.num_cached = num_cached  # leading blocks that are full, and offered to the prefix cache
        self.state: RecurrentState | None = None  # if the model has recurrent layers
        self.loads: list[BlockLoad] = []  # the computed blocks that are still on the host
        self._ids: BlockIds = ((),) * len(groups)

    def ids(self, num_blocks: int) -> BlockIds:
        """Returns the first blocks of each table. Steps share the result until it gains a block."""
        if len(self._ids[0]) != num_blocks:
            self._ids = tuple([tuple(table[:num_blocks]) for table in self.groups])
        return self._ids

    def forget_ids(self) -> None:
        self._ids = ((),) * len(self.groups)


class RetainedBlocks(NamedTuple):
    """The blocks of a finished request, which are kept for a fork or for a KV connector."""

    tables: BlockTables
    is_reclaimable: bool  # whether they may be freed when nothing else can run


class _Prefix(NamedTuple):
    tables: BlockTables
    state: int  # the recurrent state that was saved after those blocks
    attended_blocks: int  # how long the prefix would be if it needed no such state
    hashes: list[bytes]  # of the blocks


class KVCacheManager:
    """Allocates, shares and frees KV blocks. Each layer group has its own pool."""

    def __init__(self, plan: Plan, prefix_caching: bool) -> None:
        specs, limits, host_tier = plan.model.cache_groups, plan.limits, plan.host_tier
        self.pools = [BlockPool(limits.pool_blocks(spec)) for spec in specs]
        self.states = BlockPool(limits.num_states) if limits.num_states else None
        self.host_pools = {pool: HostPool(pool, host_tier.blocks) for pool in self.pools if host_tier.bytes}
        if self.states and host_tier.bytes:
            self.host_pools[self.states] = HostPool(self.states, host_tier.states)
        self.block_size = limits.block_size
        self.retained: dict[int, RetainedBlocks] = {}  # by request id
        self._prefix_caching = prefix_caching
        self._chunk_tokens = limits.max_batch_prefill_tokens
        # For each group, its spec if requests give back the blocks that its window has passed.
        self._windows = [
            spec if limits.request_blocks(spec) < limits.max_blocks_per_request else None for spec in specs
        ]

    @property
    def usage(self) -> float:
        """The share of the fullest pool that requests hold."""
        return max((1 - pool.num_free / pool.size for pool in self.pools), default=0.0)

    def cached_prefix(self, prefix_hashes: Iterable[bytes]) -> BlockTables:
        """Finds the longest prefix of which the cache has all that the next token needs."""
        return self._find_prefix(prefix_hashes).tables

    def _find_prefix(self, prefix_hashes: Iterable[bytes]) -> _Prefix:
        hits: list[list[int]] = [[] for _ in self.pools]
        needed_from = [0] * len(self.pools)  # a prefix must leave out each group's blocks before this one
        length, state, attended = 0, NO_STATE, 0
        hashes = []
        for count, block_hash in enumerate(prefix_hashes if self._prefix_caching else (), 1):
            hashes.append(block_hash)
            for group, pool in enumerate(self.pools):
                hits[group].append(NULL_BLOCK if (block := self._lookup(pool, block_hash)) is None else block)
                needed_from[group] = count if block is None else needed_from[group]
            pairs = list(zip(self._windows, needed_from, strict=True))
            if any(first and window is None for window, first in pairs):
                break
            if all(first <= self._first_visible(window, count) for window, first in pairs):
                attended = count
                if (saved := self._lookup(self.states, block_hash) if self.states else NO_STATE) is not None:
                    length, state = count, saved
        firsts = (self._first_visible(window, length) for window in self._windows)
        groups = [
            [NULL_BLOCK] * first + table[first:length] for first, table in zip(firsts, hits, strict=True)
        ]
        return _Prefix(
            BlockTables(groups, length * self.block_size, length), state, attended, hashes[:length]
        )

    def _lookup(self, pool: BlockPool, block_hash: bytes) -> int | None:
        if (block := pool.lookup(block_hash)) is None and (host := self.host_pools.get(pool)):
            return None if host.blocks.lookup(block_hash) is None else _ON_HOST
        return block

    def allocate(self, num_tokens: int, prefix_hashes: Iterable[bytes], watermark: int) -> BlockTables | None:
        """Allocates blocks for a request, reusing its cached prefix.

        Returns None, and changes nothing, if fewer than `watermark` free blocks would be left.
        """
        prefix, states = self._find_prefix(prefix_hashes), self.states
        if states and states.num_free <= _count_unheld(states, [prefix.state]):
            return None
        tables = self._extend_prefix(prefix.tables, num_tokens, watermark, prefix.hashes)
        if tables and states:
            source = [prefix.state]
            tables.loads += self._hold(states, source, prefix.hashes[-1:])
            tables.state = RecurrentState(states, source[0], self._save_points(prefix, num_tokens))
        return tables

    def _save_points(self, prefix: _Prefix, num_tokens: int) -> list[int]:
        """Returns where a prompt saves its state: where it parts from an earlier one, and near its end."""
        points, last = [], prefix.tables.num_cached
        for blocks in (prefix.attended_blocks, (num_tokens - 1) // self.block_size):
            if self._prefix_caching and blocks >= last + _MIN_SAVED_BLOCKS:
                points.append((last := blocks) * self.block_size)
        return points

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

    def append_block(self, tables: BlockTables, watermark: int = 0) -> bool:
        """Grows the shortest tables by a block. Returns False if that would leave fewer than `watermark`."""
        pairs = zip(self.pools, tables.groups, strict=True)
        shortest = [(pool, table) for pool, table in pairs if len(table) == tables.num_blocks]
        if any(pool.num_free <= watermark for pool, _ in shortest):
            return False
        for pool, table in shortest:
            table.append(pool.allocate())
        tables.num_blocks += 1
        return True

    def advance(self, tables: BlockTables, num_tokens: int, block_hash: Callable[[int], bytes]) -> None:
        """Caches the blocks that `num_tokens` computed tokens fill, and frees those behind the windows.

        A window counts from the start of the last block, since a fork may compute that block again.
        """
        old, new = tables.num_cached, num_tokens // self.block_size
        for pool, table, window in zip(self.pools, tables.groups, self._windows, strict=True):
            for index in range(old, new) if self._prefix_caching else ():
                pool.cache(table[index], block_hash(index))
            for index in range(self._first_visible(window, old), self._first_visible(window, new)):
                pool.free([table[index]])
                table[index] = NULL_BLOCK
                tables.forget_ids()
        if tables.state:
            tables.state.record(num_tokens, lambda: block_hash(new - 1))
        tables.num_cached = new

    def free(self, tables: BlockTables) -> None:
        for pool, table in zip(self.pools, tables.groups, strict=True):
            pool.free(_held(table))
            table.clear()
        if tables.state:
            tables.state.free()
        tables.num_blocks, tables.state = 0, None

    def retain(self, request_id: int, tables: BlockTables, num_tokens: int, *, is_reclaimable: bool) -> None:
        """Keeps the blocks of a request's first `num_tokens` tokens after it ends, until `release`."""
        if self.states:  # its forks then start from the prefix cache
            return
        groups = [table[: ceil_div(num_tokens, self.block_size)] for table in tables.groups]
        for pool, table in zip(self.pools, groups, strict=True):
            pool.share(_held(table))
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

    def _first_visible(self, window: KVCacheSpec | None, num_blocks: int) -> int:
        """Returns the index of the first block that the token after `num_blocks` full blocks attends to."""
        return (
            0
            if window is None
            else max(window.window_start(num_blocks * self.block_size), 0) // self.block_size
        )

    def _extend_prefix(
        self, prefix: BlockTables, num_tokens: int, watermark: int, hashes: Sequence[bytes] = ()
    ) -> BlockTables | None:
        first_chunk_end = min(num_tokens, prefix.num_computed_tokens + self._chunk_tokens)
        ends = (num_tokens if window is None else first_chunk_end for window in self._windows)
        counts = [ceil_div(end, self.block_size) - prefix.num_blocks for end in ends]
        groups = list(zip(self.pools, prefix.groups, counts, strict=True))
        if any(
            count + _count_unheld(pool, table) + watermark > pool.num_free for pool, table, count in groups
        ):
            return None
        for pool, table, count in groups:
            prefix.loads += self._hold(pool, table, hashes)
            table += [pool.allocate() for _ in range(count)]
        prefix.num_blocks += min(counts)
        return prefix

    def _hold(self, pool: BlockPool, table: list[int], hashes: Sequence[bytes]) -> list[BlockLoad]:
        """Adds a reference to each block of a prefix, and gives those on the host a place on the device."""
        pool.share([block for block in table if block >= 0])
        indices = [index for index, block in enumerate(table) if block == _ON_HOST]
        loads = self.host_pools[pool].fetch([hashes[index] for index in indices]) if indices else []
        for index, load in zip(indices, loads, strict=True):
            table[index] = load.device_block
        return loads


def _count_unheld(pool: BlockPool, table: list[int]) -> int:
    """Returns how many of the pool's free blocks it takes to hold a prefix."""
    return pool.count_evictable(table) + table.count(_ON_HOST)


def _held(table: list[int]) -> list[int]:
    return table[table.count(NULL_BLOCK) :]
