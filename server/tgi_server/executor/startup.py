"""How a process that serves gets its engine."""

import contextlib
import functools
import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from tgi_server.config.config import Config
from tgi_server.engine.bucket_stats import with_counting
from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import Runner
from tgi_server.executor.create_engine import build_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.rank_rpc import Ranks
from tgi_server.executor.supervision.child_main import THREAD_STACK_BYTES
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.planner import Plan
from tgi_server.planner.report import describe
from tgi_server.protocol.messages import EngineInfo

logger = logging.getLogger(__name__)

Assembler = Callable[[Config], tuple[EngineCore, EngineInfo]]


def assemble(config: Config) -> tuple[EngineCore, EngineInfo]:
    return assemble_from(create_engine_config(config), with_counting)


def assemble_from(
    engine_config: EngineConfig, wrap: Callable[[Runner, Config, Plan], Runner] = lambda runner, *_: runner
) -> tuple[EngineCore, EngineInfo]:
    log_plan(engine_config.plan)
    from tgi_server.worker.worker import equip, load_rank  # torch must follow the device's preparation

    loaded = functools.cache(
        lambda: load_rank(engine_config)
    )  # after the tokenizer, whose faults show sooner
    engine, info = build_engine(engine_config, lambda given: wrap(loaded().runner, given.config, given.plan))
    return engine, equip(engine, info, engine_config, loaded(), Ranks(loaded().handlers))


def log_plan(plan: Plan) -> None:
    for name, text in describe(plan):
        logger.info("%s: %s", name, text)


def start_engine(config: Config, make: Assembler = assemble) -> tuple[EngineCore, EngineInfo]:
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
