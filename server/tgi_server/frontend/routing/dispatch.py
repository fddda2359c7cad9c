"""Sees each request through to its end, whatever happens to the engines.

A request whose engine dies goes on from the tokens that it has. One that was there at two deaths is a
suspect, and first runs alone for a few tokens. If an engine twice dies in such a trial, the request fails.

Where replicas have roles, one reads the prompt and gives the first token, and another takes over from it.
"""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tgi_server.config.parallel import Role
from tgi_server.frontend.routing.balance import Replica, choose
from tgi_server.frontend.routing.quarantine import Quarantine
from tgi_server.frontend.tracing import current_traceparent
from tgi_server.protocol.errors import GenerationError, RequestError
from tgi_server.protocol.messages import Output, Request, Source

logger = logging.getLogger(__name__)

_DEATHS_TO_SUSPECT = 2
_DEATHS_TO_CONVICT = 2  # alone; one could be chance
# A prefill and some decoding. Each further death makes it longer, for a request that kills only later.
_TRIAL_TOKENS = 4
_CULPRIT = "this request keeps crashing or hanging the engine; change it, and report the server's log"


class Listener(Protocol):
    """The calls come from the loop that serves all requests, so none may wait."""

    def receive(self, output: Output) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def generated_ids(self) -> Sequence[int]: ...


class _Submission(NamedTuple):
    replica: Replica
    id: int  # new for each, so that late outputs of the last one are told apart
    keeps_blocks: bool


class Job:
    """A request, across all its submissions."""

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request = request
        self.listener = listener
        self.at: _Submission | None = None
        self.kept_at: _Submission | None = None
        self.unread_tokens = 0
        self.deaths = self.deaths_alone = 0
        self.trial_tokens = 0  # still to go


class Dispatcher:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._replicas: list[Replica] = []
        self._jobs: dict[Job, None] = {}  # in order of arrival
        self._submitted: dict[int, Job] = {}
        self._on_trial: Job | None = None
        self._culprits = Quarantine()

    @property
    def held(self) -> int:
        return len(self._jobs) - len(self._submitted)

    @property
    def holds_trial(self) -> bool:
        return self._on_trial is not None

    def submit(self, request: Request, listener: Listener) -> Job:
        if request in self._culprits:
            raise GenerationError(_CULPRIT)
        if (traceparent := current_traceparent.get()) is not None:
            request = replace(request, traceparent=traceparent)
        self._jobs[job := Job(request, listener)] = None
        self._place(job)
        return job

    def cancel(self, job: Job) -> None:
        """Does nothing for a request that has ended."""
        if job in self._jobs:
            self._withdraw(job)
            self._end(job)

    def fail_all(self, error: RequestError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def attach(self, replica: Replica) -> None:
        self._replicas.append(replica)
        self._resume()

    def detach(self, replica: Replica) -> None:
        """It has died."""
        self._replicas.remove(replica)
        for job in self._jobs_at(replica):
            self._withdraw(job)
            job.deaths += 1
            if job.deaths >= _DEATHS_TO_SUSPECT:
                job.trial_tokens = _TRIAL_TOKENS ** (job.deaths - 1)
            if job is self._on_trial:
                self._on_trial = None
                job.deaths_alone += 1
                if job.deaths_alone >= _DEATHS_TO_CONVICT:
                    logger.error("Request %d fails: engines keep dying with it alone.", job.request.id)
                    self._culprits.add(job.request)
                    self._fail(job, GenerationError(_CULPRIT))
        self._resume()

    def deliver(self, output: Output) -> None:
        # A cancelled request's outputs may still be on their way.
        if (job := self._submitted.get(output.request_id)) is None:
            return
        if job.unread_tokens or job.kept_at:
            self._note_start(job)
        if output.finish_reason is not None or output.error is not None:
            output = self._note_end(job, output)
        if output.error is not None:
            job.listener.fail(GenerationError(output.error))
            return
        try:
            job.listener.receive(output)
        except Exception:  # one request's fault must not end the stream of all
            logger.exception("Could not read an output of request %d.", job.request.id)
            self._fail(job, GenerationError("the engine's output could not be read"))
        if job.kept_at:
            self._place(job)
        elif job is self._on_trial:
            job.trial_tokens -= 1
            if not job.trial_tokens:
                self._withdraw(job)
                self._on_trial = None
                self._resume()

    def _resume(self) -> None:
        """Starts the next trial, on a replica that it clears for that, and places all that was held."""
        if self._on_trial is None and self._replicas:
            self._on_trial = next((job for job in self._jobs if job.trial_tokens), None)
            if self._on_trial is not None:
                court = min(self._replicas, key=lambda replica: replica.requests)
                for job in self._jobs_at(court):
                    self._withdraw(job)
                self._send(self._on_trial, court, self._so_far(self._on_trial))
        for job in self._jobs:
            if job.at is None and not job.trial_tokens:
                self._place(job)

    def _place(self, job: Job) -> None:
        """A role is a preference: when no replica has the one that is wanted, the others do its work."""
        court = self._on_trial and self._on_trial.at and self._on_trial.at.replica
        if not (free := [replica for replica in self._replicas if replica is not court]):
            self._release(job)
            return
        readers, writers = (_with_role(free, role) for role in ("prefill", "decode"))
        request, count = self._so_far(job), len(job.listener.generated_ids()) + 1
        if job.kept_at and writers:
            source = Source(address=job.kept_at.replica.address, request_id=job.kept_at.id)
            request, free = replace(request, source=source), writers
        elif readers and writers:
            keeps_blocks, free = count < request.max_new_tokens, readers
            request = replace(
                request, max_new_tokens=min(count, request.max_new_tokens), keeps_blocks=keeps_blocks
            )
        else:
            self._release(job)
        replica, job.unread_tokens = choose(free, request)
        self._send(job, replica, request)

    def _so_far(self, job: Job) -> Request:
        return replace(job.request, generated_ids=tuple(job.listener.generated_ids()))

    def _send(self, job: Job, replica: Replica, request: Request) -> None:
        job.at = _Submission(replica, next(self._ids), request.keeps_blocks)
        self._submitted[job.at.id] = job
        replica.requests += 1
        replica.unread_tokens += job.unread_tokens
        replica.link.submit(replace(request, id=job.at.id))

    def _note_start(self, job: Job) -> None:
        assert job.at is not None
        job.at.replica.unread_tokens -= job.unread_tokens
        job.unread_tokens = 0
        self._release(job)

    def _note_end(self, job: Job, output: Output) -> Output:
        """Of a submission. The output comes back as the listener should see it."""
        at = self._leave(job)
        job.kept_at = at if at.keeps_blocks else None
        if at.keeps_blocks and output.finish_reason == "length":
            return replace(output, finish_reason=None)
        self._release(job)
        self._end(job)
        return output

    def _leave(self, job: Job) -> _Submission:
        at = job.at
        assert at is not None
        self._note_start(job)
        del self._submitted[at.id]
        at.replica.requests -= 1
        job.at = None
        return at

    def _withdraw(self, job: Job) -> None:
        if job.at is not None:
            at = self._leave(job)
            at.replica.link.cancel(at.id)
        self._release(job)

    def _release(self, job: Job) -> None:
        if job.kept_at is not None:
            job.kept_at.replica.link.cancel(job.kept_at.id)
            job.kept_at = None

    def _jobs_at(self, replica: Replica) -> list[Job]:
        return [job for job in self._jobs if job.at is not None and job.at.replica is replica]

    def _end(self, job: Job) -> None:
        del self._jobs[job]
        if job is self._on_trial:
            self._on_trial = None
            self._resume()

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(job)
        job.listener.fail(error)


def _with_role(replicas: list[Replica], role: Role) -> list[Replica]:
    return [replica for replica in replicas if replica.role == role]
