"""Limits the work in progress. Work that would exceed a limit is refused at once, and never queued."""

import asyncio
import sys
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import TypeVar

from tgi_server.frontend.chat.template import TemplateLimitError, time_limit
from tgi_server.protocol.errors import OverloadedError

ResultT = TypeVar("ResultT")

# The body sizes, in bytes, at which the next pool takes over. Tokenizing takes about a second a megabyte.
_POOL_THRESHOLDS = (2**15, 2**19)
_QUICK_TEMPLATE_SECONDS = 0.05


class Budget:
    """Counts how much of something is in use, and refuses more than `limit`."""

    def __init__(self, limit: int = sys.maxsize, unit: str = "") -> None:
        self.limit = limit
        self.taken = 0
        self._unit = unit

    def take(self, count: int) -> None:
        if self.taken + count > self.limit:
            raise OverloadedError(
                f"Model is overloaded: it takes {self.limit} {self._unit} at once; try again later"
            )
        self.taken += count

    def release(self, count: int) -> None:
        self.taken -= count


class TokenizerPool:
    """Threads for chat templates and tokenizing, pooled by size: no request waits for a far larger one."""

    def __init__(self, threads: int) -> None:
        # The largest go one at a time, as each can take hundreds of megabytes.
        self._pools = [ThreadPoolExecutor(count, "tokenize") for count in (threads, threads, 1)]
        self._slow_templates = ThreadPoolExecutor(1, "slow-template")

    async def run(self, body_bytes: int, work: Callable[[], ResultT]) -> ResultT:
        """Runs the work, and starts it again on a separate thread if its chat template proves slow."""
        loop, short_limit = asyncio.get_running_loop(), Context()
        short_limit.run(time_limit.set, _QUICK_TEMPLATE_SECONDS)
        try:
            return await loop.run_in_executor(
                self._pools[bisect(_POOL_THRESHOLDS, body_bytes)], short_limit.run, work
            )
        except TemplateLimitError:
            return await loop.run_in_executor(self._slow_templates, work)
