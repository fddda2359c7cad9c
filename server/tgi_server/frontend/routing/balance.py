"""Chooses a replica for a request, by the work that it would wait for and the prompt that is cached there."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from tgi_server.config.parallel import Role
from tgi_server.protocol.messages import Request

_STRETCH_TOKENS = 32
# What a running request counts as, in prompt tokens. A cached prefix of this length outweighs one neighbour.
_REQUEST_TOKENS = 256


class Link(Protocol):
    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: int) -> None: ...


class Replica:
    """One life of one, from when it is ready. What it has cached is a guess, from what it was sent."""

    def __init__(self, link: Link, role: Role = "both", address: str = "", cache_tokens: int = 0) -> None:
        self.link = link
        self.role = role
        self.address = address
        self.requests = 0
        self.unread_tokens = 0
        self._seen: OrderedDict[int, None] = OrderedDict()  # the least recent first
        self._most_seen = cache_tokens // _STRETCH_TOKENS

    def cached_tokens(self, keys: Sequence[int]) -> int:
        return _STRETCH_TOKENS * next((at for at, key in enumerate(keys) if key not in self._seen), len(keys))

    def remember(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # as in the engine, a prefix loses its tail first
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > self._most_seen:
            self._seen.popitem(last=False)


def choose(replicas: Sequence[Replica], request: Request) -> tuple[Replica, int]:
    """With the tokens that it will have to read."""
    if len(replicas) == 1:
        return replicas[0], 0
    ids, keys = request.prompt_ids, [hash(request.cache_salt)]
    for end in range(_STRETCH_TOKENS, len(ids), _STRETCH_TOKENS):
        keys.append(hash((keys[-1], ids[end - _STRETCH_TOKENS : end])))
    offers = [(replica, len(ids) - replica.cached_tokens(keys[1:])) for replica in replicas]
    best = min(
        offers, key=lambda offer: offer[1] + offer[0].unread_tokens + _REQUEST_TOKENS * offer[0].requests
    )
    best[0].remember(keys[1:])
    return best
