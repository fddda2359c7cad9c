"""Submits each request to a replica, and sees it through to its end whatever happens to the engines.

A request whose engine dies is resubmitted with the tokens that it has. One that was running during two
crashes is retried alone for a few tokens, to find out whether it is the cause. If an engine twice dies
with it alone, it is a poison request: it fails, and is quarantined.

With disaggregated prefill, one replica computes the prompt and the first token, and another continues.
"""

import itertools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tgi_server.config.parallel import Role
from tgi_server.frontend.routing.balance import Replica, choose
from tgi_server.protocol.errors import GenerationError, RequestError
from tgi_server.protocol.messages import Output, Request, Source

logger = logging.getLogger(__name__)

_CRASHES_TO_ISOLATE = 2
_CRASHES_TO_QUARANTINE = 2  # while it runs alone; one could be chance
# It runs alone for a prefill and some decoding, and longer after each crash, in case it crashes only later.
_ISOLATED_TOKENS = 4
_MAX_QUARANTINED = 1024
_QUARANTINE_SECONDS = 3600  # not for ever, as the fault may have been the card's after all
_POISON_REQUEST = "this request keeps crashing or hanging the engine; change it, and report the server's log"


class Listener(Protocol):
    """Receives one request's outputs. It runs on the loop that serves all requests, so it never waits."""

    def receive(self, output: Output) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def generated_ids(self) -> Sequence[int]: ...


class _Submission(NamedTuple):
    replica: Replica
    id: int  # new for each, so that late outputs of the last one are told apart
    keeps_blocks: bool


class Job:
    """A request's routing state, across all its submissions."""

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request = request
        self.listener = listener
        self.submission: _Submission | None = None  # where it runs
        self.producer: _Submission | None = None  # the prefill replica that keeps its blocks for the transfer
        self.prefill_tokens = 0
        self.crashes = self.crashes_alone = 0
        self.isolated_tokens = 0  # that it has yet to generate alone


class Dispatcher:
    """Routes requests to the attached replicas, and their outputs back. Without a replica, requests wait."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._replicas: list[Replica] = []
        self._jobs: dict[Job, None] = {}  # in order of arrival
        self._submitted: dict[int, Job] = {}
        self._isolated: Job | None = None
        # Clients retry, and each try of a poison request would cost everyone several restarts.
        self._quarantined_until: dict[int, float] = {}

    @property
    def held(self) -> int:
        """The number of requests that wait for a replica."""
        return len(self._jobs) - len(self._submitted)

    @property
    def is_isolating(self) -> bool:
        return self._isolated is not None

    def submit(self, request: Request, listener: Listener) -> Job:
        if (
            self._quarantined_until
            and self._quarantined_until.get(_quarantine_key(request), 0) > time.monotonic()
        ):
            raise GenerationError(_POISON_REQUEST)
        self._jobs[job := Job(request, listener)] = None
        self._place(job)
        return job

    def cancel(self, job: Job) -> None:
        """Cancels a request, unless it has ended."""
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
        """Removes a replica whose engine has died, and resubmits its requests."""
        self._replicas.remove(replica)
        for job in self._jobs_at(replica):
            self._withdraw(job)
            job.crashes += 1
            if job.crashes >= _CRASHES_TO_ISOLATE:
                job.isolated_tokens = _ISOLATED_TOKENS ** (job.crashes - 1)
            if job is self._isolated:
                self._isolated = None
                job.crashes_alone += 1
                if job.crashes_alone >= _CRASHES_TO_QUARANTINE:
                    self._quarantine(job)
        self._resume()

    def deliver(self, output: Output) -> None:
        # A cancelled request's outputs may still be on their way.
        if (job := self._submitted.get(output.request_id)) is None:
            return
        if job.prefill_tokens or job.producer:
            self._on_prefilled(job)
        if output.finish_reason is not None or output.error is not None:
            output = self._on_submission_end(job, output)
        if output.error is not None:
            job.listener.fail(GenerationError(output.error))
            return
        try:
            job.listener.receive(output)
        except Exception:  # one request's fault must not end the stream of all
            logger.exception("Could not read an output of request %d.", job.request.id)
            self._fail(job, GenerationError("the engine's output could not be read"))
        if job.producer:
            self._place(job)
        elif job is self._isolated:
            job.isolated_tokens -= 1
            if not job.isolated_tokens:
                self._withdraw(job)
                self._isolated = None
                self._resume()

    def _quarantine(self, job: Job) -> None:
        logger.error("Request %d fails: engines keep dying with it alone.", job.request.id)
        self._quarantined_until[_quarantine_key(job.request)] = time.monotonic() + _QUARANTINE_SECONDS
        if len(self._quarantined_until) > _MAX_QUARANTINED:
            del self._quarantined_until[next(iter(self._quarantined_until))]
        self._fail(job, GenerationError(_POISON_REQUEST))

    def _resume(self) -> None:
        """Starts the next suspect alone, on a replica that is cleared for it, and places all that wait."""
        if self._isolated is None and self._replicas:
            self._isolated = next((job for job in self._jobs if job.isolated_tokens), None)
            if self._isolated is not None:
                reserved = min(self._replicas, key=lambda replica: replica.requests)
                for job in self._jobs_at(reserved):
                    self._withdraw(job)
                self._send(self._isolated, reserved, self._resumed_request(self._isolated))
        for job in self._jobs:
            if job.submission is None and not job.isolated_tokens:
                self._place(job)

    def _place(self, job: Job) -> None:
        """Submits a job to the best replica. If none has the role that it needs, the others do that work."""
        reserved = self._isolated and self._isolated.submission and self._isolated.submission.replica
        if not (free := [replica for replica in self._replicas if replica is not reserved]):
            self._free_kept_blocks(job)
            return
        prefillers, decoders = (_with_role(free, role) for role in ("prefill", "decode"))
        request, count = self._resumed_request(job), len(job.listener.generated_ids()) + 1
        if job.producer and decoders:
            source = Source(address=job.producer.replica.address, request_id=job.producer.id)
            request, free = replace(request, source=source), decoders
        elif prefillers and decoders:
            keeps_blocks, free = count < request.max_new_tokens, prefillers
            request = replace(
                request, max_new_tokens=min(count, request.max_new_tokens), keeps_blocks=keeps_blocks
            )
        else:
            self._free_kept_blocks(job)
        replica, job.prefill_tokens = choose(free, request)
        self._send(job, replica, request)

    def _resumed_request(self, job: Job) -> Request:
        return replace(job.request, generated_ids=tuple(job.listener.generated_ids()))

    def _send(self, job: Job, replica: Replica, request: Request) -> None:
        job.submission = _Submission(replica, next(self._ids), request.keeps_blocks)
        self._submitted[job.submission.id] = job
        replica.requests += 1
        replica.prefill_tokens += job.prefill_tokens
        replica.client.submit(replace(request, id=job.submission.id))

    def _on_prefilled(self, job: Job) -> None:
        assert job.submission is not None
        job.submission.replica.prefill_tokens -= job.prefill_tokens
        job.prefill_tokens = 0
        self._free_kept_blocks(job)

    def _on_submission_end(self, job: Job, output: Output) -> Output:
        """Returns the output as the listener should see it: a prefill replica's end is not the answer's."""
        submission = self._unassign(job)
        job.producer = submission if submission.keeps_blocks else None
        if submission.keeps_blocks and output.finish_reason == "length":
            return replace(output, finish_reason=None)
        self._free_kept_blocks(job)
        self._end(job)
        return output

    def _unassign(self, job: Job) -> _Submission:
        submission = job.submission
        assert submission is not None
        self._on_prefilled(job)
        del self._submitted[submission.id]
        submission.replica.requests -= 1
        job.submission = None
        return submission

    def _withdraw(self, job: Job) -> None:
        if job.submission is not None:
            submission = self._unassign(job)
            submission.replica.client.cancel(submission.id)
        self._free_kept_blocks(job)

    def _free_kept_blocks(self, job: Job) -> None:
        if job.producer is not None:
            job.producer.replica.client.cancel(job.producer.id)
            job.producer = None

    def _jobs_at(self, replica: Replica) -> list[Job]:
        return [job for job in self._jobs if job.submission is not None and job.submission.replica is replica]

    def _end(self, job: Job) -> None:
        del self._jobs[job]
        if job is self._isolated:
            self._isolated = None
            self._resume()

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(job)
        job.listener.fail(error)


def _with_role(replicas: list[Replica], role: Role) -> list[Replica]:
    return [replica for replica in replicas if replica.role == role]


def _quarantine_key(request: Request) -> int:
    """Hashes a request, less the fields that differ from one retry to the next."""
    sampling = replace(request.sampling, seed=0)
    return hash(replace(request, id=0, traceparent=None, priority=0, sampling=sampling))
