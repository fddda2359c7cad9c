"""The order in which prompts enter prefill steps: by arrival, but short ones overtake long ones."""

from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter

from tgi_server.engine.kv_cache.manager import BlockTables
from tgi_server.engine.request_pool import RequestPool
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import StepBudget

_HAS_PREFILL = attrgetter("has_prefill")


class PromptOrder:
    """Offers the scheduler the prompts for each prefill step, and admits them as it takes them."""

    def __init__(self, requests: RequestPool) -> None:
        self.is_long_prompt_due = False  # short prompts overtook it in the last prefill step
        self._requests = requests

    def prompts(self, budget: StepBudget) -> Iterator[Sequence]:
        """Yields the prompts in order of arrival, admitting each only when it is asked for.

        A prompt that takes several steps gives every other step to those that may overtake it, if any.
        """
        may_overtake, self.is_long_prompt_due = not self.is_long_prompt_due, False
        for sequence in filter(
            _HAS_PREFILL, chain(list(self._requests.running.values()), iter(self._requests.admit_next, None))
        ):
            if may_overtake and _is_long(sequence, sequence.block_tables, budget):
                for other in filter(_HAS_PREFILL, self._overtakers(sequence, budget)):
                    self.is_long_prompt_due = True
                    yield other
                if self.is_long_prompt_due:
                    return
            yield sequence

    def _overtakers(self, long: Sequence, budget: StepBudget) -> Iterator[Sequence]:
        """Yields the prompts behind a long one that are short, more urgent, or another tenant's."""
        tenant, running = long.request.tenant, list(self._requests.running.values())
        behind = running[running.index(long) + 1 :]
        if self._requests.has_several_tenants:
            busy = {each.request.tenant for each in running if each.has_prefill}
            for sequence in self._requests.fair_share.candidates():
                if sequence.request.tenant not in busy and self._requests.admit(sequence):
                    yield sequence
            others = [each for each in behind if each.request.tenant != tenant]
            yield from sorted(others, key=attrgetter("last_step"))

        def may_overtake(sequence: Sequence, prefix: BlockTables) -> bool:
            return sequence.request.priority < long.request.priority or not _is_long(sequence, prefix, budget)

        for sequence in behind:
            if sequence.request.tenant == tenant and may_overtake(sequence, sequence.block_tables):
                yield sequence
        for sequence in list(
            islice(self._requests.waiting, len(self._requests.free_slots) and budget.requests)
        ):
            if may_overtake(sequence, self._requests.kv_cache.cached_prefix(sequence.prefix_hashes())):
                if self._requests.admit(sequence) is None:
                    return
                yield sequence


def _is_long(sequence: Sequence, prefix: BlockTables, budget: StepBudget) -> bool:
    """Returns whether the tokens after a sequence's cached prefix take more than one step."""
    return len(sequence.token_ids) - prefix.num_computed_tokens > budget.prefill_tokens
