"""What follows a step that raised: its requests are preempted, and go on in smaller steps.

That gets past a lack of memory, and it narrows any other fault down to the request that causes it.
"""

import logging
import traceback
from collections import Counter

from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import Runner, Step
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import Output

logger = logging.getLogger(__name__)

_TRIES_ALONE = 3
# Good steps before the size doubles again. Each failure that comes of doing so doubles the wait.
_FIRST_PATIENCE, _MOST_PATIENCE = 16, 4096


class Recovery:
    def __init__(self, scheduler: Scheduler, runner: Runner, shapes: BucketManager) -> None:
        self.is_wary = False
        self._scheduler = scheduler
        self._runner = runner
        self._shapes = shapes
        self._full_sizes = scheduler.most_requests, scheduler.most_prefill_tokens
        self._failures_alone: Counter[int] = Counter()
        self._patience = _FIRST_PATIENCE
        self._good_steps = _MOST_PATIENCE

    def after_success(self) -> None:
        self._good_steps += 1
        if self.is_wary and self._good_steps % self._patience == 0:
            self._resize(2 * self._scheduler.most_requests, 2 * self._scheduler.most_prefill_tokens)

    def after_failure(self, step: Step, error: Exception) -> list[Output]:
        """Raises if the device itself no longer works, as only a new process can mend that."""
        scheduler, request_ids = self._scheduler, {chunk.request_id for chunk in step.chunks}
        is_news = self._good_steps >= _MOST_PATIENCE
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning("A step failed on %s (%s).", step.bucket, cause, exc_info=error if is_news else None)
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        if self._good_steps >= self._patience:
            self._patience = _FIRST_PATIENCE if is_news else min(2 * self._patience, _MOST_PATIENCE)
        self._good_steps = 0
        scheduler.take_back()
        tokens, smallest = step.bucket.tokens - step.padding_tokens, self._shapes.fit("prefill", 1).tokens
        can_shrink = step.bucket.kind == "prefill" and tokens > smallest
        max_tokens = max(tokens // 2, smallest) if can_shrink else scheduler.most_prefill_tokens
        self._resize(ceil_div(len(request_ids), 2), max_tokens)
        self.is_wary = True
        return [] if can_shrink or len(request_ids) > 1 else self._blame(request_ids.pop(), error)

    def _blame(self, request_id: int, error: Exception) -> list[Output]:
        self._failures_alone[request_id] += 1
        if self._failures_alone[request_id] < _TRIES_ALONE:
            return []
        self._runner.warm(self._shapes.fit("decode", 1, 1))  # padding alone, which no request can upset
        self._scheduler.cancel(request_id)
        self._resize(*self._full_sizes)
        message = f"The model step failed with {type(error).__name__}; the server's log has the cause."
        return [Output(request_id=request_id, error=message)]

    def _resize(self, requests: int, tokens: int) -> None:
        sizes = min(requests, self._full_sizes[0]), min(tokens, self._full_sizes[1])
        self._scheduler.most_requests, self._scheduler.most_prefill_tokens = sizes
        self.is_wary = sizes != self._full_sizes
        if not self.is_wary and self._good_steps:
            self._failures_alone.clear()
