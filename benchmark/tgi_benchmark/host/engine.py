"""The engine process, planned for Gaudi. The host's part of a step is real, and the card only waits."""

import time
from functools import partial

import torch

from tgi_benchmark.host.clock import STEP_SECONDS, clock_words
from tgi_benchmark.prompts import load_tokenizer
from tgi_protocol.child import run_child
from tgi_protocol.config import Config
from tgi_protocol.messages import EngineInfo
from tgi_server.__main__ import main
from tgi_server.assembly import build_engine, draw_up
from tgi_server.blueprint import Blueprint
from tgi_server.engine.engine import Engine
from tgi_server.engine.step import ChunkResult, Runner, Step
from tgi_server.model.flat_attention import FlatAttention
from tgi_server.model.transfers import Transfers
from tgi_server.plan.buckets import Shape
from tgi_server.tuning.counting import with_counting


class _WaitingRunner:
    def __init__(self, blueprint: Blueprint) -> None:
        plan = blueprint.plan
        self._transfers = Transfers(plan, FlatAttention(plan.limits, torch.bfloat16))
        self._clock = list(clock_words(load_tokenizer(blueprint.config.model_id)).values())
        self._finite = [1.0] * plan.buckets.most_tokens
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

    def warm(self, shape: Shape) -> None:
        """Nothing compiles."""

    def compilations(self) -> int:
        return 0

    def cpu_fallbacks(self) -> int:
        return 0


def _make_runner(blueprint: Blueprint) -> Runner:
    return with_counting(_WaitingRunner(blueprint), blueprint.config, blueprint.plan)


def _assemble(config: Config) -> tuple[Engine, EngineInfo]:
    blueprint = draw_up(config, plan_only=True)
    blueprint.device.steps_in_flight = 2
    return build_engine(blueprint, _make_runner)


if __name__ == "__main__":
    run_child(partial(main, make=_assemble))
