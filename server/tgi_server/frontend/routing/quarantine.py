"""Requests that crashed the engine. Clients retry, and each try would cost everyone several restarts."""

import time

from msgspec.structs import replace

from tgi_server.protocol.messages import Request

_MOST_KEPT = 1024
# The fault may have been the card's after all.
_KEPT_SECONDS = 3600


class Quarantine:
    def __init__(self) -> None:
        self._kept_until: dict[int, float] = {}

    def __contains__(self, request: Request) -> bool:
        return bool(self._kept_until) and self._kept_until.get(_key(request), 0) > time.monotonic()

    def add(self, request: Request) -> None:
        self._kept_until[_key(request)] = time.monotonic() + _KEPT_SECONDS
        if len(self._kept_until) > _MOST_KEPT:
            del self._kept_until[next(iter(self._kept_until))]


def _key(request: Request) -> int:
    """Without what differs from one try to the next."""
    return hash(replace(request, id=0, traceparent=None, sampling=replace(request.sampling, seed=0)))
