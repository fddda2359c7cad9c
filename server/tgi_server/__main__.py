"""The engine process, as the launcher starts it."""

import gc
import logging

from tgi_protocol.child import Assignment, run_child
from tgi_server.assembly import build_engine, draw_up
from tgi_server.engine.loop import EngineLoop
from tgi_server.plan.report import describe
from tgi_server.rpc.service import start_service

logger = logging.getLogger("tgi_server")


def main(assignment: Assignment) -> None:
    # Start-up makes a million lasting objects: collecting among them slows it, and later stalls steps.
    gc.disable()
    blueprint = draw_up(assignment.config)
    for name, text in describe(blueprint.plan):
        logger.info("%s: %s", name, text)
    engine, info = build_engine(blueprint)
    gc.collect()
    gc.freeze()
    gc.enable()
    loop = EngineLoop(engine)
    server = start_service(assignment.engine_address, info, loop)
    try:
        loop.run()
    finally:
        server.stop(grace=None)


if __name__ == "__main__":
    run_child(main)
