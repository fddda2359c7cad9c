"""Ranks in processes of their own, which are kept and followed as a server's are."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tgi_launcher.replicas import Replicas, open_replicas
from tgi_library.backend import Backend
from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError
from tgi_protocol.pulse import open_page
from tgi_router.adapters import Adapters
from tgi_router.dispatch import Dispatcher
from tgi_router.fleet import Fleet
from tgi_router.metrics import Metrics, RouterState

_POLL_SECONDS = 0.1


@contextlib.asynccontextmanager
async def open_ranks(config: Config, dispatcher: Dispatcher) -> AsyncIterator[Backend]:
    with open_replicas(config, "tgi_server") as replicas:
        pulses = list(map(open_page, replicas.pages))
        metrics = Metrics(lambda: RouterState(True, 0, 0, 0), len(pulses))
        fleet = Fleet(config, pulses, dispatcher, metrics, Adapters(config))
        tasks = keeping, following, starting = [
            asyncio.create_task(work) for work in (_keep(replicas), fleet.run(), fleet.started.wait())
        ]

        async def watch() -> None:
            done, _ = await asyncio.wait([keeping, following], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()

        async def finish_warmup() -> None:
            while not fleet.is_warm and not keeping.done():
                await asyncio.sleep(_POLL_SECONDS)

        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not starting.done():
                await watch()
            assert fleet.model is not None
            yield Backend(*fleet.model, fleet.ask, watch, finish_warmup)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _keep(replicas: Replicas) -> None:
    while replicas.tend(time.monotonic()) is None:
        await asyncio.sleep(_POLL_SECONDS)
    raise StartupError("The engine's processes have failed: their last lines above name the cause.")
