"""Warms the shapes: a few before serving, and the rest in the time that serving leaves."""

import logging
import re
import time

from tgi_server.engine.step import Runner
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# Under load, serving gets this many seconds for each one that warming takes.
_SERVING_SHARE = 9
# Only CUDA has a class for it. torch's CPU allocator and Gaudi's bridge raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|Allocation failed", re.IGNORECASE
)


class Warmup:
    def __init__(self, shapes: BucketManager, runner: Runner, mode: str) -> None:
        self.compilations = 0
        self._shapes = shapes
        self._runner = runner
        self._required = set(shapes.cold if mode == "full" else shapes.essential)
        self._next_turn_at = 0.0
        self.is_off = mode == "off"
        if self.is_off:
            logger.warning("Warmup is off: the first request on each shape waits while it compiles.")
            for shape in list(shapes.cold):
                shapes.mark_warm(shape)
            self._required.clear()

    @property
    def ready(self) -> bool:
        return not self._required

    @property
    def done(self) -> bool:
        return not self._shapes.cold

    @property
    def is_due_under_load(self) -> bool:
        return not self.done and time.monotonic() >= self._next_turn_at

    def warm_next(self) -> None:
        shapes, shape = self._shapes, self._shapes.cold[0]
        started, compiled_before = time.monotonic(), self._runner.compilations()
        try:
            self._runner.warm(shape)
        except Exception as error:
            if not _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
                raise
            raise StartupError(
                f"Memory ran out on the shape {shape}: lower --cuda-memory-fraction, "
                "--max-batch-total-tokens or --max-batch-prefill-tokens."
            ) from None
        seconds = time.monotonic() - started
        self.compilations += self._runner.compilations() - compiled_before
        self._next_turn_at = time.monotonic() + _SERVING_SHARE * seconds
        self._required.discard(shape)
        shapes.mark_warm(shape)
        logger.info("Warmup %d/%d: %s, %.2f s", shapes.total - len(shapes.cold), shapes.total, shape, seconds)
        if self.done:
            logger.info("Warmup is complete.")
