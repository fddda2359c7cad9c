"""Sees each request through to its end, whatever happens to the engine.

A request whose engine dies goes on from the tokens that it has. One that was there at two deaths is a
suspect, and first runs alone for a few tokens. If the engine twice dies in such a trial, the request fails.
"""

import itertools
import logging
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from tgi_protocol.errors import GenerationError, RequestError
from tgi_protocol.messages import Output, Request
from tgi_router.culprits import Culprits
from tgi_router.tracing import current_traceparent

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


class Link(Protocol):
    """To one life of an engine, which is ready."""

    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: int) -> None: ...


class Job:
    """A request, across all its submissions."""

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request = request
        self.listener = listener
        self.link: Link | None = None
        self.link_id = 0  # new for each submission, so that late outputs of the last one are told apart
        self.deaths = self.deaths_alone = 0
        self.trial_tokens = 0  # still to go


class Dispatcher:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._link: Link | None = None
        self._jobs: dict[Job, None] = {}  # in order of arrival
        self._submitted: dict[int, Job] = {}
        self._on_trial: Job | None = None
        self._culprits = Culprits()

    @property
    def held(self) -> int:
        return len(self._jobs) - len(self._submitted)

    def submit(self, request: Request, listener: Listener) -> Job:
        if request in self._culprits:
            raise GenerationError(_CULPRIT)
        if (traceparent := current_traceparent.get()) is not None:
            request = replace(request, traceparent=traceparent)
        self._jobs[job := Job(request, listener)] = None
        if self._link is not None and self._on_trial is None:
            self._send(job, self._link)
        return job

    def cancel(self, job: Job) -> None:
        """Does nothing for a request that has ended."""
        if job in self._jobs:
            self._withdraw(job)
            self._end(job)

    def fail_all(self, error: RequestError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def attach(self, link: Link) -> None:
        self._link = link
        self._resume()

    def detach(self) -> None:
        """The engine has died."""
        witnesses, alone = list(self._submitted.values()), self._on_trial
        self._link = self._on_trial = None
        self._submitted.clear()
        for job in witnesses:
            job.link = None
            job.deaths += 1
            if job.deaths >= _DEATHS_TO_SUSPECT:
                job.trial_tokens = _TRIAL_TOKENS ** (job.deaths - 1)
        if alone is not None:
            alone.deaths_alone += 1
            if alone.deaths_alone >= _DEATHS_TO_CONVICT:
                logger.error("Request %d fails: the engine keeps dying with it alone.", alone.request.id)
                self._culprits.add(alone.request)
                self._fail(alone, GenerationError(_CULPRIT))

    def deliver(self, output: Output) -> None:
        # A cancelled request's outputs may still be on their way.
        if (job := self._submitted.get(output.request_id)) is None:
            return
        if output.finish_reason is not None or output.error is not None:
            del self._submitted[job.link_id]
            self._end(job)
        if output.error is not None:
            job.listener.fail(GenerationError(output.error))
            return
        try:
            job.listener.receive(output)
        except Exception:  # one request's fault must not end the stream of all
            logger.exception("Could not read an output of request %d.", job.request.id)
            self._fail(job, GenerationError("the engine's output could not be read"))
        if job is self._on_trial:
            job.trial_tokens -= 1
            if not job.trial_tokens:
                self._withdraw(job)
                self._resume()

    def _resume(self) -> None:
        """Starts the next trial, or after the last of them, all that was held."""
        self._on_trial = None
        if self._link is not None:
            self._on_trial = next((job for job in self._jobs if job.trial_tokens), None)
            for job in [self._on_trial] if self._on_trial else self._jobs:
                self._send(job, self._link)

    def _send(self, job: Job, link: Link) -> None:
        job.link, job.link_id = link, next(self._ids)
        self._submitted[job.link_id] = job
        link.submit(replace(job.request, id=job.link_id, generated_ids=tuple(job.listener.generated_ids())))

    def _withdraw(self, job: Job) -> None:
        if job.link is not None:
            job.link.cancel(job.link_id)
            del self._submitted[job.link_id]
            job.link = None

    def _end(self, job: Job) -> None:
        del self._jobs[job]
        if job is self._on_trial:
            self._resume()

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(job)
        job.listener.fail(error)
