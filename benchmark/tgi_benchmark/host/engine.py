"""The engine process, planned for Gaudi. The host's part of a step is real, and the card only waits."""

import time
from functools import partial
from typing import Any

from tgi_benchmark.host.clock import STEP_SECONDS, clock_words
from tgi_benchmark.prompts import load_tokenizer
from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import ChunkResult, Step
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.engine_process import main
from tgi_server.executor.supervision.child_main import ChildArguments, run_child
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.planner.buckets import Bucket
from tgi_server.worker.block_placement import BlockPlacement
from tgi_server.worker.input_batch import InputBatchFormat
from tgi_server.worker.outputs import read_results
from tgi_server.worker.worker import Worker


class _SimulatedWorker(Worker):
    """Packs each step's inputs and reads its results, but sleeps in place of running the model."""

    def load_model(self) -> None:
        config, _, _, _, plan = self.engine_config
        placements = [
            BlockPlacement(group, plan.limits, lambda *_: None) for group in plan.model.cache_groups
        ]
        self._format = InputBatchFormat(plan, FlatAttention(plan.limits, plan.device), placements)
        self._clock = list(clock_words(load_tokenizer(config.model.model_id)).values())
        self._is_finite = [1.0] * plan.buckets.max_tokens
        self._busy_until = 0.0

    def submit(self, step: Step) -> Any:
        self._format.pack(step)
        self._busy_until = max(self._busy_until, time.monotonic()) + STEP_SECONDS
        return step, self._busy_until

    def collect(self, output: Any) -> list[ChunkResult]:
        step, done_at = output
        time.sleep(max(done_at - time.monotonic(), 0))
        token_id = self._clock[int(1000 * done_at) % len(self._clock)]
        report = [token_id, -1.0] * step.sample_rows + self._is_finite
        return read_results(step, report, [], len(self._is_finite))

    def warm_up(self, bucket: Bucket) -> None:
        """Does nothing, since nothing compiles."""


def _start_engine(arguments: ChildArguments) -> EngineCore:
    engine_config = create_engine_config(arguments.config, plan_only=True)
    engine_config.device.steps_in_flight = 2
    return create_engine(engine_config, _SimulatedWorker(engine_config), records_bucket_stats=True)


if __name__ == "__main__":
    run_child(partial(main, start_engine=_start_engine))
