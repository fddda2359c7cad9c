"""KV connectors, which fill a request's blocks from outside the engine instead of computing them."""

import queue
from typing import Protocol

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.kv_cache.manager import BlockTables, KVCacheManager
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import BlockIds, Step
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import BlockRange

_TRANSFER_TOKENS = 128


class KVConnector(Protocol):
    """Moves blocks out of and into the device's pools. The engine has at most one."""

    @property
    def has_loads(self) -> bool:
        """Whether `continue_loads` has work to do."""
        return False

    def start_load(self, sequence: Sequence) -> None:
        """Called when a sequence has been given its blocks, to load any that the prefix cache lacked.

        While it loads, the connector sets `sequence.is_loading`, and the scheduler passes the sequence over.
        Afterwards the scheduler computes whatever follows `sequence.num_scheduled`.
        """

    def continue_loads(self) -> list[Sequence]:
        """Does a part of the loads between two steps, and returns the sequences that must start again."""
        return []

    def before_step(self, step: Step) -> None:
        """Called before a step is submitted, to save what it would overwrite."""
        return


def blocks_per_transfer(limits: Limits) -> int:
    """Returns how many blocks are copied at a time. The copy is compiled for this one size."""
    return ceil_div(_TRANSFER_TOKENS, limits.block_size)


class RemoteKVConnector(KVConnector):
    """The connector of disaggregated prefill, on both the producer's and the consumer's side.

    The producer retains a prompt's blocks until its request is cancelled. The consumer queues a `KVLoad`,
    which a transport thread carries out.
    """

    def __init__(self, kv_cache: KVCacheManager, executor: Executor, limits: Limits, layout: str) -> None:
        """Two engines have the same `layout` if their blocks' bytes mean the same."""
        self.queued_loads: queue.SimpleQueue[KVLoad] = queue.SimpleQueue()
        self.blocks_per_transfer = blocks_per_transfer(limits)
        self.loaded_blocks = self.recomputed_blocks = 0
        self._kv_cache = kv_cache
        self._executor = executor
        self._layout = layout
        self._num_loads = 0

    @property
    def waits_for_peer(self) -> bool:
        """Whether blocks are held for, or awaited from, another engine."""
        retained = self._kv_cache.retained.values()
        return self._num_loads > 0 or not all(each.is_reclaimable for each in retained)

    def start_load(self, sequence: Sequence) -> None:
        if (source := sequence.request.source) is None:
            return
        block_size = self._kv_cache.block_size
        first, end = sequence.num_scheduled // block_size, ceil_div(len(sequence.token_ids) - 1, block_size)
        if sequence.has_output:  # it was preempted, and the producer has since freed the blocks
            self.recomputed_blocks += end - first
        elif end > first:
            sequence.is_loading = True
            self._num_loads += 1
            blocks = BlockRange(request_id=source.request_id, first=first, end=end, layout=self._layout)
            self.queued_loads.put(KVLoad(sequence, source.address, blocks))

    def read(self, blocks: BlockRange, first: int) -> list[bytes]:
        """Returns one transfer of the producer's retained blocks, from the block at index `first` on."""
        if blocks.layout != self._layout or blocks.request_id not in self._kv_cache.retained:
            raise GenerationError("the blocks are gone, or are of another layout")
        tables = self._kv_cache.retained[blocks.request_id].tables
        return self._executor.read_blocks(self._transfer_ids(tables, first, blocks.end))

    def write(self, load: "KVLoad", parts: tuple[bytes, ...]) -> None:
        """Writes the next transfer of a load into the consumer's blocks."""
        if load.is_wanted:
            block_ids = self._transfer_ids(load.tables, load.next_block, load.blocks.end)
            self._executor.write_blocks(block_ids, parts)
            self.loaded_blocks += len(block_ids[0])
            load.next_block += len(block_ids[0])

    def finish(self, load: "KVLoad") -> None:
        """Ends a load, whether or not all of it arrived."""
        self._num_loads -= 1
        if load.is_wanted:
            sequence = load.sequence
            self.recomputed_blocks += load.blocks.end - load.next_block
            loaded_tokens = load.next_block * self._kv_cache.block_size
            sequence.num_scheduled = min(loaded_tokens, len(sequence.token_ids) - 1)
            sequence.is_loading = False

    def _transfer_ids(self, tables: BlockTables, first: int, end: int) -> BlockIds:
        end = min(end, first + self.blocks_per_transfer)
        return tuple(tuple(table[first:end]) for table in tables.groups)


class KVLoad:
    """The progress of loading one sequence's blocks from the engine at `address`."""

    def __init__(self, sequence: Sequence, address: str, blocks: BlockRange) -> None:
        self.sequence = sequence
        self.tables = sequence.block_tables
        self.address = address
        self.blocks = blocks
        self.next_block = blocks.first

    @property
    def is_wanted(self) -> bool:
        """False once the sequence has been cancelled or preempted, which frees the tables."""
        return self.tables.num_blocks > 0
