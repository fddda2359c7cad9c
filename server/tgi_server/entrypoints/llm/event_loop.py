"""A thread with an event loop, so that the library works the same with or without the caller's own."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from tgi_server.protocol.errors import UnavailableError

ResultT = TypeVar("ResultT")

CLOSED = "this LLM is closed"


class EventLoopThread:
    """Runs coroutines for any thread, and cancels them when it is closed."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stack = contextlib.AsyncExitStack()
        self._calls: set[Future[Any]] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="llm", daemon=True)
        self._thread.start()

    def enter(self, context: contextlib.AbstractAsyncContextManager[ResultT]) -> ResultT:
        """Enters the context on the loop, and leaves it in `close`."""
        try:
            return self.wait(self._stack.enter_async_context(context))
        except BaseException:
            self.close()
            raise

    def start(self, work: Coroutine[Any, Any, ResultT]) -> "Future[ResultT]":
        if self._is_closed:
            work.close()
            raise UnavailableError(CLOSED)
        self._calls.add(call := asyncio.run_coroutine_threadsafe(work, self._loop))
        call.add_done_callback(self._calls.discard)
        return call

    def wait(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Runs the work and returns its result. Ctrl-C cancels that work, and nothing else."""
        call = self.start(work)
        try:
            return call.result()
        except CancelledError:
            raise UnavailableError(CLOSED) from None
        finally:
            call.cancel()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()
        closing = asyncio.run_coroutine_threadsafe(self._unwind(), self._loop)
        closing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        # The collector may call this on one of the very threads that it would wait for.
        if threading.current_thread().name not in ("llm", "engine"):
            self._thread.join()
            self._loop.close()

    async def _unwind(self) -> None:
        await self._stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
