"""The router's batches, as lists of requests that the engine runs at its own pace.

The engine never sees a batch and never waits for a call. Its tokens gather here until the router asks.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tgi_server.entrypoints.tgi_shard.generations import GenerationWriter
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import Command, Output, Update

logger = logging.getLogger(__name__)

# Routers read at most 4 MiB. The rest of that is for the generation that crosses this mark.
_FULL_REPLY_BYTES = 2**20
# The router streams nothing during a Prefill, so one returns when others have got this many tokens.
_PREFILL_PATIENCE = 2
_UNKNOWN_BATCH = "The shard does not hold this batch: was it restarted, or cleared?"


class Member:
    """A request, until the router has heard its end. Without an answer, it was refused."""

    def __init__(self, router_id: int, answer: OutputProcessor | None = None) -> None:
        self.router_id = router_id
        self.answer = answer
        self.sent = 0
        self.error: str | None = None
        self.failed_at: float | None = None

    @property
    def has_news(self) -> bool:
        return self.answer is not None and len(self.answer.pieces) > self.sent

    def fail(self, error: str) -> None:
        logger.warning("Request %d failed: %s", self.router_id, error)
        self.error, self.failed_at = error, time.monotonic()


class News(NamedTuple):
    generations: list[Any]
    remaining: list[Member]
    waited_ns: int


class Batches:
    """`record` is for the engine's thread, and the rest for the router's calls, which may overlap."""

    def __init__(self, send: Callable[[Command], None], writer: GenerationWriter) -> None:
        self._send = send
        self._writer = writer
        self._changed = threading.Condition()
        self._batches: dict[int, list[Member]] = {}
        self._running: dict[int, Member] = {}  # by the engine's id
        self._rounds = 0  # steps that continued an answer

    def record(self, update: Update) -> None:
        if not update.outputs:
            return
        with self._changed:
            continued = [self._record_output(output) for output in update.outputs]
            self._rounds += any(continued)
            self._changed.notify_all()

    def start(self, batch_id: int | None, members: list[Member], running_id: int | None = None) -> News:
        """A batch without an id is a probe, which nobody will ask about again.

        The batch `running_id`, if one is given, is merged into the new one.
        """
        with self._changed:
            newcomers = list(members)
            if running_id is not None:
                if running_id not in self._batches:
                    raise GenerationError(_UNKNOWN_BATCH)
                members = self._batches.pop(running_id) + newcomers
            if batch_id is not None:
                self.clear(batch_id)
                self._batches[batch_id] = members
            answers = [(member, member.answer) for member in newcomers if member.answer is not None]
            self._running |= {answer.valid.request.id: member for member, answer in answers}
            self._send(Command(submit=tuple(answer.valid.request for _, answer in answers)))
            last_round = self._rounds + _PREFILL_PATIENCE
            news = self._collect(
                members,
                lambda: self._rounds >= last_round or all(one.has_news or one.error for one in newcomers),
            )
            if batch_id is None:
                self._drop(members, members)
                return news._replace(remaining=[])
            return news

    def advance(self, batch_ids: Sequence[int]) -> News:
        """Merges the batches into the first."""
        with self._changed:
            if not batch_ids or not set(batch_ids) <= self._batches.keys():
                raise GenerationError(_UNKNOWN_BATCH)
            members = self._batches[batch_ids[0]]
            for batch_id in dict.fromkeys(batch_ids):
                if batch_id != batch_ids[0]:
                    members += self._batches.pop(batch_id)
            return self._collect(
                members, lambda: any(one.has_news for one in members) or all(one.error for one in members)
            )

    def keep(self, batch_id: int, router_ids: Iterable[int]) -> list[Member]:
        with self._changed:
            members, kept = self._batches.get(batch_id, []), set(router_ids)
            self._drop(members, [member for member in members if member.router_id not in kept])
            return list(members)

    def clear(self, batch_id: int | None) -> None:
        """None clears all."""
        with self._changed:
            for each in list(self._batches) if batch_id is None else [batch_id]:
                self.keep(each, ())

    def _record_output(self, output: Output) -> bool:
        """Whether it continued an answer."""
        member = self._running.get(output.request_id)
        if member is None or member.answer is None:
            return False
        if output.error is not None:
            member.fail(output.error)
            del self._running[output.request_id]
            return False
        if member.answer.push(output).ending is not None:
            del self._running[output.request_id]
            if output.finish_reason is None:
                self._send(Command(cancel=(output.request_id,)))
        return len(member.answer.pieces) > 1

    def _collect(self, members: list[Member], is_ready: Callable[[], bool]) -> News:
        started = time.perf_counter_ns()
        self._changed.wait_for(is_ready)
        waited_ns = time.perf_counter_ns() - started
        # An error fails every request of the call, so those that failed stay listed until they are alone.
        if members and all(member.error and not member.has_news for member in members):
            errors = {str(member.error) for member in members}
            self._drop(members, members)
            # All of them get the one message, which must not quote another user's request.
            raise GenerationError(errors.pop() if len(errors) == 1 else "The shard's log has the cause.")
        generations, ended, size = [], [], 0
        for member in members:
            if member.answer is not None and member.has_news and size < _FULL_REPLY_BYTES:
                generations.append(self._writer.write(member.router_id, member.answer, member.sent))
                size += generations[-1].ByteSize()
                member.sent = len(member.answer.pieces)
                if member.answer.ending is not None:
                    ended.append(member)
        if ended or not members:
            self._drop(members, ended)
        return News(generations, list(members), waited_ns)

    def _drop(self, members: list[Member], leaving: list[Member]) -> None:
        """In place, so that a call which waits on the batch sees it."""
        gone = set(leaving)
        members[:] = [member for member in members if member not in gone]
        if cancel := tuple(engine_id for engine_id, member in self._running.items() if member in gone):
            for engine_id in cancel:
                del self._running[engine_id]
            self._send(Command(cancel=cancel))
        self._batches = {batch_id: batch for batch_id, batch in self._batches.items() if batch}
        self._changed.notify_all()
