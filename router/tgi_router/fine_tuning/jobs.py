"""Has the first replica train the jobs, one at a time, and serves what they make."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import grpc
from msgspec import msgpack

from tgi_protocol.adapters import AdapterFiles
from tgi_protocol.errors import RequestError, UnavailableError, ValidationError
from tgi_protocol.training import Order, Progress
from tgi_router.adapters import Adapters
from tgi_router.engine_client import EngineClient
from tgi_router.fine_tuning.schema import JobError, Status
from tgi_router.fine_tuning.store import JobRecord, Store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# From one checkpoint. More would mean that the job itself ends the engine.
_MOST_STARTS = 5


def metrics_of(progress: Progress) -> dict[str, float]:
    names = "step", "train_loss", "valid_loss", "learning_rate", "trained_tokens"
    metrics = {name: value for name in names if (value := getattr(progress, name)) is not None}
    return metrics | ({"full_valid_loss": metrics["valid_loss"]} if "valid_loss" in metrics else {})


class Jobs:
    def __init__(self, store: Store, adapters: Adapters, engine: Callable[[], EngineClient | None]) -> None:
        self.store = store
        self._adapters = adapters
        self._engine = engine
        self._began = (0.0, 0)  # the time and the step at which the running job last started
        self._has_ordered = False

    async def check(self, job_id: str) -> None:
        with contextlib.suppress(grpc.RpcError):
            if (engine := self._engine()) is not None:
                await engine.ask("check job", str(self.store.folder(job_id).path).encode())
                return
        raise UnavailableError("the engine that trains is restarting; try again")

    def end(self, record: JobRecord, status: Status, message: str) -> None:
        job = record.job
        job.status, job.finished_at, job.estimated_finish = status, int(time.time()), None
        job.error = JobError(message) if status == "failed" else None
        self._note(record, message, level="error" if status == "failed" else "info")

    async def serve_results(self) -> None:
        """Of the jobs that ended before this launch."""
        for record in [each for each in self.store.jobs.values() if each.job.status == "succeeded"]:
            try:
                await self._serve(record)
            except RequestError as error:
                logger.warning("The result of %s is not served: %s.", record.job.id, error)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            record = next((each for each in self.store.jobs.values() if each.job.finished_at is None), None)
            if (engine := self._engine()) is None or not (record or self._has_ordered):
                continue
            order = Order(str(self.store.folder(record.job.id).path) if record else None)
            try:
                news = msgpack.decode(await engine.ask("train", msgpack.encode(order)), type=list[Progress])
            except grpc.RpcError:  # the next engine gets the same order, and resumes
                continue
            self._has_ordered = record is not None
            for progress in news:
                if record is not None and record.job.finished_at is None:
                    await self._follow(record, progress)

    async def _follow(self, record: JobRecord, progress: Progress) -> None:
        job, step = record.job, progress.step
        if progress.kind == "started":
            self._start(record, step)
        elif progress.kind == "step":
            (since, first), now = self._began, time.time()
            job.trained_tokens = progress.trained_tokens
            job.estimated_finish = int(now + (now - since) * (record.total_steps - step) / (step - first))
            message = f"Step {step}/{record.total_steps}: training loss={progress.train_loss:.4f}"
            message += "" if progress.valid_loss is None else f", validation loss={progress.valid_loss:.4f}"
            data = metrics_of(progress) | {"total_steps": record.total_steps}
            with contextlib.suppress(OSError):
                self.store.add_event(job.id, message, type="metrics", data=data)
        elif progress.kind == "checkpoint":
            self._note(record, f"Checkpoint created at step {step}")
        elif progress.kind == "failed":
            self.end(record, "failed", f"The job failed: {progress.error}")
        else:
            await self._finish(record, progress)

    def _start(self, record: JobRecord, step: int) -> None:
        record.starts = 1 + record.starts * (step == record.starts_at_step)
        record.starts_at_step, record.job.status, self._began = step, "running", (time.time(), step)
        if record.starts > _MOST_STARTS:
            self.end(
                record,
                "failed",
                "The job failed: the engine stopped again and again before its next checkpoint",
            )
        else:
            self._note(record, f"The job resumed after step {step}" if step else "The job started")

    async def _finish(self, record: JobRecord, progress: Progress) -> None:
        try:
            await self._serve(record)
        except UnavailableError:
            return  # the next engine finds the last checkpoint, and reports this again
        except ValidationError as error:
            self.end(record, "failed", f"The job's result cannot be served: {error}")
            return
        if record.job.finished_at is not None:  # it was cancelled meanwhile
            self._adapters.names.pop(record.name, None)
            return
        record.job.fine_tuned_model, record.job.trained_tokens = record.name, progress.trained_tokens
        self.end(record, "succeeded", f"The job has succeeded, and is served as {record.name}")

    async def _serve(self, record: JobRecord) -> None:
        files = await asyncio.to_thread(AdapterFiles.read, self.store.folder(record.job.id).result)
        await self._adapters.load(record.name, files)

    def _note(self, record: JobRecord, message: str, **fields: str) -> None:
        logger.info("%s: %s.", record.job.id, message)
        try:
            self.store.save(record)
            self.store.add_event(record.job.id, message, **fields)
        except OSError as error:
            logger.error("The record of %s cannot be written (%s).", record.job.id, error.strerror)
