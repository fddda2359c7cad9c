"""The process of one rank. A replica's first rank runs the engine, and the others run only a worker."""

import contextlib
import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tgi_server.engine.core import EngineCore
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.rpc.server import start_server
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.supervision.child_main import THREAD_STACK_BYTES, ChildArguments, run_child
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.heartbeat import Phase, open_heartbeat

if TYPE_CHECKING:
    from tgi_server.executor.rendezvous import ReplicaGroup
    from tgi_server.worker.worker import Worker

# Whatever ends one rank ends the others too. The supervisor stops them within this time, so that the
# cause is logged only once.
_ERROR_DELAY_SECONDS = 2


def join_replica(arguments: ChildArguments) -> "tuple[Worker, ReplicaGroup | None]":
    """Plans this rank and joins the replica's other ranks. The worker has not loaded its model yet."""
    rank_info, group = arguments.rank_info, None
    engine_config = create_engine_config(arguments.config, rank_info=rank_info, may_pool=True)
    # These import torch, which must load after the device has been prepared.
    from tgi_server.executor.rendezvous import ReplicaGroup
    from tgi_server.worker.worker import Worker

    if rank_info.parallel.replica_size > 1:
        secret = open_heartbeat(arguments.heartbeat_fds[0]).secret if arguments.heartbeat_fds else b""
        group = ReplicaGroup(rank_info, arguments.rendezvous, secret)
        engine_config = group.join(engine_config)
    return Worker(engine_config, rank_info), group


def _start_engine(arguments: ChildArguments) -> EngineCore:
    worker, group = join_replica(arguments)
    return create_engine(worker.engine_config, worker, group, records_bucket_stats=True)


def main(
    arguments: ChildArguments, start_engine: Callable[[ChildArguments], EngineCore] = _start_engine
) -> None:
    """Runs a rank until its process is ended. Tests and benchmarks give an engine on a simulated device."""
    rank_info = arguments.rank_info
    # systemd sends SIGTERM to every process of a service, and the drain still needs the engine.
    # Compilers would inherit SIG_IGN, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    if rank_info.index and arguments.config.observability.log_level != "debug":
        # Only what differs between the ranks is logged by all of them.
        logging.getLogger("tgi_server.ranks").setLevel(logging.getLogger("tgi_server").level)
        for name in ("tgi_patches", "tgi_server"):
            logging.getLogger(name).setLevel(logging.WARNING)
    try:
        if rank_info.rank:
            _serve_worker(arguments)
        else:
            with startup():
                engine = start_engine(arguments)
            _serve_engine(arguments, engine)
    except BaseException as error:
        if rank_info.parallel.size > 1 and (rank_info.index or not isinstance(error, StartupError)):
            time.sleep(_ERROR_DELAY_SECONDS)
        if isinstance(error, StartupError) and arguments.heartbeat_fds:
            open_heartbeat(arguments.heartbeat_fds[0]).report_error(str(error))
        raise


@contextlib.contextmanager
def startup() -> Iterator[None]:
    """Surrounds a rank's start, and then tunes the interpreter for serving."""
    threading.stack_size(THREAD_STACK_BYTES)
    # A start makes a million lasting objects. Collecting among them slows it, and would later stall steps.
    gc.disable()
    yield
    gc.collect()
    gc.freeze()
    gc.enable()
    # A step's tokens are sent by another thread, which by default would wait 5 ms for each turn.
    sys.setswitchinterval(0.0005)


def _serve_worker(arguments: ChildArguments) -> None:
    with startup():
        worker, group = join_replica(arguments)
        worker.load_model()
    assert group is not None
    group.serve(worker)


def _serve_engine(arguments: ChildArguments, engine: EngineCore) -> None:
    heartbeat = open_heartbeat(arguments.heartbeat_fds[0])
    heartbeat.model_sha = (engine.info.model_sha or "").encode()[:64]
    # The profiler writes its trace within a step, which can keep the host busy for minutes.
    only_waits = not (engine.plan.device.computes_on_host or arguments.config.observability.prof_step)
    loop = EngineCoreLoop(engine, heartbeat, Phase.SERVING_ON_CARD if only_waits else Phase.SERVING)
    server = start_server(heartbeat.address.decode(), heartbeat.secret, loop, arguments.config)
    try:
        loop.run()
    finally:
        server.stop(grace=None)


if __name__ == "__main__":
    run_child(main)
