"""Schedules the requests for pooling models, between the generator's steps."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.request_queue import RequestQueue
from tgi_server.engine.step import PoolingStep
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Output, Request
from tgi_server.protocol.pooling import Pooling, PoolingTask

logger = logging.getLogger(__name__)

# While the generator has work, a step takes the inputs that fit in this time, and at least one.
_PAUSE_SECONDS = 0.05
_NOT_FINITE = "the model's result is not finite; if it runs in float16, try --dtype bfloat16 or float32"


class _Input(Struct, frozen=True):
    """A waiting request."""

    request: Request
    pooling: Pooling
    length: int  # of its bucket
    arrived_at: float


class PoolingScheduler:
    """Takes the request whose turn it is, and fills its step with others of the same length."""

    def __init__(self, plans: Sequence[PoolingPlan], executor: Executor) -> None:
        self.waiting: dict[int, _Input] = {}  # by request id
        self.padding_tokens = 0
        self._plans = {plan.spec.task: plan for plan in plans}
        self._executor = executor
        self._queue: RequestQueue[_Input] = RequestQueue()
        self._by_bucket: dict[tuple[PoolingTask, int], dict[int, _Input]] = defaultdict(dict)
        self._seconds_per_token: dict[PoolingTask, float] = {}  # of each model's last step
        self._next_due_at = 0.0

    @property
    def is_due(self) -> bool:
        """Whether a request waits, and other work has had as much time as the last step took."""
        return bool(self.waiting) and time.monotonic() >= self._next_due_at

    def add(self, request: Request, pooling: Pooling, arrived_at: float | None) -> None:
        """Queues a request, or refuses one that would harm the others in its step."""
        if (plan := self._plans.get(pooling.task)) is None:
            raise ValidationError(f"This engine has no model for the task {pooling.task}.")
        token_ids, vocab_size = request.prompt_ids, plan.spec.model.vocab_size
        if not 0 < len(token_ids) <= plan.max_tokens or min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise ValidationError(
                f"An input needs 1 to {plan.max_tokens} token ids, each below {vocab_size}."
            )
        entry = _Input(request, pooling, plan.length_for(len(token_ids)), arrived_at or time.monotonic())
        self.waiting[request.id] = self._by_bucket[pooling.task, entry.length][request.id] = entry
        self._queue.add(entry)

    def cancel(self, request_id: int) -> None:
        if (entry := self.waiting.get(request_id)) is not None:
            self._remove(entry)

    def step(self, *, shares_device: bool) -> list[Output]:
        """Runs one step, which is kept short if the generator has work too."""
        first = self._queue.peek()
        task, plan = first.pooling.task, self._plans[first.pooling.task]
        # A model that has not been timed counts as slow, so its first shared step has one input.
        seconds_per_token = self._seconds_per_token.get(task, _PAUSE_SECONDS)
        row_counts = plan.rows_for(
            first.length, _PAUSE_SECONDS / seconds_per_token if shares_device else None
        )
        batch = [self._remove(first), *self._take(task, first.length, row_counts[-1] - 1)]
        rows = next(count for count in row_counts if count >= len(batch))
        for length in reversed(plan.lengths[: plan.lengths.index(first.length)]):
            if len(batch) < rows:  # a row of padding would cost as much as a shorter input
                batch += self._take(task, length, rows - len(batch))
        for entry in batch:
            self._queue.charge(entry.request.tenant, len(entry.request.prompt_ids))
        started = time.monotonic()
        outputs = self._run(batch, rows, first.length)
        finished = time.monotonic()
        self._next_due_at = finished + (finished - started)
        return outputs

    def _take(self, task: PoolingTask, length: int, count: int) -> list[_Input]:
        return [self._remove(entry) for entry in list(islice(self._by_bucket[task, length].values(), count))]

    def _remove(self, entry: _Input) -> _Input:
        del (
            self.waiting[entry.request.id],
            self._by_bucket[entry.pooling.task, entry.length][entry.request.id],
        )
        self._queue.remove(entry.request.id)
        return entry

    def _run(self, batch: list[_Input], rows: int, length: int) -> list[Output]:
        task, started = batch[0].pooling.task, time.monotonic()
        inputs = [(entry.request.prompt_ids, entry.pooling) for entry in batch]
        try:
            result = self._executor.pool(PoolingStep(task, rows, length, inputs))
        except Exception:
            if len(batch) > 1:  # each is tried alone, so that only the one at fault fails
                return [output for entry in batch for output in self._run([entry], 1, entry.length)]
            logger.exception("Request %d has failed.", batch[0].request.id)
            return [Output(request_id=batch[0].request.id, error="the model failed; the log has the cause")]
        self._seconds_per_token[task] = max(result.seconds, 1e-6) / (rows * length)
        self.padding_tokens += rows * length - sum(len(token_ids) for token_ids, _ in inputs)
        return [
            Output(request_id=entry.request.id, error=_NOT_FINITE)
            if value is None
            else Output(
                request_id=entry.request.id,
                finish_reason="length",
                pooled=value,
                queued_seconds=started - entry.arrived_at,
            )
            for entry, value in zip(batch, result.values, strict=True)
        ]
