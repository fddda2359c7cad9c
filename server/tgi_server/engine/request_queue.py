"""The queue of waiting requests, which serves tenants fairly by tokens, and a tenant's own by priority."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Generic, Protocol, TypeVar

from tgi_server.protocol.messages import Request


class HasRequest(Protocol):
    @property
    def request(self) -> Request: ...


ItemT = TypeVar("ItemT", bound=HasRequest)


class _TenantQueue(Generic[ItemT]):
    def __init__(self, tokens: int) -> None:
        self.entries: list[tuple[int, int, ItemT]] = []  # sorted by priority, and then by position
        self.tokens = self.initial_tokens = tokens

    def projected(self) -> Iterator[tuple[int, ItemT]]:
        """Yields each item with the tenant's count of tokens once the prompts before it are charged."""
        tokens = self.tokens
        for _, _, item in self.entries:
            yield tokens, item
            tokens += len(item.request.prompt_ids)


class RequestQueue(Generic[ItemT]):
    """Serves first the tenant that has been charged the fewest tokens, as in the Virtual Token Counter.

    A tenant has a count only while it has requests waiting, and starts level with the least served. So it
    can neither save up a claim while it is idle, nor owe for what it used while nobody else waited.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, _TenantQueue[ItemT]] = {}  # the one that has waited longest first
        self._entries: dict[int, tuple[int, int, ItemT]] = {}  # by request id
        self._positions = itertools.count(1)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[ItemT]:
        """Yields the items in the order of service. The queue must not change meanwhile."""
        queues = [queue.projected() for queue in self._tenants.values()]
        return map(itemgetter(1), heapq.merge(*queues, key=itemgetter(0)))

    @property
    def num_tenants(self) -> int:
        return len(self._tenants)

    def add(self, item: ItemT, *, first: bool = False) -> None:
        """Queues an item behind its tenant's others of the same priority, or with `first` before them."""
        request, position = item.request, next(self._positions)
        if (queue := self._tenants.get(request.tenant)) is None:
            least = min((each.tokens for each in self._tenants.values()), default=0)
            queue = self._tenants[request.tenant] = _TenantQueue(least)
        self._entries[request.id] = entry = (request.priority, -position if first else position, item)
        insort(queue.entries, entry)

    def peek(self) -> ItemT:
        """Returns the item to serve next. The queue must not be empty."""
        return min(self._tenants.values(), key=attrgetter("tokens")).entries[0][2]

    def heads(self) -> list[ItemT]:
        """Returns each tenant's next item, in the order of service."""
        return [queue.entries[0][2] for queue in sorted(self._tenants.values(), key=attrgetter("tokens"))]

    def remove(self, request_id: int) -> ItemT | None:
        """Takes out a request's item and returns it, if it is waiting."""
        if (entry := self._entries.pop(request_id, None)) is None:
            return None
        tenant = entry[2].request.tenant
        entries = self._tenants[tenant].entries
        del entries[bisect_left(entries, entry[:2])]
        if not entries:
            del self._tenants[tenant]
        return entry[2]

    def charge(self, tenant: str, tokens: int) -> None:
        """Counts tokens that the engine computes for a tenant."""
        if (queue := self._tenants.get(tenant)) is not None:
            queue.tokens += tokens

    def charged(self, tenant: str) -> int:
        """Returns the tokens that a waiting tenant has been charged since it began to wait."""
        return self._tenants[tenant].tokens - self._tenants[tenant].initial_tokens

    def lead(self, tenant: str, other: str) -> int | None:
        """Returns by how many tokens a tenant is ahead of a waiting one, or None if it does not wait."""
        queue = self._tenants.get(tenant)
        return None if queue is None else queue.tokens - self._tenants[other].tokens
