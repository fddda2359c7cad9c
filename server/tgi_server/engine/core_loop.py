"""Drives an engine from a queue of commands, and gives warmup the time that is left."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from tgi_server.engine.core import EngineCore
from tgi_server.engine.guide import GrammarMatcher
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.heartbeat import Heartbeat, Phase
from tgi_server.protocol.messages import FIRST_GUEST_ID, Command, Output, Request, Update
from tgi_server.utils.background import run_in_background

logger = logging.getLogger(__name__)

Listener = Callable[[Update], None]
ResultT = TypeVar("ResultT")

# A client that sends one request after another leaves gaps too short to be worth a warmup.
_IDLE_SECONDS = 0.05
_BEAT_SECONDS = 0.25


class _Attach(NamedTuple):
    listener: Listener
    is_guest: bool


class _Detach(NamedTuple):
    listener: Listener


class _Sent(NamedTuple):
    command: Command
    at: float  # it is read only between steps


class _Compiled(NamedTuple):
    request: Request
    sent_at: float
    guide: "Future[GrammarMatcher | None]"


class _Call(NamedTuple):
    function: Callable[[], Any]
    result: "Future[Any]"


_Item = _Sent | _Attach | _Detach | _Compiled | _Call


class EngineCoreLoop:
    """`run` takes its thread; the other methods are for other threads."""

    def __init__(
        self, engine: EngineCore, heartbeat: Heartbeat | None = None, step_phase: Phase = Phase.SERVING
    ) -> None:
        """`step_phase` is what the watchdog is told while the device runs work that is already compiled."""
        self.engine = engine
        self._step_phase = step_phase
        self._heartbeat = Heartbeat() if heartbeat is None else heartbeat
        self._inbox: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._listener: Listener | None = None
        self._guests: list[Listener] = []
        self._was_serving = self._is_blocked = self._is_stopped = False
        self._compiling: dict[int, Future[GrammarMatcher | None]] = {}
        if engine.guides is not None:
            engine.guides.load()
        for plugin in engine.plugins:
            plugin.between_steps = lambda function: self.call(function).result()

    def attach(self, listener: Listener, *, is_guest: bool = False) -> None:
        """Sends it the status and all later updates. Unless it is a guest, it replaces the earlier listener,
        whose requests are dropped. A guest cancels its own."""
        self._inbox.put(_Attach(listener, is_guest))

    def detach(self, listener: Listener) -> None:
        self._inbox.put(_Detach(listener))

    def send(self, command: Command) -> None:
        self._inbox.put(_Sent(command, time.monotonic()))

    def call(self, function: Callable[[], ResultT]) -> "Future[ResultT]":
        """Between two steps."""
        self._inbox.put(call := _Call(function, Future()))
        return call.result

    def stop(self) -> None:
        self._is_stopped = True
        self.send(Command())

    def run(self) -> None:
        engine, warmup, heartbeat = self.engine, self.engine.warmup, self._heartbeat
        while not self._is_stopped:
            self._read_inbox()
            if warmup.done and self._lend_turn():
                continue
            serving = warmup.ready and engine.has_work
            if serving:
                heartbeat.phase = Phase.COMPILING if warmup.is_off else self._step_phase
                self._emit(update := engine.step())
                for plugin in engine.plugins:
                    plugin.after_step(update)
                self._is_blocked = update.step is None
                # A queue that never moves is a stall too.
                if not self._is_blocked or any(plugin.waits_for_others() for plugin in engine.plugins):
                    heartbeat.beat(Phase.SERVING)
            if warmup.is_due_under_load if serving else not warmup.done:
                heartbeat.beat(Phase.COMPILING)
                warmup.warm_next()
                heartbeat.beat(Phase.SERVING if warmup.ready else Phase.COMPILING)
                self._emit(Update(status=engine.status()))
            self._was_serving = serving

    def _lend_turn(self) -> bool:
        for plugin in self.engine.plugins:
            if plugin.is_busy:
                self._heartbeat.phase = Phase.COMPILING if plugin.may_compile else self._step_phase
                if plugin.take_turn():
                    self._heartbeat.beat(Phase.SERVING)
                    return True
        return False

    def _read_inbox(self) -> None:
        while not self._is_stopped:
            if self.engine.warmup.ready and not self.engine.has_work:
                self._heartbeat.beat(Phase.SERVING)
            try:
                item = self._inbox.get(timeout=self._patience())
            except queue.Empty:
                return
            self._is_blocked = False
            if isinstance(item, _Call):
                _run_call(item)
            else:
                self._handle(item)

    def _patience(self) -> float:
        """How long to wait for a command before doing something else."""
        if self.engine.has_work:
            return _IDLE_SECONDS if self._is_blocked else 0
        if self.engine.warmup.done:
            return 0 if any(plugin.is_busy for plugin in self.engine.plugins) else _BEAT_SECONDS
        return _IDLE_SECONDS if self._was_serving else 0

    def _handle(self, item: _Sent | _Attach | _Detach | _Compiled) -> None:
        engine, refusals = self.engine, []
        if isinstance(item, _Sent):
            for request in item.command.submit:
                if request.grammar is None:
                    refusals += self._add(request, item.at)
                else:
                    self._compile(request, item.at)
            for request_id in item.command.cancel:
                self._cancel(request_id)
        elif isinstance(item, _Compiled):
            if self._compiling.get(item.request.id) is item.guide:
                refusals += self._add(item.request, item.sent_at, self._compiling.pop(item.request.id))
        elif isinstance(item, _Attach) and item.is_guest:
            self._guests.append(item.listener)
        elif item.listener in self._guests:
            self._guests.remove(item.listener)
        elif isinstance(item, _Attach) or item.listener is self._listener:
            for request_id in [*engine.request_ids(), *self._compiling]:
                if request_id < FIRST_GUEST_ID:
                    self._cancel(request_id)
            self._listener = item.listener if isinstance(item, _Attach) else None
        # With work to do, the next step's update brings the status.
        if refusals or isinstance(item, _Attach) or not engine.has_work:
            self._emit(Update(status=engine.status(), outputs=tuple(refusals)))

    def _add(
        self, request: Request, sent_at: float, guide: "Future[GrammarMatcher | None] | None" = None
    ) -> list[Output]:
        """The refusal, if there is one."""
        try:
            self.engine.add(request, guide.result() if guide else None, sent_at)
        except RequestError as error:
            return [Output(request_id=request.id, error=str(error))]
        except Exception:
            logger.exception("Request %d could not be started.", request.id)
            return [Output(request_id=request.id, error="It could not be started; the log has the cause.")]
        return []

    def _compile(self, request: Request, sent_at: float) -> None:
        future = self._compiling[request.id] = run_in_background(self.engine.make_guide, request)
        future.add_done_callback(lambda _: self._inbox.put(_Compiled(request, sent_at, future)))

    def _cancel(self, request_id: int) -> None:
        if self._compiling.pop(request_id, None) is None:
            self.engine.cancel(request_id)

    def _emit(self, update: Update) -> None:
        self._heartbeat.was_ready |= update.status.ready
        for listener in filter(None, (self._listener, *self._guests)):
            listener(update)


def _run_call(call: _Call) -> None:
    try:
        call.result.set_result(call.function())
    except RequestError as error:
        call.result.set_exception(error)
