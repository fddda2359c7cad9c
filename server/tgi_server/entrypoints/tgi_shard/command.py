"""`text-generation-server serve` runs the engine as the one shard of a TGI router.

TGI's launcher starts one such process for each rank, and waits for all their sockets. Rank 0 runs the whole
model, on as many ranks as WORLD_SIZE says. The other processes only create their sockets, and wait.
"""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.entrypoints.engines import load_engine, open_async_llm
from tgi_server.entrypoints.tgi_shard.arguments import add_parser, read_arguments
from tgi_server.entrypoints.tgi_shard.service import Shard, make_server
from tgi_server.entrypoints.tgi_shard.socket_file import SocketFile
from tgi_server.executor.engine_process import startup
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.protocol.errors import ConfigError, StartupError

logger = logging.getLogger(__name__)


def add_command(commands: Any) -> None:
    add_parser(commands).set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    config, uds_path, rank = read_arguments(flags, environment.variables())
    socket_file = SocketFile(uds_path, rank)

    def exit_with(status: int) -> NoReturn:
        socket_file.remove()
        # An orderly exit would wait for a compiler, and for calls that wait for the engine.
        os._exit(status)

    # There is nothing to drain: the launcher stops the router first.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: exit_with(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
        signal.signal(signal.SIGHUP, lambda *_: exit_with(0))
    try:
        socket_file.remove_stale()
        if rank:
            _idle(socket_file)
        asyncio.run(_serve(config, socket_file, exit_with))
    except StartupError as error:
        logger.error("%s", error)
        exit_with(EXPLAINED_FAILURE)
    except Exception:
        logger.exception("The shard failed.")
        exit_with(1)


def _idle(socket_file: SocketFile) -> NoReturn:
    with socket_file.bind_idle() as listener:
        logger.info("This process only holds %s: that of rank 0 runs all the ranks.", socket_file.path)
        while True:
            listener.accept()[0].close()


async def _serve(config: Config, socket_file: SocketFile, exit_with: Callable[[int], NoReturn]) -> None:
    config = config.with_settings(
        max_stop_sequences=sys.maxsize,  # the router counts them, by a limit that the shard is not told
        shard_uds_path=f"{socket_file.path}-engine",  # the link to a rank's socket must not replace ours
    )
    make_engine = functools.partial(load_engine, records_bucket_stats=True)
    async with contextlib.AsyncExitStack() as stack:
        with startup():
            # This warms the essential buckets, as tgi-gaudi's router may skip its Warmup call.
            llm = await stack.enter_async_context(open_async_llm(config, make_engine=make_engine))
            if llm.model.info.pooling:
                raise ConfigError("TGI's router cannot serve a pooling model: use text-generation-launcher.")
        server = make_server(llm, Shard(llm, (await llm.plan())["block_size"], socket_file.url))
        socket_file.bind(server)
        server.start()
        logger.info("Listening on %s.", socket_file.url)
        await llm.is_shut_down.wait()
        exit_with(1)
