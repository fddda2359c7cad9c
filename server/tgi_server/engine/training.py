"""Schedules a fine-tuning job in the time that serving leaves, by deferred continuous batching.

The job runs on the workers in small units. Waiting requests are deferred, up to a bound, while units run.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.engine.interfaces import Executor
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import DISK_POLL_SECONDS, Step, TrainingUnit
from tgi_server.engine.warmup import Warmup
from tgi_server.protocol.errors import RequestError, is_full_disk
from tgi_server.protocol.messages import StepReport, Update
from tgi_server.protocol.training import JobFolder, OtherBaseModelError, Progress

logger = logging.getLogger(__name__)

# Durations vary, and a request has already spent some time on its way to the engine.
_SAFETY_MARGIN = 1.3
_USABLE_FRACTION = 0.9
_DECAY = 0.2


class Timings:
    """Estimates of durations, each of which rises at once and falls slowly."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def record(self, key: Hashable, seconds: float) -> None:
        known = self._seconds.get(key, seconds)
        self._seconds[key] = max(seconds, known + _DECAY * (seconds - known))

    def estimate(self, key: Hashable) -> float:
        """Returns infinity for what has not been measured."""
        return _SAFETY_MARGIN * self._seconds.get(key, math.inf)

    def estimate_or_guess(self, key: Hashable) -> float:
        """Returns a finite guess for what has not been measured, so that it runs even on a busy engine."""
        return _SAFETY_MARGIN * self._seconds.get(key, 2 * max(self._seconds.values(), default=0))


class Deferral:
    """Works out how long training may keep the device from the requests that the scheduler holds."""

    def __init__(self, scheduler: Scheduler, max_wait: float, max_pause: float) -> None:
        """A new request may wait for `max_wait` seconds, and a running stream may pause for `max_pause`."""
        self._timings = Timings()
        self._scheduler = scheduler
        self._max_wait = max_wait
        self._max_pause = max_pause
        self._stepped_at = 0.0
        self._prefilled = 0

    def record_step(self, report: StepReport, prefill_tokens: int, now: float) -> None:
        """Records a serving step's duration. `prefill_tokens` is the engine's count so far."""
        tokens, self._prefilled, self._stepped_at = prefill_tokens - self._prefilled, prefill_tokens, now
        if report.kind == "decode":
            self._timings.record("decode", report.seconds)
        elif tokens:
            self._timings.record(("prefill", tokens.bit_length()), report.seconds / tokens)

    def slack(self, now: float) -> float:
        """Returns the seconds until the engine must take its next step."""
        scheduler = self._scheduler
        if not scheduler.running:
            return self._latest_start() - now
        # Requests that wait beside running streams either find the batch full, or are about to join it.
        if scheduler.waiting or any(sequence.num_unscheduled > 1 for sequence in scheduler.running.values()):
            return -math.inf
        return self._stepped_at + _USABLE_FRACTION * self._max_pause - self._timings.estimate("decode") - now

    def _latest_start(self) -> float:
        """Returns when serving must begin, for each waiting request to start in time behind the others."""
        latest, tokens_ahead, max_wait = math.inf, 0, _USABLE_FRACTION * self._max_wait
        for sequence in self._scheduler.waiting:
            latest = min(latest, sequence.arrived_at + max_wait - self._prefill_seconds(tokens_ahead))
            tokens_ahead += len(sequence.token_ids)
        # Another request could arrive now, and must not find more work before it than it may wait for.
        return -math.inf if self._prefill_seconds(tokens_ahead) > max_wait else latest

    def _prefill_seconds(self, tokens: int) -> float:
        """Returns the time of the whole prefill steps that the tokens fill, each followed by a decode."""
        step_tokens = self._scheduler.budget.prefill_tokens
        if not (steps := tokens // step_tokens):
            return 0
        rates = (self._timings.estimate(("prefill", bits)) for bits in range(step_tokens.bit_length(), 0, -1))
        rate = next((each for each in rates if each < math.inf), math.inf)
        return steps * (step_tokens * rate + self._timings.estimate("decode"))


class TrainingScheduler:
    """Decides when the current job's next unit runs, and collects the job's progress for the front end."""

    def __init__(self, config: Config, scheduler: Scheduler, executor: Executor, warmup: Warmup) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._warmup = warmup
        self._shares_passes = config.training.training_shares_passes
        self._identity = executor.model_identity()  # taken now, while the files are those that were loaded
        self._deferral = Deferral(scheduler, config.training.training_defer_seconds, config.training_pause)
        self._timings = Timings()
        self._folder: str | None = None
        self._switching = threading.Lock()
        self._progress: deque[Progress] = deque()
        self._next: TrainingUnit | None = None
        self._compiled: set[TrainingUnit] = set()  # the job's units that have once run without compiling

    @property
    def has_job(self) -> bool:
        return self._next is not None

    @property
    def may_compile(self) -> bool:
        """Whether the next unit may compile, and so take longer than the stall timeout."""
        return self._executor.compiles_each_bucket and self._next not in self._compiled

    def train(
        self, folder: str | None, between_steps: Callable[[Callable[[], None]], None]
    ) -> list[Progress]:
        """Makes the job in a folder the current one, and returns its progress since the previous call.

        It reads the job's files on the caller's thread. `between_steps` runs a function on the engine's.
        """
        with self._switching:
            if folder != self._folder:
                between_steps(lambda: self._set_job(None))
                self._folder, self._progress = folder, deque()
                if folder and (job := self._open_job(JobFolder(Path(folder)))) is not None:
                    between_steps(lambda: self._set_job(job))
            return [self._progress.popleft() for _ in range(len(self._progress))]

    def run_unit(self) -> bool:
        """Runs the job's next unit if the requests can wait for it, and returns whether it did."""
        started, unit = time.monotonic(), self._next
        if unit is None or not self._has_time_for(unit, started):
            return False
        compiled_before = self._executor.compilations()
        try:
            self._next = self._executor.run_training_unit()
        except Exception as error:
            self.fail(error)
        # A job's rank and targets are known only as it starts, so its first steps are its warmup.
        self._warmup.compilations += (compilations := self._executor.compilations() - compiled_before)
        if not compilations:
            self._compiled.add(unit)
        if unit.kind == "wait":
            time.sleep(DISK_POLL_SECONDS)
        elif not compilations:
            self._timings.record((unit.kind, unit.tokens), time.monotonic() - started)
        return True

    def share_pass(self, step: Step) -> bool:
        """Returns whether a step is to run the job's next forward pass too, and if so counts that as run."""
        scheduler = self._scheduler
        if self._next is None or not self._is_shareable(self._next) or step.bucket.kind != "prefill":
            return False
        # All the layers run at once, which no other request could wait for.
        if scheduler.waiting or any(each.has_output for each in scheduler.running.values()):
            return False
        self._next = replace(self._next, kind="shared")
        return True

    def after_step(self, update: Update) -> None:
        """Called after every serving step."""
        if update.step is not None:
            self._deferral.record_step(update.step, update.status.prefill_tokens, time.monotonic())

    def fail(self, error: Exception) -> None:
        """Ends the current job, and reports why."""
        self._progress.append(Progress(kind="failed", error=_explain(error)))
        self._set_job(None)

    def _open_job(self, folder: JobFolder) -> Any:
        """Returns the executor's handle for a job, or reports why it cannot run and returns None."""
        try:
            folder.pin_base_model(self._identity)
            return self._executor.open_job(folder, self._progress.append)
        except OtherBaseModelError as error:
            self._progress.append(Progress(kind="refused", error=str(error)))
        except Exception as error:
            self._progress.append(Progress(kind="failed", error=_explain(error)))
        return None

    def _set_job(self, job: Any) -> None:
        self._next, self._compiled = self._executor.set_job(job), set()

    def _has_time_for(self, unit: TrainingUnit, now: float) -> bool:
        if self._is_shareable(unit) and self._scheduler.waiting:
            return False  # their prefill step will run it
        slack = self._deferral.slack(now)
        if unit.kind == "wait":
            return slack == math.inf
        return self._timings.estimate_or_guess((unit.kind, unit.tokens)) <= slack

    def _is_shareable(self, unit: TrainingUnit) -> bool:
        return self._shares_passes and unit.kind == "forward" and unit.index == 0 and unit.has_gradients


def _explain(error: Exception) -> str:
    if isinstance(error, RequestError):
        return str(error)
    if is_full_disk(error):
        return "the disk of --adapter-dir is full"
    logger.error("A fine-tuning job failed.", exc_info=error)
    return f"training failed with {type(error).__name__}; the server's log has the cause"
