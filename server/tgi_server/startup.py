"""How a process that serves gets its engine."""

import contextlib
import functools
import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from tgi_protocol.child import THREAD_STACK_BYTES
from tgi_protocol.config import Config
from tgi_protocol.messages import EngineInfo
from tgi_server.assembly import build_engine, draw_up
from tgi_server.blueprint import Blueprint
from tgi_server.engine.engine import Engine
from tgi_server.engine.step import Runner
from tgi_server.parallel.ranks import Ranks
from tgi_server.plan.planner import Plan
from tgi_server.plan.report import describe
from tgi_server.tuning.counting import with_counting

logger = logging.getLogger(__name__)

Assembler = Callable[[Config], tuple[Engine, EngineInfo]]


def assemble(config: Config) -> tuple[Engine, EngineInfo]:
    return assemble_from(draw_up(config), with_counting)


def assemble_from(
    blueprint: Blueprint, wrap: Callable[[Runner, Config, Plan], Runner] = lambda runner, *_: runner
) -> tuple[Engine, EngineInfo]:
    log_plan(blueprint.plan)
    from tgi_server.equipment import equip, load_rank  # torch must follow the device's preparation

    loaded = functools.cache(lambda: load_rank(blueprint))  # after the tokenizer, whose faults show sooner
    engine, info = build_engine(blueprint, lambda given: wrap(loaded().runner, given.config, given.plan))
    return engine, equip(engine, info, blueprint, loaded(), Ranks(loaded().handlers))


def log_plan(plan: Plan) -> None:
    for name, text in describe(plan):
        logger.info("%s: %s", name, text)


def start_engine(config: Config, make: Assembler = assemble) -> tuple[Engine, EngineInfo]:
    with starting():
        return make(config)


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Around all that comes before the threads that serve."""
    threading.stack_size(THREAD_STACK_BYTES)
    # Start-up makes a million lasting objects: collecting among them slows it, and later stalls steps.
    gc.disable()
    yield
    gc.collect()
    gc.freeze()
    gc.enable()
    # A step's tokens are sent by another thread, which by default would wait 5 ms for each turn.
    sys.setswitchinterval(0.0005)
