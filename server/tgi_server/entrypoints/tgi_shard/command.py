"""`text-generation-server serve`: the engine as the one shard of a TGI router."""

import argparse
import logging
import os
import signal
from typing import Any, NoReturn

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.entrypoints.tgi_shard.arguments import add_parser, read_arguments
from tgi_server.entrypoints.tgi_shard.socket_file import SocketFile
from tgi_server.executor.startup import start_engine
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)


def add_command(commands: Any) -> None:
    add_parser(commands).set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    config, uds_path = read_arguments(flags, environment.variables())
    socket_file = SocketFile(uds_path)

    def leave(status: int) -> NoReturn:
        socket_file.remove()
        # An orderly exit would wait for a compiler, and for calls that wait for the engine.
        os._exit(status)

    # There is nothing to drain: the launcher stops the router first.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: leave(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
        signal.signal(signal.SIGHUP, lambda *_: leave(0))
    try:
        socket_file.make_way()
        _serve(config, socket_file)
    except StartupError as error:
        logger.error("%s", error)
        leave(EXPLAINED_FAILURE)
    except Exception:
        logger.exception("The shard failed.")
        leave(1)


def _serve(config: Config, socket_file: SocketFile) -> None:
    engine, info = start_engine(config)
    # The other commands have no need of gRPC and tokenizers.
    from tgi_server.engine.rpc.server import engine_service
    from tgi_server.entrypoints.tgi_shard.service import Shard, make_server

    loop = EngineCoreLoop(engine)
    server = make_server(Shard(config, info, engine.plan.limits, loop, socket_file.url))
    server.add_generic_rpc_handlers([engine_service(info, loop)])  # for the static benchmark
    # Not left to the Warmup call, which tgi-gaudi's router may skip. The loop warms the finer shapes.
    while not engine.warmup.ready:
        engine.warmup.warm_next()
    socket_file.bind(server)
    server.start()
    logger.info("Listening on %s.", socket_file.url)
    loop.run()
