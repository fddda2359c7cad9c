"""The engine process, as the launcher starts it."""

from tgi_protocol.child import Assignment, run_child
from tgi_protocol.pulse import open_page
from tgi_server.engine.loop import EngineLoop
from tgi_server.rpc.service import start_service
from tgi_server.startup import Assembler, assemble, start_engine


def main(assignment: Assignment, make: Assembler = assemble) -> None:
    engine, info = start_engine(assignment.config, make)
    pulse = open_page(assignment.pulse_fd)
    pulse.model_sha = (info.model_sha or "").encode()[:64]
    loop = EngineLoop(engine, pulse)
    server = start_service(assignment.engine_address, info, loop)
    try:
        loop.run()
    finally:
        server.stop(grace=None)


if __name__ == "__main__":
    run_child(main)
