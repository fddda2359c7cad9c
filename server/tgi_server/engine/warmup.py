"""Warmup compiles the buckets: the essential ones before serving, and the rest in the time left over."""

import logging
import re
import time
from collections.abc import Callable, Sequence

from tgi_server.engine.interfaces import Executor
from tgi_server.engine.step import PoolingStep
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# Under load, serving gets this many seconds for each second of warmup.
_SERVING_SHARE = 9
# Only CUDA has an exception class for it. torch's CPU allocator and Gaudi's bridge raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|Allocation failed", re.IGNORECASE
)


class Warmup:
    """Warms one bucket at a time: the pooling models' first, and then in the bucket manager's order."""

    def __init__(
        self, buckets: BucketManager, executor: Executor, mode: str, pooling: Sequence[PoolingPlan]
    ) -> None:
        self.compilations = 0
        self.is_off = mode == "off"
        self._buckets = buckets
        self._executor = executor
        self._required = set(buckets.cold if mode == "full" else buckets.essential)
        # Where nothing compiles, one small step shows that the model runs.
        self._cold_pooling = [
            PoolingStep(plan.spec.task, rows, length, [])
            for plan in (() if self.is_off else pooling)
            for rows, length in (plan.buckets[:1] if plan.device.runs_any_shape else plan.buckets)
        ]
        self._total = buckets.total + len(self._cold_pooling)
        self._next_due_at = 0.0
        if self.is_off:
            logger.warning("Warmup is off: the first request in each bucket waits while it compiles.")
            for bucket in list(buckets.cold):
                buckets.mark_warm(bucket)
            self._required.clear()

    @property
    def ready(self) -> bool:
        """Whether enough buckets are warm to serve any request."""
        return not (self._required or self._cold_pooling)

    @property
    def done(self) -> bool:
        return not self._num_cold

    @property
    def progress(self) -> float:
        return 1 - self._num_cold / max(self._total, 1)

    @property
    def _num_cold(self) -> int:
        return len(self._buckets.cold) + len(self._cold_pooling)

    @property
    def is_due_under_load(self) -> bool:
        return not self.done and time.monotonic() >= self._next_due_at

    def warm_next(self) -> None:
        # Once the server is ready, a line for each bucket would scroll its URL away.
        level = logging.DEBUG if self.ready else logging.INFO
        if self._cold_pooling:
            step = self._cold_pooling.pop()
            name = f"{step.task} {step.rows} x {step.length}"
            seconds = self._timed(lambda: self._executor.pool(step), name, "--max-pooling-tokens")
        else:
            bucket, limits = self._buckets.cold[0], "--max-batch-total-tokens or --max-batch-prefill-tokens"
            name = str(bucket)
            seconds = self._timed(lambda: self._executor.warm_up(bucket), name, limits)
            self._required.discard(bucket)
            self._buckets.mark_warm(bucket)
        self._next_due_at = time.monotonic() + _SERVING_SHARE * seconds
        logger.log(
            level, "Warmup %d/%d: %s, %.2f s", self._total - self._num_cold, self._total, name, seconds
        )
        if self.done:
            logger.info("Warmup is complete.")

    def _timed(self, run: Callable[[], object], bucket_name: str, limits: str) -> float:
        """Runs a bucket, counts its compilations, and returns the seconds that it took."""
        started, compiled_before = time.monotonic(), self._executor.compilations()
        try:
            run()
        except Exception as error:
            if not _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
                raise
            raise StartupError(
                f"Memory ran out on the bucket {bucket_name}: lower --cuda-memory-fraction, {limits}."
            ) from None
        self.compilations += self._executor.compilations() - compiled_before
        return time.monotonic() - started
