"""How a process that serves gets its engine."""

import gc
import logging
import threading

from tgi_protocol.child import THREAD_STACK_BYTES
from tgi_protocol.config import Config
from tgi_protocol.messages import EngineInfo
from tgi_server.assembly import build_engine, draw_up
from tgi_server.engine.engine import Engine
from tgi_server.plan.report import describe

logger = logging.getLogger(__name__)


def start_engine(config: Config) -> tuple[Engine, EngineInfo]:
    """Call it before starting the threads that serve."""
    threading.stack_size(THREAD_STACK_BYTES)
    # Start-up makes a million lasting objects: collecting among them slows it, and later stalls steps.
    gc.disable()
    blueprint = draw_up(config)
    for name, text in describe(blueprint.plan):
        logger.info("%s: %s", name, text)
    engine, info = build_engine(blueprint)
    gc.collect()
    gc.freeze()
    gc.enable()
    return engine, info
