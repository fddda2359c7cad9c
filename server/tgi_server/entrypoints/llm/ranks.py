"""Ranks in processes of their own, which are kept and followed as a server's are."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tgi_server.config.config import Config
from tgi_server.entrypoints.llm.backend import Backend
from tgi_server.executor.supervision.replicas import ENGINE_MODULE, Replicas, open_replicas
from tgi_server.frontend.adapters import Adapters
from tgi_server.frontend.metrics import Metrics, RouterState
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.routing.replica_pool import ReplicaPool
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.heartbeat import open_page

_POLL_SECONDS = 0.1


@contextlib.asynccontextmanager
async def open_ranks(config: Config, dispatcher: Dispatcher) -> AsyncIterator[Backend]:
    with open_replicas(config, ENGINE_MODULE) as replicas:
        heartbeats = list(map(open_page, replicas.pages))
        metrics = Metrics(lambda: RouterState(True, 0, 0, 0), len(heartbeats))
        replica_pool = ReplicaPool(config, heartbeats, dispatcher, metrics, Adapters(config))
        tasks = keeping, following, starting = [
            asyncio.create_task(work)
            for work in (_keep(replicas), replica_pool.run(), replica_pool.started.wait())
        ]

        async def watch() -> None:
            done, _ = await asyncio.wait([keeping, following], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()

        async def finish_warmup() -> None:
            while not replica_pool.is_warm and not keeping.done():
                await asyncio.sleep(_POLL_SECONDS)

        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not starting.done():
                await watch()
            assert replica_pool.model is not None
            yield Backend(*replica_pool.model, replica_pool.ask, watch, finish_warmup)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _keep(replicas: Replicas) -> None:
    while replicas.tend(time.monotonic()) is None:
        await asyncio.sleep(_POLL_SECONDS)
    raise StartupError("The engine's processes have failed: their last lines above name the cause.")
