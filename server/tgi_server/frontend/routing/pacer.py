"""Hands on the engine's outputs, a few streams at a time. In a crowd, their tokens then share a write."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from tgi_server.protocol.messages import Output

_STREAMS_A_TURN = 48
_PAUSE_SECONDS = 0.002


class Pacer:
    def __init__(self, deliver: Callable[[Output], None]) -> None:
        self._deliver = deliver
        self._held: dict[int, list[Output]] = defaultdict(list)  # by request; the longest waiting first
        self._is_pausing = False

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self._held[output.request_id].append(output)
        if not self._is_pausing:
            self._take_turn()

    def flush(self, streams: int | None = None) -> None:
        for request_id in list(islice(self._held, streams)):
            for output in self._held.pop(request_id):
                self._deliver(output)

    def _take_turn(self) -> None:
        self.flush(_STREAMS_A_TURN)
        self._is_pausing = bool(self._held)
        if self._is_pausing:
            # It starts after the writes, so there is always time to catch up with the engine's messages.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_later, _PAUSE_SECONDS, self._take_turn)
