"""Keeps a connection to each replica's engine across its restarts, and knows the model that they serve."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.frontend.adapters import AdapterRegistry
from tgi_server.frontend.metrics import Metrics
from tgi_server.frontend.pooling.model import PoolingModel, pooling_models
from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.routing.engine_client import EngineClient, EngineLostError
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import RESTARTING, GenerationError, UnavailableError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.messages import EngineInfo, Status, Update
from tgi_server.protocol.pooling import PoolingTask
from tgi_server.protocol.rpc import EngineCalls

logger = logging.getLogger(__name__)

P = ParamSpec("P")
ResultT = TypeVar("ResultT")

MODEL_CHANGED = "the model changed while the engine restarted"

_POLL_SECONDS = 0.1
_IDENTITY_FIELDS = ("model_sha", "model_fingerprint", "tokenizer", "pooling")
_LIMIT_FIELDS = tuple(name for name in EngineInfo.__struct_fields__ if name.startswith("max_"))


class Model(NamedTuple):
    """The model that the replicas serve, with the limits that hold on all of them."""

    info: EngineInfo
    validator: Validator


class ReplicaPool:
    """Connects to each engine when its heartbeat has an address, and attaches it to the dispatcher."""

    def __init__(
        self,
        config: Config,
        heartbeats: Sequence[Heartbeat],
        connect: Callable[[Heartbeat], EngineClient],
        dispatcher: Dispatcher,
        metrics: Metrics,
        adapters: AdapterRegistry,
    ) -> None:
        self.model: Model | None = None
        self.pooling_models: dict[PoolingTask, PoolingModel] = {}
        self.started = asyncio.Event()  # set once every replica has been ready. From then on, one is enough
        self.heartbeats = heartbeats
        self.statuses = [Status()] * len(heartbeats)  # the last that each replica sent
        self._config = config
        self._connect = connect
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._adapters = adapters
        self._infos: dict[int, EngineInfo] = {}
        self._ready: dict[int, Replica] = {}
        self._never_ready = set(range(len(heartbeats)))
        self._model_lock = asyncio.Lock()

    @property
    def is_stalled(self) -> bool:
        return not self.serving and any(heartbeat.is_stalled for heartbeat in self.heartbeats)

    @property
    def serving(self) -> list[Replica]:
        return [replica for index, replica in self._ready.items() if not self.heartbeats[index].is_stalled]

    def first_engine(self) -> EngineClient | None:
        return self._ready[0].client if 0 in self._ready else None

    async def call(
        self, method: Callable[Concatenate[EngineCalls, P], ResultT], *args: P.args, **kwargs: P.kwargs
    ) -> ResultT:
        """Runs a method of `EngineCalls` on the least busy replica that answers."""
        for replica in sorted(self.serving, key=lambda replica: replica.requests):
            with contextlib.suppress(EngineLostError):
                return await replica.client.call(method, *args, **kwargs)
        raise UnavailableError(RESTARTING)

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_connected, range(len(self.heartbeats))))

    async def _keep_connected(self, index: int) -> None:
        heartbeat = self.heartbeats[index]
        while True:
            if heartbeat.address:
                deaths, connection = heartbeat.deaths, asyncio.create_task(self._run_connection(index))
                try:
                    while heartbeat.deaths == deaths and not connection.done():
                        await asyncio.wait([connection], timeout=_POLL_SECONDS)
                finally:
                    connection.cancel()
                    await asyncio.wait([connection])
                if not connection.cancelled():
                    connection.result()
            await asyncio.sleep(_POLL_SECONDS)

    async def _run_connection(self, index: int) -> None:
        def on_update(update: Update) -> None:
            self._metrics.record_update(update, index)
            self.statuses[index] = update.status
            if update.status.ready and index not in self._ready:
                self._attach(index, engine, address)

        address, engine = self.heartbeats[index].address.decode(), self._connect(self.heartbeats[index])
        try:
            info = await engine.call(EngineCalls.info)
            async with self._model_lock:
                is_same_model = await self._update_model(index, info)
            del info  # it holds a copy of the tokenizer
            if not is_same_model:
                logger.error("Replica %d has another model than the others, and gets no request.", index)
                await asyncio.Event().wait()
            await self._adapters.add_engine(engine, self._infos[index].adapters)
            await engine.stream(on_update, self._dispatcher.deliver)
        except EngineLostError as error:
            logger.debug("Lost replica %d: %s", index, error)
        finally:
            self._infos.pop(index, None)
            self._adapters.remove_engine(engine)
            self._metrics.forget_engine(index)
            if (replica := self._ready.pop(index, None)) is not None:
                self._metrics.count_engine_loss()
                self._dispatcher.detach(replica)
            await engine.close()

    async def _update_model(self, index: int, info: EngineInfo) -> bool:
        """Takes in a new engine's model and limits. Returns False if other replicas serve another model.

        A new engine plans with the memory that is free then, and a folder's files may have changed.
        """
        known = self.model and self.model.info
        if known and any(getattr(known, name) != getattr(info, name) for name in _IDENTITY_FIELDS):
            if self._infos:
                return False
            logger.warning("The model's files have changed since the launch, and the new ones are served.")
            self._dispatcher.fail_all(GenerationError(MODEL_CHANGED))
            if known.model_fingerprint != info.model_fingerprint:
                self._adapters.unload_results()
        elif known:
            info = replace(info, tokenizer=known.tokenizer, pooling=known.pooling)  # keeps one copy
        self._infos[index] = info
        limits = {name: min(getattr(each, name) for each in self._infos.values()) for name in _LIMIT_FIELDS}
        if (common := replace(info, **limits)) != known:
            self.pooling_models = await asyncio.to_thread(pooling_models, common, self._config)
            self.model = Model(common, await asyncio.to_thread(Validator.for_engine, common, self._config))
            self._metrics.set_limits(common)
        return True

    def _attach(self, index: int, engine: EngineClient, address: str) -> None:
        if index not in self._never_ready:
            name = "The engine" if len(self.heartbeats) == 1 else f"Replica {index}"
            logger.info("%s is back; %d requests were waiting.", name, self._dispatcher.held)
        cache_tokens = self._infos[index].max_batch_total_tokens * self._config.cache.prefix_caching
        replica = Replica(engine, ParallelLayout.of(self._config).role(index), address, cache_tokens)
        self._ready[index] = replica
        self._dispatcher.attach(replica)
        self._never_ready.discard(index)
        if not self._never_ready:
            self.started.set()
