"""The engine's busy loop, which takes commands from a queue and gives idle time to warmup and training."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from tgi_server.engine.core import EngineCore
from tgi_server.engine.structured_output import GrammarMatcher
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.heartbeat import Heartbeat, Phase
from tgi_server.protocol.messages import FIRST_GUEST_ID, Command, Output, Request, Update
from tgi_server.utils.background import run_in_background

logger = logging.getLogger(__name__)

Listener = Callable[[Update], None]
ResultT = TypeVar("ResultT")

# A client that sends one request after another leaves gaps that are too short for warming a bucket.
_IDLE_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.25


class EngineCoreLoop:
    """Steps an engine on the thread that calls `run`. The other public methods are for other threads."""

    def __init__(
        self, engine: EngineCore, heartbeat: Heartbeat | None = None, step_phase: Phase = Phase.SERVING
    ) -> None:
        """`step_phase` is what the watchdog is told while the device runs work that is already compiled."""
        self.engine = engine
        self._step_phase = step_phase
        self._heartbeat = Heartbeat() if heartbeat is None else heartbeat
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._listener: Listener | None = None
        self._guests: list[Listener] = []
        self._was_serving = self._is_blocked = self._is_stopped = False
        self._compiling: dict[int, Future[GrammarMatcher | None]] = {}  # by request id
        if engine.grammars is not None:
            engine.grammars.load()

    def attach(self, listener: Listener, *, is_guest: bool = False) -> None:
        """Sends the listener the engine's status and all later updates.

        The front end's listener replaces the previous one, whose requests are cancelled. A guest, such as
        the static benchmark, listens beside it and cancels its own requests.
        """
        self._inbox.put(partial(self._attach, listener, is_guest))

    def detach(self, listener: Listener) -> None:
        self._inbox.put(partial(self._detach, listener))

    def send(self, command: Command) -> None:
        # The time is taken now, since the inbox is read only between steps.
        self._inbox.put(partial(self._handle, command, time.monotonic()))

    def call(self, function: Callable[[], ResultT]) -> "Future[ResultT]":
        """Runs a function on the engine's thread, between two steps."""
        result: Future[ResultT] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except RequestError as error:
                result.set_exception(error)

        self._inbox.put(run)
        return result

    def stop(self) -> None:
        self._is_stopped = True
        self.send(Command())

    def run(self) -> None:
        engine, warmup, heartbeat = self.engine, self.engine.warmup, self._heartbeat
        while not self._is_stopped:
            self._read_inbox()
            if warmup.done and not engine.pooling.is_due and self._train():
                continue
            is_serving = warmup.ready and engine.has_work
            if is_serving:
                heartbeat.phase = Phase.COMPILING if warmup.is_off else self._step_phase
                self._emit(update := engine.step())
                self._is_blocked = update.step is None and not (
                    engine.connector and engine.connector.has_loads
                )
                # A queue that never moves is a stall too, unless it waits for another engine.
                if not self._is_blocked or (
                    engine.remote_connector and engine.remote_connector.waits_for_peer
                ):
                    heartbeat.beat(Phase.SERVING)
            if warmup.is_due_under_load if is_serving else not warmup.done:
                heartbeat.beat(Phase.COMPILING)
                warmup.warm_next()
                heartbeat.beat(Phase.SERVING if warmup.ready else Phase.COMPILING)
                self._emit(Update(status=engine.status()))
            self._was_serving = is_serving

    def _train(self) -> bool:
        """Runs one unit of fine-tuning if there is time for it, and returns whether it did."""
        if (training := self.engine.training) is None or not training.has_job:
            return False
        self._heartbeat.phase = Phase.COMPILING if training.may_compile else self._step_phase
        if has_run := training.run_unit():
            self._heartbeat.beat(Phase.SERVING)
        return has_run

    def _read_inbox(self) -> None:
        while not self._is_stopped:
            if self.engine.warmup.ready and not self.engine.has_work:
                self._heartbeat.beat(Phase.SERVING)
            try:
                action = self._inbox.get(timeout=self._inbox_timeout())
            except queue.Empty:
                return
            self._is_blocked = False
            action()

    def _inbox_timeout(self) -> float:
        """Returns how long to wait for a command before doing something else."""
        engine = self.engine
        if engine.has_work:
            return _IDLE_SECONDS if self._is_blocked else 0
        if engine.warmup.done:
            return 0 if engine.training and engine.training.has_job else _HEARTBEAT_SECONDS
        return _IDLE_SECONDS if self._was_serving else 0

    def _attach(self, listener: Listener, is_guest: bool) -> None:
        if is_guest:
            self._guests.append(listener)
        else:
            self._replace_listener(listener)
        self._emit(Update(status=self.engine.status()))

    def _detach(self, listener: Listener) -> None:
        if listener in self._guests:
            self._guests.remove(listener)
        elif listener is self._listener:
            self._replace_listener(None)
        self._report([])

    def _replace_listener(self, listener: Listener | None) -> None:
        for request_id in [*self.engine.request_ids(), *self._compiling]:
            if 0 <= request_id < FIRST_GUEST_ID:  # beams have negative ids, and end with their search
                self._cancel(request_id)
        self._listener = listener

    def _handle(self, command: Command, sent_at: float) -> None:
        refusals = []
        for request in command.submit:
            if request.grammar is None:
                refusals += self._add(request, sent_at)
            else:
                self._compile_grammar(request, sent_at)
        for request_id in command.cancel:
            self._cancel(request_id)
        self._report(refusals)

    def _add(
        self, request: Request, sent_at: float, matcher: "Future[GrammarMatcher | None] | None" = None
    ) -> list[Output]:
        """Adds a request to the engine, and returns its refusal if there is one."""
        try:
            self.engine.add(request, matcher.result() if matcher else None, sent_at)
        except RequestError as error:
            return [Output(request_id=request.id, error=str(error))]
        except Exception:
            logger.exception("Request %d could not be started.", request.id)
            return [Output(request_id=request.id, error="It could not be started; the log has the cause.")]
        return []

    def _compile_grammar(self, request: Request, sent_at: float) -> None:
        matcher = self._compiling[request.id] = run_in_background(self.engine.compile_grammar, request)

        def add_unless_cancelled() -> None:
            if self._compiling.get(request.id) is matcher:
                self._report(self._add(request, sent_at, self._compiling.pop(request.id)))

        matcher.add_done_callback(lambda _: self._inbox.put(add_unless_cancelled))

    def _cancel(self, request_id: int) -> None:
        if self._compiling.pop(request_id, None) is None:
            self.engine.cancel(request_id)

    def _report(self, refusals: list[Output]) -> None:
        # If there is work to do, the next step's update brings the status.
        if refusals or not self.engine.has_work:
            self._emit(Update(status=self.engine.status(), outputs=tuple(refusals)))

    def _emit(self, update: Update) -> None:
        self._heartbeat.was_ready |= update.status.ready
        for listener in filter(None, (self._listener, *self._guests)):
            listener(update)
