"""What all routes share: the engine, the tokenizer, readiness and the bounds on work."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from starlette.requests import Request

from tgi_server.config.config import Config
from tgi_server.entrypoints.http.fine_tuning.jobs import Jobs
from tgi_server.entrypoints.http.fine_tuning.store import Store
from tgi_server.frontend.adapters import Adapters
from tgi_server.frontend.admission import Budget, Workers
from tgi_server.frontend.image_fetcher import image_budget
from tgi_server.frontend.metrics import Metrics, RouterState
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.frontend.routing.replica_pool import Model, ReplicaPool
from tgi_server.frontend.validation import NEW_TOKENS_WITHOUT_EOS
from tgi_server.protocol.errors import RESTARTING, GenerationError, UnavailableError, ValidationError
from tgi_server.protocol.heartbeat import Heartbeat

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_STARTING = "the model is loading or warming up; try again when /ready answers 200"
_STALLED = "the engine has stalled"
_DRAINING = "the server is shutting down"
_POLL_SECONDS = 0.05
_TIDY_SECONDS = 1


class Service:
    def __init__(self, config: Config, heartbeats: Sequence[Heartbeat]) -> None:
        self.config = config
        self.dispatcher = Dispatcher()
        self.request_ids = itertools.count(1)
        self.workers = Workers(config.server.validation_workers)
        self.slots = Budget(config.server.max_concurrent_requests, "requests")
        self.uploads = Budget(
            config.server.max_concurrent_requests * config.server.payload_limit, "bytes of bodies"
        )
        self.image_bytes = Budget(image_budget(config), "bytes of images")
        # An engine decodes one image at a time. More calls would only hold copies of files, and its threads.
        self._image_reads = asyncio.Semaphore(2 * len(heartbeats))
        self.metrics = Metrics(self._state, len(heartbeats))
        self._tokenizations = Budget(config.server.max_concurrent_requests, "texts to tokenize")
        self.adapters = Adapters(config)
        self.loading = asyncio.Lock()  # of an adapter
        self._replica_pool = ReplicaPool(config, heartbeats, self.dispatcher, self.metrics, self.adapters)
        self.jobs: Jobs | None = None
        if config.training.fine_tuning and config.lora.adapter_dir is not None:
            store = Store(config.lora.adapter_dir, config.model.model_id)
            self.jobs = Jobs(store, self.adapters, self._training_engine, config.training.max_stored_bytes)
        self._has_started = False
        self._draining = False
        self._open_requests = 0
        self._ending: str | None = None

    async def ask_engine(self, name: str, data: bytes) -> bytes:
        async with self._image_reads:
            return await self._replica_pool.ask(name, data)

    def check_live(self) -> None:
        if self._replica_pool.is_stalled:
            raise UnavailableError(_STALLED)

    def check_not_draining(self) -> None:
        """Refuses a request as it arrives. One that began before the drain is served to its end."""
        if self._draining:
            raise UnavailableError(_DRAINING)

    @contextlib.contextmanager
    def track_request(self) -> Iterator[None]:
        """Makes the drain wait for a request, from its headers to the end of its reply."""
        count = 0 if self._draining else 1
        self._open_requests += count
        try:
            yield
        finally:
            self._open_requests -= count

    def ready_model(self) -> Model:
        """Tests that the engine is ready, for the probes and for new work."""
        self.check_live()
        if (obstacle := self._obstacle()) or self._replica_pool.model is None:
            raise UnavailableError(obstacle)
        return self._replica_pool.model

    def check_not_ended(self) -> None:
        """For work that is already admitted, which outlasts a restart and which a drain lets finish."""
        if self._ending is not None:
            raise UnavailableError(self._ending)

    def take_slots(self, count: int) -> None:
        if count > self.slots.limit:  # trying again would never help
            raise ValidationError(
                f"the prompts times `n` or `best_of` must be at most {self.slots.limit} "
                f"(--max-concurrent-requests). Given: {count}"
            )
        self.slots.take(count)

    async def tokenize(self, request: Request, work: Callable[[], ResultT]) -> ResultT:
        """For the routes that take no slot."""
        self._tokenizations.take(1)
        try:
            return await self.workers.run(request.state.body_bytes, work)
        finally:
            self._tokenizations.give_back(1)

    async def run(self) -> None:
        if self.config.sampling.text_generation_server_ignore_eos_token:
            logger.warning(
                "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN is set, so answers run on past their end, to %d "
                "tokens unless a request gives a length. It is for benchmarks: unset it to serve users.",
                NEW_TOKENS_WITHOUT_EOS,
            )
        if self.config.lora.adapter_dir is not None and not self.config.server.api_key:
            logger.info("Without --api-key, only local clients may manage files, jobs and adapters.")
        await asyncio.gather(self._replica_pool.run(), self._open(), self._tidy_adapters())

    async def drain(self) -> None:
        self._draining = True
        seconds, loop = self.config.supervision.graceful_termination_timeout, asyncio.get_running_loop()
        deadline = loop.time() + seconds
        if self._open_requests and self._ending is None:
            logger.info("Waiting up to %d s for %d running requests.", seconds, self._open_requests)
        while self._open_requests and self._ending is None:
            if loop.time() >= deadline:
                logger.warning("Ending %d requests that did not finish in time.", self._open_requests)
                self.end(_DRAINING)
            await asyncio.sleep(_POLL_SECONDS)

    def end(self, reason: str) -> None:
        self._ending = reason
        self.dispatcher.fail_all(GenerationError(reason))

    async def _tidy_adapters(self) -> None:
        while self.config.lora.adapter_dir is not None:
            await asyncio.sleep(_TIDY_SECONDS)
            await self.adapters.tidy()

    async def _open(self) -> None:
        await self._replica_pool.started.wait()
        if self.jobs is not None:
            await self.jobs.open()
        self._has_started = True
        if not self._draining:
            # Scripts wait for this word, so nothing else may log it.
            logger.info(
                "Connected: serving %s on port %d.", self.config.model.model_id, self.config.server.port
            )
        if self.jobs is not None:
            await self.jobs.run()

    def _training_engine(self) -> EngineClient | None:
        """No job starts beside a suspect's trial, or a crash of its own would convict that request."""
        return None if self.dispatcher.holds_trial else self._replica_pool.first_engine()

    def _obstacle(self) -> str | None:
        if not self._has_started:
            return _STARTING
        return None if self._replica_pool.serving else RESTARTING

    def _state(self) -> RouterState:
        writers = sum(replica.role != "prefill" for replica in self._replica_pool.serving)
        is_ready = not (self._draining or self._obstacle())
        return RouterState(is_ready, self.slots.taken, self.slots.limit, self.dispatcher.held, writers)


def service_of(request: Request) -> Service:
    return request.app.state.service
