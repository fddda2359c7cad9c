"""Opens an `AsyncLLM` on engines that this process owns, for `LLM`, `batch`, `export` and `serve`.

One rank runs on a thread of this process. Several run in processes of their own, supervised as a server's.
"""

import asyncio
import contextlib
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Concatenate, ParamSpec, TypeVar

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.engine.core import EngineCore
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.service import EngineService
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.supervision.child_main import THREAD_STACK_BYTES
from tgi_server.executor.supervision.supervisor import ENGINE_MODULE, Replicas, open_replicas
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.protocol.errors import GenerationError, StartupError
from tgi_server.protocol.heartbeat import Heartbeat, open_heartbeat
from tgi_server.protocol.messages import Command, Update
from tgi_server.protocol.rpc import EngineCalls

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
EngineFactory = Callable[[Config], EngineCore]

_POLL_SECONDS = 0.1
# Prompts in flight for each row of a step, so that the engine always has the next one at hand.
_PROMPTS_PER_ROW = 2


def load_engine(config: Config, *, records_bucket_stats: bool = False) -> EngineCore:
    return create_engine(
        create_engine_config(config, may_pool=True), records_bucket_stats=records_bucket_stats
    )


@contextlib.asynccontextmanager
async def open_async_llm(
    config: Config, *, multiprocess: bool = False, make_engine: EngineFactory = load_engine
) -> AsyncIterator[AsyncLLM]:
    """Yields a started `AsyncLLM`. If its engines fail for good, it is shut down with a `GenerationError`.

    With `multiprocess`, even one rank gets a process of its own. `make_engine` builds an in-process engine.
    """
    threading.stack_size(THREAD_STACK_BYTES)
    async with contextlib.AsyncExitStack() as stack:
        if multiprocess or ParallelLayout.of(config).size > 1 or config.parallel.ray_address:
            replicas = stack.enter_context(open_replicas(config, ENGINE_MODULE))
            scratch_dir = environment.variables()[environment.SCRATCH_NAME]
            llm = AsyncLLM(config, list(map(open_heartbeat, replicas.heartbeat_fds)), scratch_dir=scratch_dir)
            supervision = asyncio.create_task(_supervise(replicas))
        else:
            thread = _EngineThread(config, make_engine)
            thread.start()
            stack.callback(thread.stop)
            loop = await asyncio.wrap_future(thread.opened)
            # An artifact may have added settings to the engine's config.
            llm = AsyncLLM(
                loop.engine.config, [Heartbeat(address=b"in-process")], lambda _: InProcessEngineClient(loop)
            )
            supervision = asyncio.create_task(thread.watch())
        failure = asyncio.create_task(_first_of(supervision, asyncio.create_task(llm.replicas.run())))
        started = asyncio.create_task(llm.replicas.started.wait())
        stack.push_async_callback(_cancel, failure, started)
        await asyncio.wait([failure, started], return_when=asyncio.FIRST_COMPLETED)
        if failure.done():
            failure.result()
        stack.push_async_callback(_cancel, asyncio.create_task(_shut_down_after(failure, llm)))
        yield llm


async def wait_until_warm(llm: AsyncLLM) -> None:
    """Waits until every replica has compiled all its buckets, or the engines have failed."""
    while any(status.warmup_progress < 1 for status in llm.replicas.statuses):
        if llm.is_shut_down.is_set():
            return
        await asyncio.sleep(_POLL_SECONDS)


async def for_each(llm: AsyncLLM, items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Runs `work` on every item, on just enough of them at a time to keep the engines busy."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    count = _PROMPTS_PER_ROW * llm.model.info.max_batch_size * llm.config.parallel.data_parallel_size
    tasks = [asyncio.create_task(worker()) for _ in range(count)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class InProcessEngineClient(EngineClient):
    """Reaches an engine whose loop runs on another thread of this process."""

    def __init__(self, loop: EngineCoreLoop) -> None:
        super().__init__()
        self.loop = loop
        self._service = EngineService(loop)

    async def call(
        self, method: Callable[Concatenate[EngineCalls, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await asyncio.to_thread(getattr(self._service, method.__name__), *args, **kwargs)

    async def close(self) -> None:
        """Does nothing, as the engine belongs to whoever started its thread."""

    async def _exchange(self, commands: AsyncIterator[Command]) -> AsyncIterator[Update]:
        updates: asyncio.Queue[Update] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def listener(update: Update) -> None:
            event_loop.call_soon_threadsafe(updates.put_nowait, update)

        async def send() -> None:
            async for command in commands:
                self.loop.send(command)

        self.loop.attach(listener)
        sender = asyncio.create_task(send())
        try:
            while True:
                yield await updates.get()
        finally:
            sender.cancel()
            self.loop.detach(listener)


class _EngineThread(threading.Thread):
    """Builds and runs an engine. All device work happens here, as some devices keep their state by thread."""

    def __init__(self, config: Config, make_engine: EngineFactory) -> None:
        super().__init__(name="engine", daemon=True)
        self.opened: Future[EngineCoreLoop] = Future()
        self._failure: Future[None] = Future()
        self._config = config
        self._make_engine = make_engine
        self._loop: EngineCoreLoop | None = None
        self._is_stopping = False

    async def watch(self) -> None:
        """Waits for the engine's loop to fail, and raises its error."""
        await asyncio.shield(asyncio.wrap_future(self._failure))

    def stop(self) -> None:
        self._is_stopping = True
        if self._loop is not None:
            self._loop.stop()
        self.join()  # this blocks, as at exit no other thread could be started to wait

    def run(self) -> None:
        self.opened.set_running_or_notify_cancel()
        try:
            self._serve()
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, StopIteration):  # no task can take these
                error = RuntimeError(repr(error)).with_traceback(error.__traceback__)
            (self._failure if self.opened.done() else self.opened).set_exception(error)

    def _serve(self) -> None:
        with _gc_disabled():
            engine = self._make_engine(self._config)
            while not engine.warmup.ready and not self._is_stopping:
                engine.warmup.warm_next()
        self._loop = loop = EngineCoreLoop(engine)
        if not self._is_stopping:
            self.opened.set_result(loop)
            loop.run()


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Start-up makes a million lasting objects, which the collector would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


async def _supervise(replicas: Replicas) -> None:
    while replicas.poll(time.monotonic()) is None:
        await asyncio.sleep(_POLL_SECONDS)
    errors = (supervisor.error for supervisor in replicas.supervisors if supervisor.error)
    raise StartupError(
        next(errors, "The engine's processes have failed: their last lines above name the cause.")
    )


async def _first_of(*tasks: "asyncio.Task[None]") -> None:
    """Ends as the first of the tasks ends, and cancels the others."""
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await _cancel(*tasks)


async def _shut_down_after(failure: Awaitable[None], llm: AsyncLLM) -> None:
    try:
        await failure
    except Exception as error:
        logger.error("The engine has failed.", exc_info=error)
        llm.shut_down(GenerationError(f"the engine has failed ({error}); open a new LLM"))


async def _cancel(*tasks: "asyncio.Task[object]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
