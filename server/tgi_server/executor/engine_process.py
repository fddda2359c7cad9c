"""The process of an engine, or of one of its other ranks, as the launcher starts it."""

import logging
import signal
import time
from functools import partial

from tgi_server.engine.core import EngineCore
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.rpc.server import start_service
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.startup import Assembler, assemble, log_plan, start_engine, starting
from tgi_server.executor.supervision.child_main import ChildArguments, run_child
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.heartbeat import Phase, open_page
from tgi_server.protocol.messages import EngineInfo

# What ends one rank ends the others too. In this time the launcher stops them, so it is told only once.
_SECONDS_BEFORE_COMPLAINING = 2


def main(child_arguments: ChildArguments, make: Assembler | None = None) -> None:
    rank_info, config = child_arguments.rank_info, child_arguments.config
    # systemd sends SIGTERM to every process of a service, and the drain still needs the engine.
    # Compilers would inherit SIG_IGN, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    if rank_info.index:  # these would repeat the first
        for name in ("tgi_patches", "tgi_server"):
            logging.getLogger(name).setLevel(
                logging.DEBUG if config.observability.log_level == "debug" else logging.WARNING
            )
        logging.getLogger("tgi_server.executor.multiprocess").setLevel(
            logging.getLogger("tgi_launcher").level
        )
    try:
        if make is not None or rank_info.mesh.size == 1:
            _serve(child_arguments, *start_engine(config, make or assemble))
        else:
            _take_seat(child_arguments)
    except BaseException as error:
        if rank_info.mesh.size > 1 and (rank_info.index or not isinstance(error, StartupError)):
            time.sleep(_SECONDS_BEFORE_COMPLAINING)
        raise


def _serve(child_arguments: ChildArguments, engine: EngineCore, info: EngineInfo) -> None:
    heartbeat = open_page(child_arguments.heartbeat_fds[0])
    heartbeat.model_sha = (info.model_sha or "").encode()[:64]
    # The profiler writes its trace within a step, which can keep the host busy for minutes.
    only_waits = not (engine.plan.device.computes_on_host or child_arguments.config.observability.prof_step)
    loop = EngineCoreLoop(engine, heartbeat, Phase.SERVING_ON_CARD if only_waits else Phase.SERVING)
    server = start_service(heartbeat.address.decode(), heartbeat.secret, info, loop, child_arguments.config)
    try:
        loop.run()
    finally:
        server.stop(grace=None)


def _take_seat(child_arguments: ChildArguments) -> None:
    with starting():
        engine_config = create_engine_config(child_arguments.config, rank_info=child_arguments.rank_info)
        from tgi_server.executor.multiprocess import Rank  # torch must follow the device's preparation

        log_plan(engine_config.plan)
        secret = open_page(child_arguments.heartbeat_fds[0]).secret
        rank = Rank(engine_config, child_arguments.rank_info, child_arguments.rendezvous, secret)
        run = (
            rank.follow if child_arguments.rank_info.rank else partial(_serve, child_arguments, *rank.lead())
        )
    run()


if __name__ == "__main__":
    run_child(main)
