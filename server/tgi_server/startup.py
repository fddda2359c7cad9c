"""How a process that serves gets its engine."""

import gc
import logging
import sys
import threading
from collections.abc import Callable

from tgi_protocol.child import THREAD_STACK_BYTES
from tgi_protocol.config import Config
from tgi_protocol.messages import EngineInfo
from tgi_server.assembly import build_engine, draw_up, load_runner
from tgi_server.engine.engine import Engine
from tgi_server.plan.report import describe
from tgi_server.tuning.counting import CountingRunner
from tgi_server.tuning.store import Store

logger = logging.getLogger(__name__)

Assembler = Callable[[Config], tuple[Engine, EngineInfo]]


def assemble(config: Config) -> tuple[Engine, EngineInfo]:
    blueprint = draw_up(config)
    for name, text in describe(plan := blueprint.plan):
        logger.info("%s: %s", name, text)
    store, block_size = Store(config, plan), plan.limits.block_size
    return build_engine(blueprint, lambda given: CountingRunner(load_runner(given), store, block_size))


def start_engine(config: Config, make: Assembler = assemble) -> tuple[Engine, EngineInfo]:
    """Call it before starting the threads that serve."""
    threading.stack_size(THREAD_STACK_BYTES)
    # Start-up makes a million lasting objects: collecting among them slows it, and later stalls steps.
    gc.disable()
    engine, info = make(config)
    gc.collect()
    gc.freeze()
    gc.enable()
    # A step's tokens are sent by another thread, which by default would wait 5 ms for each turn.
    sys.setswitchinterval(0.0005)
    return engine, info
