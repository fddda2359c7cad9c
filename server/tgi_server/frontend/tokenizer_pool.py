"""The threads that render chat templates and tokenize, off the event loop."""

import asyncio
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from tgi_server.frontend.chat.template import TemplateLimitError, time_limit
from tgi_server.protocol.messages import DEFAULT_TENANT

ResultT = TypeVar("ResultT")

# The body sizes, in bytes, at which the next pool takes over. Tokenizing takes about a second a megabyte.
_POOL_THRESHOLDS = (2**15, 2**19)
_QUICK_TEMPLATE_SECONDS = 0.05


class TokenizerPool:
    """Threads for chat templates and tokenizing, pooled by size: no request waits for a far larger one."""

    def __init__(self, threads: int) -> None:
        # The largest go one at a time, as each can take hundreds of megabytes.
        self._pools = [_RoundRobinPool(count, "tokenize") for count in (threads, threads, 1)]
        self._slow_templates = _RoundRobinPool(1, "slow-template")

    async def run(
        self, body_bytes: int, work: Callable[[], ResultT], tenant: str = DEFAULT_TENANT
    ) -> ResultT:
        """Runs the work, and starts it again on a separate thread if its chat template proves slow."""
        pool, short_limit = self._pools[bisect(_POOL_THRESHOLDS, body_bytes)], Context()
        short_limit.run(time_limit.set, _QUICK_TEMPLATE_SECONDS)
        try:
            return await pool.run(tenant, partial(short_limit.run, work))
        except TemplateLimitError:
            return await self._slow_templates.run(tenant, work)


class _RoundRobinPool:
    """A thread pool in which the tenants take turns, so that none waits for another's backlog."""

    def __init__(self, threads: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._backlogs: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # the next turn first
        self._lock = threading.Lock()

    async def run(self, tenant: str, work: Callable[[], ResultT]) -> ResultT:
        future: Future[ResultT] = Future()
        with self._lock:
            self._backlogs.setdefault(tenant, deque()).append((future, work))
        self._executor.submit(self._run_next)
        try:
            return await asyncio.wrap_future(future)
        finally:
            del future  # its exception's traceback holds this frame, and the cycle would keep the prompt

    def _run_next(self) -> None:
        with self._lock:
            backlog = self._backlogs.pop(tenant := next(iter(self._backlogs)))
            future, work = backlog.popleft()
            if backlog:
                self._backlogs[tenant] = backlog
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del future
