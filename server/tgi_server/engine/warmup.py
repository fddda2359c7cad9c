"""Warmup compiles the buckets: the essential ones before serving, and the rest in the time left over."""

import logging
import re
import time

from tgi_server.engine.interfaces import Executor
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# Under load, serving gets this many seconds for each second of warmup.
_SERVING_SHARE = 9
# Only CUDA has an exception class for it. torch's CPU allocator and Gaudi's bridge raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|Allocation failed", re.IGNORECASE
)


class Warmup:
    """Warms one bucket at a time, in the bucket manager's order."""

    def __init__(self, buckets: BucketManager, executor: Executor, mode: str) -> None:
        self.compilations = 0
        self.is_off = mode == "off"
        self._buckets = buckets
        self._executor = executor
        self._required = set(buckets.cold if mode == "full" else buckets.essential)
        self._next_due_at = 0.0
        if self.is_off:
            logger.warning("Warmup is off: the first request in each bucket waits while it compiles.")
            for bucket in list(buckets.cold):
                buckets.mark_warm(bucket)
            self._required.clear()

    @property
    def ready(self) -> bool:
        """Whether enough buckets are warm to serve any request."""
        return not self._required

    @property
    def done(self) -> bool:
        return not self._buckets.cold

    @property
    def is_due_under_load(self) -> bool:
        return not self.done and time.monotonic() >= self._next_due_at

    def warm_next(self) -> None:
        buckets, bucket = self._buckets, self._buckets.cold[0]
        started, compiled_before = time.monotonic(), self._executor.compilations()
        try:
            self._executor.warm_up(bucket)
        except Exception as error:
            if not _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
                raise
            raise StartupError(
                f"Memory ran out on the bucket {bucket}: lower --cuda-memory-fraction, "
                "--max-batch-total-tokens or --max-batch-prefill-tokens."
            ) from None
        seconds = time.monotonic() - started
        self.compilations += self._executor.compilations() - compiled_before
        self._next_due_at = time.monotonic() + _SERVING_SHARE * seconds
        # Once the server is ready, a line for each bucket would scroll its URL away.
        level = logging.DEBUG if self.ready else logging.INFO
        self._required.discard(bucket)
        buckets.mark_warm(bucket)
        num_warm = buckets.total - len(buckets.cold)
        logger.log(level, "Warmup %d/%d: %s, %.2f s", num_warm, buckets.total, bucket, seconds)
        if self.done:
            logger.info("Warmup is complete.")
