"""The bounds on work in progress. What would pass one is refused at once, and never queued."""

import asyncio
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import TypeVar

from tgi_server.frontend.chat.template import TemplateLimitError, time_limit
from tgi_server.protocol.errors import OverloadedError

ResultT = TypeVar("ResultT")

# Bytes of a body. Tokenizing takes about a second for each megabyte.
_LANE_STARTS = (2**15, 2**19)
_QUICK_TEMPLATE_SECONDS = 0.05


class Budget:
    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.taken = 0
        self._unit = unit

    def take(self, count: int) -> None:
        if self.taken + count > self.limit:
            raise OverloadedError(
                f"Model is overloaded: it takes {self.limit} {self._unit} at once; try again later"
            )
        self.taken += count

    def give_back(self, count: int) -> None:
        self.taken -= count


class Workers:
    """Threads for templates, tokens and grammars, in lanes by size: no request waits for a far larger one."""

    def __init__(self, threads: int) -> None:
        # The largest go one at a time, as each can take hundreds of megabytes.
        self._lanes = [ThreadPoolExecutor(count, "tokenize") for count in (threads, threads, 1)]
        self._slow_templates = ThreadPoolExecutor(1, "slow-template")

    async def run(self, body_bytes: int, work: Callable[[], ResultT]) -> ResultT:
        """Runs the work, and starts it again in a lane apart if its chat template turns out to be slow."""
        loop, short_limit = asyncio.get_running_loop(), Context()
        short_limit.run(time_limit.set, _QUICK_TEMPLATE_SECONDS)
        try:
            return await loop.run_in_executor(
                self._lanes[bisect(_LANE_STARTS, body_bytes)], short_limit.run, work
            )
        except TemplateLimitError:
            return await loop.run_in_executor(self._slow_templates, work)
