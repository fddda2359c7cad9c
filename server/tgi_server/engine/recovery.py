"""Recovery from a step that raised: its requests are preempted, and continue in smaller steps.

That gets past a lack of memory, and it narrows any other fault down to the request that causes it.
"""

import logging
import traceback
from collections import Counter

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import Step, StepBudget
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import Output

logger = logging.getLogger(__name__)

_MAX_FAILURES_ALONE = 3
# The budget doubles again after this many good steps. Each failure that follows doubles the wait.
_MIN_BACKOFF_STEPS, _MAX_BACKOFF_STEPS = 16, 4096


class StepRecovery:
    """Halves the scheduler's budget after a failed step, and restores it gradually."""

    def __init__(self, scheduler: Scheduler, executor: Executor, buckets: BucketManager) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._buckets = buckets
        self._full_budget = scheduler.budget
        self._is_recovering = False
        self._failures_alone: Counter[int] = Counter()  # by request id
        self._backoff_steps = _MIN_BACKOFF_STEPS
        self._good_steps = _MAX_BACKOFF_STEPS

    def after_success(self) -> None:
        self._good_steps += 1
        if self._is_recovering and self._good_steps % self._backoff_steps == 0:
            budget, full = self._scheduler.budget, self._full_budget
            requests = min(2 * budget.requests, full.requests)
            tokens = min(2 * budget.prefill_tokens, full.prefill_tokens)
            if (requests, tokens) == (full.requests, full.prefill_tokens):
                self._restore_budget()
                self._failures_alone.clear()
            else:
                self._reduce_budget(requests, tokens)

    def after_failure(self, step: Step, error: Exception) -> list[Output]:
        """Returns the error of a request that fails alone. Raises if the device itself no longer works."""
        scheduler, request_ids = self._scheduler, {chunk.request_id for chunk in step.chunks}
        is_first = self._good_steps >= _MAX_BACKOFF_STEPS
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning("A step failed on %s (%s).", step.bucket, cause, exc_info=error if is_first else None)
        traceback.clear_frames(error.__traceback__)  # the frames hold the step's tensors
        if self._good_steps >= self._backoff_steps:
            doubled = min(2 * self._backoff_steps, _MAX_BACKOFF_STEPS)
            self._backoff_steps = _MIN_BACKOFF_STEPS if is_first else doubled
        self._good_steps = 0
        scheduler.requests.preempt_steps_in_flight()
        tokens = step.bucket.tokens - step.padding_tokens
        smallest = min(bucket.tokens for bucket in self._buckets.warm("prefill"))
        smallest = max(smallest, min(scheduler.unsplit_tokens, self._full_budget.prefill_tokens))
        can_shrink = step.bucket.kind == "prefill" and tokens > smallest
        max_tokens = max(tokens // 2, smallest) if can_shrink else scheduler.budget.prefill_tokens
        self._reduce_budget(ceil_div(len(request_ids), 2), max_tokens)
        return [] if can_shrink or len(request_ids) > 1 else self._blame(request_ids.pop(), error)

    def _blame(self, request_id: int, error: Exception) -> list[Output]:
        self._failures_alone[request_id] += 1
        if self._failures_alone[request_id] < _MAX_FAILURES_ALONE:
            return []
        # If a step of padding alone raises too, the device is at fault, and only a restart can help.
        self._executor.warm_up(self._buckets.warm("decode")[0])
        self._scheduler.requests.cancel(request_id)
        self._restore_budget()
        message = f"The model step failed with {type(error).__name__}; the server's log has the cause."
        return [Output(request_id=request_id, error=message)]

    def _reduce_budget(self, requests: int, prefill_tokens: int) -> None:
        # One step at a time, as a device that runs ahead may report one step's failure during another.
        self._scheduler.budget = StepBudget(requests, prefill_tokens, steps_in_flight=1)
        self._is_recovering = True

    def _restore_budget(self) -> None:
        self._scheduler.budget = self._full_budget
        self._is_recovering = False
