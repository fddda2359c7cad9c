"""Follows each replica through all its lives, and knows the model that they serve."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import grpc
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.frontend.adapters import Adapters
from tgi_server.frontend.metrics import Metrics
from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import RESTARTING, GenerationError, UnavailableError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.messages import EngineInfo, Update

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_IDENTIFYING = ("model_sha", "model_fingerprint", "tokenizer")
_LIMITS = tuple(name for name in EngineInfo.__struct_fields__ if name.startswith("max_"))


class Model(NamedTuple):
    info: EngineInfo
    validator: Validator


class ReplicaPool:
    def __init__(
        self,
        config: Config,
        heartbeats: Sequence[Heartbeat],
        dispatcher: Dispatcher,
        metrics: Metrics,
        adapters: Adapters,
    ) -> None:
        self.model: Model | None = None
        self.started = asyncio.Event()  # once all have been ready. From then on, one is enough
        self._config = config
        self._pulses = heartbeats
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._adapters = adapters
        self._infos: dict[int, EngineInfo] = {}
        self._ready: dict[int, Replica] = {}
        self._awaited = set(range(len(heartbeats)))
        self._warm: set[int] = set()  # those that have once been so
        self._adopting = asyncio.Lock()

    @property
    def is_stalled(self) -> bool:
        return not self.serving and any(heartbeat.is_stalled for heartbeat in self._pulses)

    @property
    def serving(self) -> list[Replica]:
        return [replica for index, replica in self._ready.items() if not self._pulses[index].is_stalled]

    def first_engine(self) -> EngineClient | None:
        link = self._ready[0].link if 0 in self._ready else None
        return link if isinstance(link, EngineClient) else None

    @property
    def is_warm(self) -> bool:
        return len(self._warm) == len(self._pulses)

    async def ask(self, name: str, data: bytes) -> bytes:
        """Of the least busy replica that answers."""
        for replica in sorted(self.serving, key=lambda each: each.requests):
            assert isinstance(replica.link, EngineClient)
            with contextlib.suppress(grpc.RpcError):
                return await replica.link.ask(name, data)
        raise UnavailableError(RESTARTING)

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, range(len(self._pulses))))

    async def _follow(self, index: int) -> None:
        heartbeat = self._pulses[index]
        while True:
            if address := heartbeat.address.decode():
                deaths, life = heartbeat.deaths, asyncio.create_task(self._live(index, address))
                try:
                    while heartbeat.deaths == deaths and not life.done():
                        await asyncio.wait([life], timeout=_POLL_SECONDS)
                finally:
                    life.cancel()
                    await asyncio.wait([life])
                if not life.cancelled():
                    life.result()
            await asyncio.sleep(_POLL_SECONDS)

    async def _live(self, index: int, address: str) -> None:
        def on_update(update: Update) -> None:
            self._metrics.record_update(update, index)
            if update.status.warmup_progress == 1:
                self._warm.add(index)
            if update.status.ready and index not in self._ready:
                cache_tokens = self._infos[index].max_batch_total_tokens * self._config.cache.prefix_caching
                self._attach(
                    index, Replica(engine, ParallelLayout.of(self._config).role(index), address, cache_tokens)
                )

        engine = EngineClient(address, self._pulses[index].secret)
        try:
            if not await self._adopt(index, await engine.info()):
                logger.error("Replica %d has another model than the others, and gets no request.", index)
                await asyncio.Event().wait()
            await self._adapters.welcome(engine, self._infos[index].adapters)
            await engine.stream(on_update, self._dispatcher.deliver)
        except grpc.RpcError as error:
            logger.debug("Lost replica %d: %s", index, error)
        finally:
            self._infos.pop(index, None)
            self._adapters.forget(engine)
            self._metrics.forget_engine(index)
            if (replica := self._ready.pop(index, None)) is not None:
                self._metrics.count_engine_loss()
                self._dispatcher.detach(replica)
            await engine.close()

    async def _adopt(self, index: int, info: EngineInfo) -> bool:
        async with self._adopting:
            return await self._settle_model(index, info)

    async def _settle_model(self, index: int, info: EngineInfo) -> bool:
        """A new engine plans with the memory that is free then, and a folder's files may have changed."""
        known = self.model and self.model.info
        if known and any(getattr(known, name) != getattr(info, name) for name in _IDENTIFYING):
            if self._infos:
                return False
            logger.warning("The model's files have changed since the launch, and the new ones are served.")
            self._dispatcher.fail_all(GenerationError("the model changed while the engine restarted"))
            if known.model_fingerprint != info.model_fingerprint:
                self._adapters.unload_results()
        elif known:
            info = replace(info, tokenizer=known.tokenizer)  # one copy of its megabytes
        self._infos[index] = info
        least = {name: min(getattr(each, name) for each in self._infos.values()) for name in _LIMITS}
        if (common := replace(info, **least)) != known:
            self.model = Model(common, await asyncio.to_thread(Validator.for_engine, common, self._config))
            self._metrics.set_limits(common)
        return True

    def _attach(self, index: int, replica: Replica) -> None:
        if index not in self._awaited:
            name = "The engine" if len(self._pulses) == 1 else f"Replica {index}"
            logger.info("%s is back; %d requests were waiting.", name, self._dispatcher.held)
        self._ready[index] = replica
        self._dispatcher.attach(replica)
        self._awaited.discard(index)
        if not self._awaited:
            self.started.set()
