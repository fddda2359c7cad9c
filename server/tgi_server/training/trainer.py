"""The engine's side of fine-tuning: it runs the job that the router orders, a piece at a time."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from pathlib import Path

import torch
from torch import Tensor

from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import Step
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.protocol.errors import RequestError, is_full_disk
from tgi_server.protocol.messages import Update
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import JobFolder, Progress
from tgi_server.training.deferral import Deferral, Timings
from tgi_server.training.job import (
    DISK_SECONDS,
    WAITING,
    Job,
    OtherBaseModelError,
    first_adapter,
    pin_base_model,
)
from tgi_server.training.passes import Riders, Rig, Unit

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(self, engine: EngineCore, rig: Rig, identity: ModelIdentity) -> None:
        config = engine.config
        self._identity = identity
        self._engine = engine
        self._rig = rig
        self._base = config.model.model_id
        self._shares_passes = config.training.training_shares_passes
        self._deferral = Deferral(
            engine.scheduler, config.training.training_defer_seconds, config.training_pause
        )
        self._timings = Timings()
        self._ordered: str | None = None
        self._ordering = threading.Lock()
        self._news: deque[Progress] = deque()
        self._job: Job | None = None
        self._pieces: Generator[Unit, None, None] | None = None
        self._next: Unit = WAITING
        self._repeats = 0  # of the next piece's name, in a row: it tells the layers of a pass apart
        self._compiled: set[Hashable] = set()  # the job's turns that have once run without compiling

    @property
    def has_job(self) -> bool:
        return self._job is not None

    @property
    def may_compile(self) -> bool:
        return self._rig.device.compiles_each_shape and self._next_turn() not in self._compiled

    def start(self, job: Job | None) -> None:
        self._repeats, self._compiled = 0, set()
        self._job, self._pieces = job, job.pieces() if job else None
        self._next = next(self._pieces) if self._pieces else WAITING

    def shared_pass(self, step: Step) -> Callable[[Callable[[int], Callable[..., Tensor]]], Tensor] | None:
        """Returns a run of the layers that a prefill step shares with training, if the requests can wait."""
        scheduler, current = self._engine.scheduler, self._job.current if self._job else None
        if not (self._shares_passes and current and current.takes_riders) or scheduler.waiting:
            return None
        # All the layers run at once, which no stream could wait for.
        if step.bucket.kind != "prefill" or any(each.has_output for each in scheduler.running.values()):
            return None
        token_ids = [token_id for chunk in step.chunks for token_id in chunk.token_ids]
        columns = token_ids, TokenLayout.of(step.chunks).positions.tolist()

        def run_layers(attention_of: Callable[[int], Callable[..., Tensor]]) -> Tensor:
            with torch.inference_mode(False):
                token_ids, positions = (
                    self._rig.device.upload_ints(each, step.bucket.tokens).long() for each in columns
                )
            try:
                return current.forward_with(Riders(token_ids, positions, attention_of))
            except Exception as error:
                self.fail(error)  # the step is tried again, without the job
                raise

        return run_layers

    def run_unit(self) -> bool:
        if self._job is None or self._pieces is None:
            return False
        started, timings, scheduler = time.monotonic(), self._timings, self._engine.scheduler
        slack, current = self._deferral.slack(started), self._job.current
        is_boarding = (
            self._shares_passes and current is not None and current.takes_riders and scheduler.waiting
        )
        if is_boarding or (
            slack < math.inf and (self._next == WAITING or timings.of_piece(self._next) > slack)
        ):
            return False
        piece, turn, compiled = self._next, self._next_turn(), self._rig.device.compilations()
        try:
            self._next = next(self._pieces)
            self._rig.device.synchronize()
        except StopIteration:
            self.start(None)
        except Exception as error:
            self.fail(error)
        # A job's rank and targets are known only as it starts, so its first steps are its warmup.
        self._engine.warmup.compilations += (compilations := self._rig.device.compilations() - compiled)
        self._repeats = self._repeats + 1 if self._next == piece != WAITING else 0
        if not compilations:
            self._compiled.add(turn)
        if piece == WAITING:
            time.sleep(DISK_SECONDS)
        elif not compilations:
            timings.note(piece, time.monotonic() - started)
        return True

    def after_step(self, update: Update) -> None:
        if update.step is not None:
            self._deferral.note_step(update.step, update.status.prefill_tokens, time.monotonic())

    def fail(self, error: Exception) -> None:
        self._news.append(Progress(kind="failed", error=_explain(error)))
        self.start(None)

    def _next_turn(self) -> Hashable:
        """Returns a key that two turns share if they run the same compiled code."""
        current = self._job.current if self._job else None
        return self._next, self._repeats, current and current.variant

    def check_job(self, folder: str) -> None:
        job = JobFolder(Path(folder))
        first_adapter(job, job.read_task(), self._rig.model, self._base)

    def _open_job(self, folder: JobFolder) -> Job:
        pin_base_model(folder, self._identity)
        return Job(folder, self._rig, self._base, self._news.append)

    def train(
        self, folder: str | None, between_steps: Callable[[Callable[[], None]], None]
    ) -> list[Progress]:
        with self._ordering:
            if (path := folder) != self._ordered:
                between_steps(lambda: self.start(None))
                self._ordered, self._news = path, deque()
                try:
                    job = self._open_job(JobFolder(Path(path))) if path else None
                except OtherBaseModelError as error:
                    self._news.append(Progress(kind="refused", error=str(error)))
                except Exception as error:
                    self._news.append(Progress(kind="failed", error=_explain(error)))
                else:
                    between_steps(lambda: self.start(job))
            return [self._news.popleft() for _ in range(len(self._news))]


def _explain(error: Exception) -> str:
    if isinstance(error, RequestError):
        return str(error)
    if is_full_disk(error):
        return "the disk of --adapter-dir is full"
    logger.error("A fine-tuning job failed.", exc_info=error)
    return f"training failed with {type(error).__name__}; the server's log has the cause"
