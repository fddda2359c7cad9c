"""Load balancing: chooses a replica by its pending work and by how much of the prompt it has cached."""

from collections import OrderedDict
from collections.abc import Sequence

from tgi_server.config.parallel import Role
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.protocol.messages import Request

_CHUNK_TOKENS = 32  # prefixes are matched in chunks of this size
# The cost of a running request, in prompt tokens: a cached prefix of this length outweighs one request.
_REQUEST_TOKENS = 256


class Replica:
    """A replica's routing state, which is reset on restart. Its cache is estimated from what it was sent."""

    def __init__(
        self, client: EngineClient, role: Role = "both", address: str = "", cache_tokens: int = 0
    ) -> None:
        self.client = client
        self.role = role
        self.address = address
        self.requests = 0
        self.prefill_tokens = 0  # prompt tokens that it has yet to prefill
        self._chunks: OrderedDict[int, None] = OrderedDict()  # the least recent first
        self._max_chunks = cache_tokens // _CHUNK_TOKENS

    def cached_tokens(self, keys: Sequence[int]) -> int:
        return _CHUNK_TOKENS * next((at for at, key in enumerate(keys) if key not in self._chunks), len(keys))

    def remember(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # as in the engine, a prefix loses its tail first
            self._chunks[key] = None
            self._chunks.move_to_end(key)
        while len(self._chunks) > self._max_chunks:
            self._chunks.popitem(last=False)


def choose(replicas: Sequence[Replica], request: Request) -> tuple[Replica, int]:
    """Returns the best replica, and the number of prompt tokens that it will have to prefill."""
    if len(replicas) == 1:
        return replicas[0], 0
    ids, keys = request.prompt_ids, [hash(request.cache_salt)]
    for end in range(_CHUNK_TOKENS, 0 if request.pooling else len(ids), _CHUNK_TOKENS):  # it caches nothing
        keys.append(hash((keys[-1], ids[end - _CHUNK_TOKENS : end])))
    candidates = [(replica, len(ids) - replica.cached_tokens(keys[1:])) for replica in replicas]
    best = min(
        candidates, key=lambda pair: pair[1] + pair[0].prefill_tokens + _REQUEST_TOKENS * pair[0].requests
    )
    best[0].remember(keys[1:])
    return best
