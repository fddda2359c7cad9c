"""The KV connector of the host tier, which saves evicted blocks and loads them again for a prefix hit."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.kv_cache.connector import KVConnector
from tgi_server.engine.kv_cache.host_pool import BlockLoad, HostPool
from tgi_server.engine.kv_cache.manager import BlockTables, KVCacheManager
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import BlockCopies, Step
from tgi_server.planner.limits import Limits, ceil_div

logger = logging.getLogger(__name__)

# A copy to the host waits for the steps in flight, so one that is due takes the next evictions with it.
_MIN_SAVED_TOKENS = 512
_EARLY_SAVE_DIVISOR = 16  # they are in both tiers for a while, so they take at most 1/16 of the host's


class OffloadingConnector(KVConnector):
    """Copies between steps, and at most about one prefill step's tokens at a time, so that streams go on.

    The workers run copies and steps in the order in which they are given.
    """

    def __init__(self, kv_cache: KVCacheManager, executor: Executor, limits: Limits) -> None:
        self.loaded_blocks = self.saved_blocks = 0
        self._kv_cache = kv_cache
        self._executor = executor
        self._pools = list(kv_cache.host_pools.values())  # the layer groups', and then the states'
        self._max_loads = ceil_div(limits.max_batch_prefill_tokens, limits.block_size) * len(self._pools)
        self._min_saves = ceil_div(_MIN_SAVED_TOKENS, limits.block_size)
        self._loading: deque[tuple[Sequence, BlockTables]] = deque()

    @property
    def has_loads(self) -> bool:
        return bool(self._loading)

    def start_load(self, sequence: Sequence) -> None:
        if sequence.block_tables.loads:
            sequence.is_loading = True
            self._loading.append((sequence, sequence.block_tables))

    def continue_loads(self) -> list[Sequence]:
        failed, room = [], self._max_loads
        for _ in range(len(self._loading)):  # in rotation, so that a short load does not wait for a long one
            sequence, tables = self._loading.popleft()
            is_wanted = tables.num_blocks > 0  # cancelling or preempting it frees the tables
            part = tables.loads[:room]
            if is_wanted and self._load(part):
                del tables.loads[:room]
                room -= len(part)
                sequence.is_loading = bool(tables.loads)
                if sequence.is_loading:
                    self._loading.append((sequence, tables))
            else:
                for load in tables.loads:
                    load.pool.blocks.free([load.host_block])
                failed += [sequence] * is_wanted
            if not room:
                break
        return failed

    def before_step(self, step: Step) -> None:
        if any(pool.unsaved for pool in self._pools):
            self._save({pool: self._written(step, index) for index, pool in enumerate(self._pools)})

    def _written(self, step: Step, index: int) -> Iterator[int]:
        """Yields the blocks of one pool that a step may write to."""
        for chunk in step.chunks:
            if index < len(chunk.block_tables):
                yield from chunk.block_tables[index][chunk.start // self._kv_cache.block_size :]
            else:
                yield chunk.state_target

    def _load(self, loads: list[BlockLoad]) -> bool:
        """Copies blocks to the device and adds them to its prefix cache. Returns False if one is lost."""
        by_pool = {pool: [load for load in loads if load.pool is pool] for pool in self._pools}
        self._save({pool: _saved_before(pool, each) for pool, each in by_pool.items()})
        pairs = {
            pool: {load.device_block: load.host_block for load in each} for pool, each in by_pool.items()
        }
        if any(load.is_lost for load in loads) or not self._copy(pairs, to_host=False):
            return False
        for pool, block_hash, host_block, device_block in loads:
            pool.device.cache(device_block, block_hash)
            pool.blocks.free([host_block])
            pool.blocks.evict_first(host_block)  # since the device has it too
        self.loaded_blocks += len(loads)
        return True

    def _save(self, overwritten: Mapping[HostPool, Iterable[int]]) -> None:
        """Copies to the host those of these device blocks that still hold evicted content."""
        pairs = {}
        for pool, blocks in overwritten.items():
            if due := {block: pool.unsaved.pop(block) for block in blocks if block in pool.unsaved}:
                pairs[pool] = due | self._early_saves(pool, len(due))
        if pairs and self._copy(pairs, to_host=True):
            self.saved_blocks += sum(map(len, pairs.values()))
        for pool, each in pairs.items():
            for host_block in each.values():
                pool.blocks.free([host_block])

    def _early_saves(self, pool: HostPool, num_due: int) -> dict[int, int]:
        """Takes the blocks that would be due next, to bring a small copy up to `_MIN_SAVED_TOKENS`."""
        count = min(self._min_saves, pool.blocks.size // _EARLY_SAVE_DIVISOR) - num_due
        if count <= 0 or pool.device is self._kv_cache.states:
            return {}
        pool.expect_evictions(max(count - len(pool.unsaved), 0))
        return {block: pool.unsaved.pop(block) for block in list(pool.unsaved)[:count]}

    def _copy(self, pairs: Mapping[HostPool, dict[int, int]], *, to_host: bool) -> bool:
        """Copies between device blocks and host blocks. After a failure, the host forgets those blocks."""
        blocks = tuple(tuple(pairs.get(pool, {}).items()) for pool in self._pools)
        try:
            self._executor.copy_blocks(BlockCopies(to_host, blocks))
        except Exception:
            logger.exception("KV cache blocks could not be copied, so their tokens will be computed again.")
            for pool, each in pairs.items():
                for host_block in each.values():
                    pool.blocks.uncache(host_block)
            return False
        return True


def _saved_before(pool: HostPool, loads: list[BlockLoad]) -> list[int]:
    """Returns the device blocks that these loads overwrite, and those that they have yet to come from."""
    wanted = {load.host_block for load in loads}
    sources = [device_block for device_block, block in pool.unsaved.items() if block in wanted]
    return [*(load.device_block for load in loads), *sources]
