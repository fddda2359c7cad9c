"""Runs the fine-tuning jobs on the first replica, one at a time, and serves the resulting adapters."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.fine_tuning.quota import UploadQuota
from tgi_server.entrypoints.http.fine_tuning.schema import Event, Job, JobError, Status
from tgi_server.entrypoints.http.fine_tuning.store import JobRecord, Store, new_event
from tgi_server.frontend.adapters import AdapterRegistry
from tgi_server.frontend.routing.engine_client import EngineClient, EngineLostError
from tgi_server.frontend.tokenizer_pool import TokenizerPool
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import RequestError, UnavailableError, ValidationError
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.rpc import EngineCalls
from tgi_server.protocol.training import Progress

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# A job may start this often from one checkpoint. More would mean that the job itself crashes the engine.
_MAX_STARTS = 5


def metrics_of(progress: Progress) -> dict[str, float]:
    names = "step", "train_loss", "valid_loss", "learning_rate", "trained_tokens"
    metrics = {name: value for name in names if (value := getattr(progress, name)) is not None}
    return metrics | ({"full_valid_loss": metrics["valid_loss"]} if "valid_loss" in metrics else {})


class Jobs:
    """The queue of jobs. A changed record is written to disk, if it can be, before the API shows it."""

    def __init__(
        self,
        store: Store,
        adapters: AdapterRegistry,
        engine: Callable[[], EngineClient | None],
        max_stored_bytes: int,
    ) -> None:
        self.store = store
        self.being_created: Counter[str] = Counter()  # by tenant
        # Reading a job's data has threads of its own, so that no request waits for it.
        self.readers = TokenizerPool(2)
        self._max_stored_bytes = max_stored_bytes
        self._quotas: dict[str, UploadQuota] = {}
        self._last_turns: dict[str, float] = {}  # when each tenant last had a job in training
        self._adapters = adapters
        self._engine = engine
        self._started_at = (0.0, 0)  # the time and the step at which the running job last started
        self._current: str | None = None  # the job that the engine was last told to train
        self._lock = asyncio.Lock()
        self._polling = asyncio.Lock()  # held for a round of `run`, in which no job may vanish
        self._unsaved: set[str] = set()  # jobs whose last change the disk has not taken yet
        self._unsaved_events: dict[str, list[Event]] = {}
        self._refused: set[str] = set()  # shown as failed, but unfinished on disk

    @property
    def unfinished(self) -> list[str]:
        return [job_id for job_id, record in self.store.jobs.items() if record.job.finished_at is None]

    def quota(self, tenant: str) -> UploadQuota:
        if tenant not in self._quotas:
            sizes = (file.bytes for file in self.store.files_of(tenant).values())
            self._quotas[tenant] = UploadQuota(self._max_stored_bytes, sizes)
        return self._quotas[tenant]

    async def check(self, job_id: str) -> ModelIdentity:
        """Has the engine check a new job against its plan, and returns the model that it will train."""
        with contextlib.suppress(EngineLostError):
            if (engine := self._engine()) is not None:
                await engine.call(EngineCalls.check_job, str(self.store.folder(job_id).path))
                return await _identity_of(engine)
        raise UnavailableError("the engine that trains is restarting; try again")

    async def cancel(self, job_id: str) -> Job:
        """Cancels a job. If that cannot be stored, it raises OSError and leaves the job as it was."""
        async with self._lock:
            record = self._record(job_id)
            if record.job.finished_at is not None and job_id not in self._refused:
                raise BodyError(400, f"The job has already ended, as {record.job.status}")
            record = _ended(record, "cancelled", "The job was cancelled")
            await asyncio.to_thread(self.store.save, record)
            self._refused.discard(job_id)
            self._publish(record)
            return record.job

    async def delete(self, job_id: str) -> None:
        """Deletes a job that has ended, and its result. If that cannot be stored, it raises OSError."""
        async with self._polling, self._lock:
            if (record := self._record(job_id)).job.finished_at is None:
                raise BodyError(400, f"The job is still {record.job.status}: cancel it first")
            if job_id == self._current:  # the engine may not have heard of its end yet
                with contextlib.suppress(EngineLostError):
                    if (engine := self._engine()) is not None:
                        await engine.call(EngineCalls.train, None)
            await asyncio.to_thread(self.store.delete_job, job_id)
            del self.store.jobs[job_id]
            self._unsaved.discard(job_id)
            self._refused.discard(job_id)
            self._unsaved_events.pop(job_id, None)
            self._adapters.owned_by(record.tenant).pop(record.name, None)
            logger.info("%s: The job was deleted.", job_id)

    async def delete_result(self, name: str, tenant: str) -> bool:
        """Deletes the tenant's fine-tuned adapter of that name, and returns whether there was one."""
        async with self._lock:
            results = (each for each in self.store.jobs_of(tenant).values() if _has_result(each))
            if (record := next((each for each in results if each.name == name), None)) is None:
                return False
            record = replace(record, is_result_deleted=True, last_event=new_event(f"{name} was deleted"))
            await asyncio.to_thread(self.store.save, record)
            self._publish(record)
            self._adapters.owned_by(tenant).pop(name, None)
            await asyncio.to_thread(self.store.remove_result, record.job.id)
            return True

    async def open(self) -> None:
        """Serves the results of earlier launches, and completes the events of the jobs that those left."""
        for job_id in self.unfinished:
            await self._restore_step_events(job_id)
        identity = await self._wait_for_identity()
        for record in list(filter(_has_result, self.store.jobs.values())):
            try:
                self._check_weights(record, identity)
                await self._serve(record)
            except (RequestError, OSError, msgspec.DecodeError) as error:
                logger.warning("The result of %s is not served: %s.", record.job.id, error)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            async with self._polling:
                await self._save_again()
                await self._poll_engine()

    async def _poll_engine(self) -> None:
        job_id = self._next_job()
        if (engine := self._engine()) is None or not (job_id or self._current):
            return
        folder = str(self.store.folder(job_id).path) if job_id else None
        try:
            reports = await engine.call(EngineCalls.train, folder)
        except EngineLostError:  # the next engine gets the same job, and resumes it
            return
        previous, self._current = self._current, job_id
        if previous in self.store.jobs and previous != job_id:
            await self._restore_step_events(previous)
        if job_id is not None:
            self._last_turns[self.store.jobs[job_id].tenant] = time.monotonic()
            async with self._lock:
                await self._apply_reports(job_id, reports)

    def _next_job(self) -> str | None:
        """Returns the job that has begun, or else the oldest of the tenant whose turn it is."""

        def order(job_id: str) -> tuple[bool, bool, float]:
            record = self.store.jobs[job_id]
            last_turn = self._last_turns.get(record.tenant, 0)
            return job_id != self._current, record.job.status != "running", last_turn

        return min(self.unfinished, key=order, default=None)

    def _record(self, job_id: str) -> JobRecord:
        if (record := self.store.jobs.get(job_id)) is None:
            raise BodyError(404, "The job has been deleted")
        return record

    async def _apply_reports(self, job_id: str, reports: list[Progress]) -> None:
        for kind, group in itertools.groupby(reports, lambda progress: progress.kind):
            if self.store.jobs[job_id].job.finished_at is not None:
                return
            if kind == "step":
                await self._add_steps(self.store.jobs[job_id], list(group))
            else:
                for progress in group:
                    await self._apply_report(self.store.jobs[job_id], progress)

    async def _add_steps(self, record: JobRecord, steps: list[Progress]) -> None:
        (since, first), now, last = self._started_at, time.time(), steps[-1]
        seconds_left = (now - since) * (record.total_steps - last.step) / (last.step - first)
        record.job.trained_tokens, record.job.estimated_finish = last.trained_tokens, int(now + seconds_left)
        await self._add_events(record.job.id, _step_events(record, steps))

    async def _apply_report(self, record: JobRecord, progress: Progress) -> None:
        if progress.kind == "started":
            await self._start(record, progress.step)
        elif progress.kind == "checkpoint":
            await self._save(
                replace(record, last_event=new_event(f"Checkpoint created at step {progress.step}"))
            )
        elif progress.kind == "failed":
            await self._save(_ended(record, "failed", f"The job failed: {progress.error}"))
        elif progress.kind == "refused":
            await self._refuse(record, progress)
        else:
            await self._finish(record, progress)

    async def _start(self, record: JobRecord, step: int) -> None:
        await self._restore_step_events(record.job.id)
        starts, self._started_at = 1 + record.starts * (step == record.starts_at_step), (time.time(), step)
        record = replace(
            record, job=replace(record.job, status="running"), starts=starts, starts_at_step=step
        )
        if starts > _MAX_STARTS:
            message = "The job failed: the engine stopped again and again before its next checkpoint"
            await self._save(_ended(record, "failed", message))
        else:
            message = f"The job resumed after step {step}" if step else "The job started"
            await self._save(replace(record, last_event=new_event(message)))

    async def _refuse(self, record: JobRecord, progress: Progress) -> None:
        """Shows a job as failed, but not on disk, so that a launch with the wrong flags costs no job."""
        message = (
            f"The job cannot go on, as {progress.error}. "
            "It resumes when the server is launched with that model again, unless it is cancelled"
        )
        record = _ended(record, "failed", message)
        assert record.last_event is not None
        await self._add_events(record.job.id, [record.last_event])
        self._refused.add(record.job.id)
        self._publish(record)

    async def _finish(self, record: JobRecord, progress: Progress) -> None:
        await self._restore_step_events(record.job.id)
        try:
            await self._serve(record)
        except UnavailableError:
            return  # the next engine finds the last checkpoint, and reports this again
        except ValidationError as error:
            await self._save(_ended(record, "failed", f"The job's result cannot be served: {error}"))
            return
        message = f"The job has succeeded, and is served as {record.name}"
        await self._save(
            _ended(
                record,
                "succeeded",
                message,
                fine_tuned_model=record.name,
                trained_tokens=progress.trained_tokens,
            )
        )

    async def _serve(self, record: JobRecord) -> None:
        files = await asyncio.to_thread(AdapterFiles.read, self.store.folder(record.job.id).result)
        await self._adapters.load(record.name, files, record.tenant)

    def _check_weights(self, record: JobRecord, identity: ModelIdentity) -> None:
        """Refuses an adapter that was trained on other weights. Another precision is no obstacle."""
        folder = self.store.folder(record.job.id)
        if (trained_on := folder.read_base_model()) is not None and trained_on.weights != identity.weights:
            raise ValidationError(
                f"it was trained on other weights ({identity.changes_since(trained_on)}). "
                f"To use it on these, give jobs/{record.job.id}/adapter to /v1/load_lora_adapter"
            )

    async def _wait_for_identity(self) -> ModelIdentity:
        while True:
            with contextlib.suppress(EngineLostError):
                if (engine := self._engine()) is not None:
                    return await _identity_of(engine)
            await asyncio.sleep(_POLL_SECONDS)

    async def _restore_step_events(self, job_id: str) -> None:
        """Adds the events that a crash has cost, from the history that the engine keeps."""

        def missing_steps() -> list[Progress]:
            history = self.store.folder(job_id).read_history()
            events = [*self.store.events(job_id), *self._unsaved_events.get(job_id, ())] if history else []
            known = {event.data.get("step") for event in events}
            return [progress for progress in history if progress.step not in known]

        with contextlib.suppress(OSError):
            if steps := await asyncio.to_thread(missing_steps):
                await self._add_events(job_id, _step_events(self.store.jobs[job_id], steps))

    async def _add_events(self, job_id: str, events: list[Event]) -> None:
        self._unsaved_events.setdefault(job_id, []).extend(events)
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self.store.add_events, job_id, self._unsaved_events[job_id])
            del self._unsaved_events[job_id]

    async def _save(self, record: JobRecord) -> None:
        """Records a change that has happened. If the disk is full, `_save_again` writes it later."""
        try:
            await asyncio.to_thread(self.store.save, record)
        except OSError as error:
            logger.error("The record of %s cannot be written yet (%s).", record.job.id, error.strerror)
            self._unsaved.add(record.job.id)
        self._publish(record)

    async def _save_again(self) -> None:
        async with self._lock:
            for job_id in self._unsaved - self._refused:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self.store.save, self.store.jobs[job_id])
                    self._unsaved.remove(job_id)
        for job_id in list(self._unsaved_events):
            await self._add_events(job_id, [])

    def _publish(self, record: JobRecord) -> None:
        assert record.last_event is not None
        logger.info("%s: %s.", record.job.id, record.last_event.message)
        self.store.jobs[record.job.id] = record


async def _identity_of(engine: EngineClient) -> ModelIdentity:
    return (await engine.call(EngineCalls.model_identity)).for_training()


def _has_result(record: JobRecord) -> bool:
    return record.job.status == "succeeded" and not record.is_result_deleted


def _ended(record: JobRecord, status: Status, message: str, **fields: Any) -> JobRecord:
    error = JobError(message) if status == "failed" else None
    job = replace(
        record.job, status=status, finished_at=int(time.time()), estimated_finish=None, error=error, **fields
    )
    return replace(record, job=job, last_event=new_event(message, level="error" if error else "info"))


def _step_events(record: JobRecord, steps: Iterable[Progress]) -> list[Event]:
    events = []
    for progress in steps:
        message = f"Step {progress.step}/{record.total_steps}: training loss={progress.train_loss:.4f}"
        message += "" if progress.valid_loss is None else f", validation loss={progress.valid_loss:.4f}"
        data = metrics_of(progress) | {"total_steps": record.total_steps}
        events.append(new_event(message, type="metrics", data=data))
    return events
