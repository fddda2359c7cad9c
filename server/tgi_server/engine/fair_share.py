"""Chooses the running requests to preempt, so that one tenant cannot keep the engine from another."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.request_queue import RequestQueue
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import NULL_BLOCK
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

# Where the requests do not all fit at once, tenants take turns. A turn has at least this many steps, and a
# request that has lost its turn waits this many for another, unless there is room sooner.
_MIN_TURN_STEPS = 4
_STEPS_BETWEEN_TURNS = 256


class _Holding(NamedTuple):
    """A tenant's running requests, the first to preempt last, and their tokens."""

    sequences: tuple[Sequence, ...] = ()
    tokens: int = 0

    def plus(self, sequence: Sequence) -> "_Holding":
        return _Holding((*self.sequences, sequence), self.tokens + len(sequence.token_ids))

    def less_last(self) -> "_Holding":
        return _Holding(self.sequences[:-1], self.tokens - len(self.sequences[-1].token_ids))


class FairShare:
    """Shares the batch slots, the KV cache and the LoRA slots between tenants.

    A tenant's share is that of the batch or of the cache, whichever is larger, as in Dominant Resource
    Fairness. A request may preempt a tenant that still has the larger share afterwards, which that tenant
    therefore cannot undo. A tenant with nothing running may also take a turn.
    """

    def __init__(
        self,
        plan: Plan,
        kv_cache: KVCacheManager,
        lora: LoRAManager | None,
        waiting: RequestQueue[Sequence],
        running: Mapping[int, Sequence],
    ) -> None:
        self._limits = plan.limits
        self._groups = plan.model.cache_groups
        self._kv_cache = kv_cache
        self._lora = lora
        self._waiting = waiting
        self._running = running
        # Tenants that are closer than this count as level: one step alone can part them by as much.
        self._margin = plan.limits.max_batch_prefill_tokens

    def candidates(self) -> list[Sequence]:
        """Returns the requests that may start: the queue's first, and that of each tenant that is new."""
        heads = self._waiting.heads()
        return heads[:1] + [head for head in heads[1:] if self._is_new(head.request.tenant)]

    def claims(self, step: int) -> Iterator[tuple[Sequence, list[Sequence]]]:
        """Yields each candidate that lacks room, with the requests whose preemption would make enough."""
        holdings = self._holdings()
        for sequence in self.candidates():
            if victims := self._victims(sequence, holdings, step):
                yield sequence, victims

    def last_in_line(self) -> Sequence:
        """Returns the request to preempt when the running ones outgrow the KV cache."""
        return max(self._holdings().values(), key=lambda holding: holding.tokens).sequences[-1]

    def is_shut_out(self, tenant: str) -> bool:
        """Returns whether the tenant has no request running."""
        return all(each.request.tenant != tenant for each in self._running.values())

    def _holdings(self) -> dict[str, _Holding]:
        by_tenant: dict[str, list[Sequence]] = {}
        for sequence in sorted(self._running.values(), key=lambda each: each.request.priority):
            by_tenant.setdefault(sequence.request.tenant, []).append(sequence)
        return {
            tenant: _Holding(tuple(sequences), sum([len(each.token_ids) for each in sequences]))
            for tenant, sequences in by_tenant.items()
        }

    def _victims(self, claimant: Sequence, holdings: Mapping[str, _Holding], step: int) -> list[Sequence]:
        tenant = claimant.request.tenant
        own = holdings.get(tenant, _Holding())
        if any(each.num_unscheduled > 1 for each in own.sequences):
            return []  # its next prompt can wait for this one, and may yet find its blocks cached
        wanted = self._share(own.plus(claimant))
        # A fork is a new request for each token of a beam, and would take a turn for each.
        is_due = step - claimant.last_step >= _STEPS_BETWEEN_TURNS or not claimant.last_step
        takes_turn = is_due and not own.sequences and claimant.parent_id is None

        def can_give(holding: _Holding) -> bool:
            if not holding.sequences:
                return False
            last = holding.sequences[-1]
            has_had_turn = step - last.started_step >= _MIN_TURN_STEPS and last.has_advanced
            return self._share(holding.less_last()) >= wanted or (takes_turn and has_had_turn)

        others = {name: each for name, each in holdings.items() if self._may_preempt(tenant, name)}
        victims: list[Sequence] = []
        freed = [Counter[int]() for _ in self._groups]
        while not self._has_room(claimant, victims, freed):
            if not (givers := [name for name, holding in others.items() if can_give(holding)]):
                return []
            giver = max(givers, key=lambda name: self._share(others[name]))
            victims.append(others[giver].sequences[-1])
            others[giver] = others[giver].less_last()
            for counts, table in zip(freed, victims[-1].block_tables.groups, strict=True):
                counts.update(table)
        return victims

    def _may_preempt(self, tenant: str, other: str) -> bool:
        """Tenants that both have a backlog, and are level, just take the room of the requests that end."""
        lead = self._waiting.lead(other, tenant)
        return other != tenant and (lead is None or lead >= self._margin or self._is_new(tenant))

    def _is_new(self, tenant: str) -> bool:
        return self._waiting.charged(tenant) < self._margin

    def _share(self, holding: _Holding) -> float:
        limits = self._limits
        return max(
            len(holding.sequences) / limits.max_batch_size, holding.tokens / limits.max_batch_total_tokens
        )

    def _has_room(self, claimant: Sequence, victims: list[Sequence], freed: Iterable[Counter[int]]) -> bool:
        """Returns whether a request can start without the victims, even if none of its prompt is cached."""
        limits, staying = self._limits, len(self._running) - len(victims)
        if staying >= limits.max_batch_size:
            return False
        if self._lora is not None and (adapter := claimant.request.adapter):
            in_use = [each.request.adapter for each in set(self._running.values()).difference(victims)]
            if not self._lora.can_activate(adapter, in_use):
                return False
        blocks = ceil_div(len(claimant.token_ids), limits.block_size)
        for pool, group, counts in zip(self._kv_cache.pools, self._groups, freed, strict=True):
            # A block that a request shares with one that stays is not freed.
            gain = sum(
                block != NULL_BLOCK and pool.ref_counts[block] == count for block, count in counts.items()
            )
            if pool.num_free + gain < min(blocks, limits.request_blocks(group)) + staying:
                return False
        return True
