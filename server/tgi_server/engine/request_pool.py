"""The waiting and running requests, and what each running one holds: a slot, blocks and an adapter."""

from collections import deque

from tgi_server.engine.fair_share import FairShare
from tgi_server.engine.kv_cache.connector import KVConnector
from tgi_server.engine.kv_cache.manager import BlockTables, KVCacheManager
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.request_queue import RequestQueue
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.proposer import Proposer
from tgi_server.engine.step import NO_LORA_SLOT
from tgi_server.planner.planner import Plan


class RequestPool:
    """Admits, preempts and finishes requests. The scheduler chooses which of their tokens run."""

    def __init__(
        self,
        plan: Plan,
        kv_cache: KVCacheManager,
        connector: KVConnector | None,
        lora: LoRAManager | None,
        proposer: Proposer | None,
    ) -> None:
        self.kv_cache = kv_cache
        self.waiting: RequestQueue[Sequence] = RequestQueue()
        self.running: dict[int, Sequence] = {}  # by request id, the oldest first
        self.in_flight: deque[list[Sequence]] = deque()  # for each step, the sequence of each chunk
        self.free_slots = list(reversed(range(plan.limits.max_batch_size)))
        self.fair_share = FairShare(plan, kv_cache, lora, self.waiting, self.running)
        self.num_steps = self.prefix_hit_tokens = self.preemptions = 0
        self._block_size = plan.limits.block_size
        self._connector = connector
        self._lora = lora
        self._proposer = proposer
        self._tenants: set[str] = set()  # all that have sent a request

    @property
    def has_several_tenants(self) -> bool:
        """Whether more than one tenant has sent a request, so that fair shares apply."""
        return len(self._tenants) > 1

    @property
    def has_prompts(self) -> bool:
        """Whether any request has tokens for a prefill step."""
        return bool(self.waiting) or any(each.has_prefill for each in self.running.values())

    def add(self, sequence: Sequence) -> None:
        self._tenants.add(sequence.request.tenant)
        # A fork goes first, or each token of a beam would wait for the whole queue.
        self.waiting.add(sequence, first=sequence.parent_id is not None)

    def cancel(self, request_id: int) -> None:
        """Removes a request wherever it is, and frees any blocks that were retained for it."""
        was_retained = self.kv_cache.release(request_id)
        if sequence := self.running.get(request_id):
            self.finish(sequence)
        elif not was_retained:
            self.waiting.remove(request_id)

    def preempt_steps_in_flight(self) -> None:
        """Preempts the requests of every step in flight, whose results have been lost."""
        lost = {sequence for sequences in self.in_flight for sequence in sequences}
        self.in_flight.clear()
        for sequence in sorted(lost, key=lambda each: each.arrived_at, reverse=True):
            sequence.discard_steps_in_flight()
            if sequence.is_finished:
                self.free_when_idle(sequence)
            else:
                self.preempt(sequence)

    def start_step(self, sequences: list[Sequence]) -> None:
        self.num_steps += 1
        self.in_flight.append(sequences)
        for sequence in sequences:
            sequence.last_step = self.num_steps

    def charge_tokens(self, sequences: list[Sequence]) -> None:
        """Counts a decode row of each sequence against its tenant's share."""
        if self.has_several_tenants and self.waiting:
            for sequence in sequences:
                self.waiting.charge(sequence.request.tenant, 1)

    def make_room(self) -> bool:
        """Preempts for the tenants that are short of their share. Returns False if that must wait a step."""
        for sequence, victims in self.fair_share.claims(self.num_steps):
            if self.admit(sequence):  # its prefix was cached
                return True
            if self.in_flight:
                return False
            for victim in victims:
                self.preempt(victim)
                if self.admit(sequence):
                    break
            return True
        return True

    def admit_next(self) -> Sequence | None:
        """Starts the first request. If it must wait, so do the rest of the queue, and none starves."""
        if not self.waiting or not self.free_slots:
            return None
        if self.waiting.num_tenants == 1:
            return self.admit(self.waiting.peek())
        return next(filter(None, map(self.admit, self.fair_share.candidates())), None)

    def admit(self, sequence: Sequence) -> Sequence | None:
        """Starts a waiting request and returns it, unless there is no room."""
        if not self.free_slots:
            return None
        adapter, lora = sequence.request.adapter, self._lora if sequence.request.adapter else None
        in_use = [each.request.adapter for each in self.running.values()] if lora else []
        if lora and not lora.can_activate(adapter, in_use):
            return None
        tables = self._allocate(sequence)
        if tables is None and self._may_reclaim_for(sequence) and self.kv_cache.reclaim():
            tables = self._allocate(sequence)
        if tables is None:
            return None
        if sequence.started_at is None:
            sequence.cached_tokens = tables.num_cached * self._block_size
            self.prefix_hit_tokens += sequence.cached_tokens
            self.waiting.charge(sequence.request.tenant, len(sequence.token_ids) - tables.num_computed_tokens)
        else:  # it was preempted, and computes whatever the cache has lost since
            sequence.cached_tokens = min(sequence.cached_tokens, tables.num_cached * self._block_size)
        lora_slot = lora.activate(adapter, in_use) if lora else NO_LORA_SLOT
        sequence.start(self.free_slots.pop(), lora_slot, tables, self.num_steps)
        self.waiting.remove(sequence.request.id)
        self.running[sequence.request.id] = sequence
        if self._connector is not None:
            self._connector.start_load(sequence)
        return sequence

    def _may_reclaim_for(self, sequence: Sequence) -> bool:
        """Returns whether beam searches must give up the blocks that they keep between their tokens."""
        if not self.running:
            return not self.in_flight
        tenant, is_fork = sequence.request.tenant, sequence.parent_id is not None
        return bool(self.kv_cache.retained) and not is_fork and self.fair_share.is_shut_out(tenant)

    def _allocate(self, sequence: Sequence) -> BlockTables | None:
        # A block stays free for each running request, or the new one would be preempted at once.
        num_tokens, watermark = len(sequence.token_ids), len(self.running)
        if sequence.parent_id is not None and sequence.parent_id in self.kv_cache.retained:
            return self.kv_cache.fork(sequence.parent_id, num_tokens, watermark)
        return self.kv_cache.allocate(num_tokens, sequence.prefix_hashes(), watermark)

    def grow_block_tables(self, chunk_tokens: int) -> bool:
        """Gives each sequence room for its next chunk. Returns False if a preemption must wait for a step."""
        for sequence in list(self.running.values()):
            tables = sequence.block_tables
            if len(sequence.token_ids) + sequence.num_placeholders <= tables.num_blocks * self._block_size:
                continue  # the usual case, which is quicker to test for
            end = sequence.num_scheduled + min(sequence.num_unscheduled, chunk_tokens)
            while 0 < tables.num_blocks * self._block_size < end:
                if self.kv_cache.append_block(tables):
                    continue
                if self.in_flight:
                    return False
                if not self.kv_cache.reclaim():
                    self.preempt(self.fair_share.last_in_line())
        return True

    def preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.free_when_idle(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def finish(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        del self.running[sequence.request.id]
        self.free_when_idle(sequence)

    def free_when_idle(self, sequence: Sequence) -> None:
        """Frees the sequence's blocks and slot, unless a step in flight still writes to them."""
        if not sequence.steps_in_flight:
            self.kv_cache.free(sequence.block_tables)
            self.free_slots.append(sequence.slot)
            if self._proposer is not None:
                self._proposer.release(sequence)
