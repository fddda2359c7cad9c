"""The engine process, planned for Gaudi. The host's part of a step is real, and the card only waits."""

import time
from functools import partial

import torch

from tgi_benchmark.host.clock import STEP_SECONDS, clock_words
from tgi_benchmark.prompts import load_tokenizer
from tgi_server.config.config import Config
from tgi_server.engine.bucket_stats import with_counting
from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import ChunkResult, Runner, Step
from tgi_server.executor.create_engine import build_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.engine_process import main
from tgi_server.executor.supervision.child_main import run_child
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.messages import EngineInfo
from tgi_server.worker.input_batch import Transfers


class _WaitingRunner:
    def __init__(self, engine_config: EngineConfig) -> None:
        plan = engine_config.plan
        self._transfers = Transfers(plan, FlatAttention(plan.limits, torch.bfloat16))
        self._clock = list(clock_words(load_tokenizer(engine_config.config.model.model_id)).values())
        self._finite = [1.0] * plan.buckets.max_tokens
        self._busy_until = 0.0

    def submit(self, step: Step) -> tuple[Step, float]:
        self._transfers.pack(step)
        self._busy_until = max(self._busy_until, time.monotonic()) + STEP_SECONDS
        return step, self._busy_until

    def collect(self, ticket: tuple[Step, float]) -> list[ChunkResult]:
        step, done_at = ticket
        time.sleep(max(done_at - time.monotonic(), 0))
        token_id = self._clock[int(1000 * done_at) % len(self._clock)]
        return self._transfers.unpack(step, [token_id, -1.0] * step.sample_rows + self._finite, [])

    def warm(self, shape: Bucket) -> None:
        """Nothing compiles."""

    def compilations(self) -> int:
        return 0

    def cpu_fallbacks(self) -> int:
        return 0


def _make_runner(engine_config: EngineConfig) -> Runner:
    return with_counting(_WaitingRunner(engine_config), engine_config.config, engine_config.plan)


def _assemble(config: Config) -> tuple[EngineCore, EngineInfo]:
    engine_config = create_engine_config(config, plan_only=True)
    engine_config.device.steps_in_flight = 2
    return build_engine(engine_config, _make_runner)


if __name__ == "__main__":
    run_child(partial(main, make=_assemble))
