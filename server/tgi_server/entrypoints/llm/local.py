"""One rank, on a thread of this process."""

import asyncio
import contextlib
import gc
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

from tgi_server.config.config import Config
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.entrypoints.llm.backend import Backend
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.startup import assemble_from
from tgi_server.executor.supervision.child_main import THREAD_STACK_BYTES
from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.messages import Command, Request, Update

_POLL_SECONDS = 0.1


class _Link:
    def __init__(self, loop: EngineCoreLoop) -> None:
        self._loop = loop

    def submit(self, request: Request) -> None:
        self._loop.send(Command(submit=(request,)))

    def cancel(self, request_id: int) -> None:
        self._loop.send(Command(cancel=(request_id,)))


@contextlib.asynccontextmanager
async def open_local(config: Config, dispatcher: Dispatcher) -> AsyncIterator[Backend]:
    threading.stack_size(THREAD_STACK_BYTES)
    thread = _EngineThread(config)
    thread.start()
    try:
        loop, backend = await asyncio.wrap_future(thread.opened)
        tell = asyncio.get_running_loop().call_soon_threadsafe

        def deliver(update: Update) -> None:
            for output in update.outputs:
                dispatcher.deliver(output)

        def listen(update: Update) -> None:
            if update.outputs:
                tell(deliver, update)

        loop.attach(listen)
        dispatcher.attach(Replica(_Link(loop)))
        yield backend
    finally:
        thread.stop()
        thread.join()  # at exit, no other thread could start to wait for it


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A start makes a million lasting objects, and would search them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _EngineThread(threading.Thread):
    """All that touches the device happens here, as some devices keep their state by thread."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="engine", daemon=True)
        self.opened: Future[tuple[EngineCoreLoop, Backend]] = Future()
        self._ended: Future[None] = Future()
        self._config = config
        self._loop: EngineCoreLoop | None = None
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        if self._loop is not None:
            self._loop.stop()

    def run(self) -> None:
        self.opened.set_running_or_notify_cancel()
        try:
            self._serve()
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, StopIteration):  # no task can take these
                error = RuntimeError(repr(error)).with_traceback(error.__traceback__)
            (self._ended if self.opened.done() else self.opened).set_exception(error)

    def _serve(self) -> None:
        with _without_collecting():
            engine_config = create_engine_config(self._config)
            engine, info = assemble_from(engine_config)
            while not engine.warmup.ready and not self._is_stopping:
                engine.warmup.warm_next()
        self._loop = loop = EngineCoreLoop(engine)
        calls = engine.remote_calls()

        async def ask(name: str, data: bytes) -> bytes:
            return await asyncio.to_thread(calls[name], data)

        async def watch() -> None:
            await asyncio.shield(asyncio.wrap_future(self._ended))

        async def finish_warmup() -> None:
            while not engine.warmup.done and not self._ended.done():
                await asyncio.sleep(_POLL_SECONDS)

        if not self._is_stopping:
            validator = Validator.for_engine(info, engine_config.config)
            self.opened.set_result((loop, Backend(info, validator, ask, watch, finish_warmup)))
            loop.run()
