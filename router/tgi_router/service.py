"""What all routes share: the engine, the tokenizer, readiness and the bounds on work."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import grpc
from starlette.requests import Request

from tgi_protocol.config import Config
from tgi_protocol.errors import GenerationError, UnavailableError, ValidationError
from tgi_protocol.messages import EngineInfo, Update
from tgi_protocol.pulse import Pulse
from tgi_router.admission import Budget, Workers
from tgi_router.dispatch import Dispatcher
from tgi_router.engine_client import EngineClient
from tgi_router.metrics import Metrics, RouterState
from tgi_text.validation import NEW_TOKENS_WITHOUT_EOS, Validator

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_STARTING = "the model is loading or warming up; try again when /ready answers 200"
_RESTARTING = "the engine is restarting; try again when /ready answers 200"
_STALLED = "the engine has stalled"
_DRAINING = "the server is shutting down"
_POLL_SECONDS = 0.05


class Model(NamedTuple):
    info: EngineInfo
    validator: Validator


class Service:
    def __init__(self, config: Config, engine_address: str, pulse: Pulse) -> None:
        self.config = config
        self.dispatcher = Dispatcher()
        self.request_ids = itertools.count(1)
        self.workers = Workers(config.validation_workers)
        self.slots = Budget(config.max_concurrent_requests, "requests")
        self.uploads = Budget(config.max_concurrent_requests * config.payload_limit, "bytes of bodies")
        self.open_replies = 0  # a slow client's lasts longer than its slots
        self.metrics = Metrics(self._state)
        self._tokenizations = Budget(config.max_concurrent_requests, "texts to tokenize")
        self._engine_address = engine_address
        self._pulse = pulse
        self._model: Model | None = None
        self._obstacle: str | None = _STARTING
        self._draining = False
        self._ending: str | None = None

    def check_live(self) -> None:
        if self._pulse.is_stalled:
            raise UnavailableError(_STALLED)

    def ready_model(self) -> Model:
        """The one test of readiness, for the probes and for new work."""
        self.check_live()
        if self._draining or self._obstacle is not None or self._model is None:
            raise UnavailableError(_DRAINING if self._draining else self._obstacle)
        return self._model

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
        """Follows the engine through all its lives."""
        if self.config.text_generation_server_ignore_eos_token:
            logger.warning(
                "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN is set, so answers run on past their end, to %d "
                "tokens unless a request gives a length. It is for benchmarks: unset it to serve users.",
                NEW_TOKENS_WITHOUT_EOS,
            )
        while True:
            engine = EngineClient(self._engine_address)
            try:
                await self._adopt(await engine.info())
                await engine.stream(partial(self._on_update, engine), self.dispatcher.deliver)
            except grpc.RpcError as error:
                logger.debug("Lost the engine: %s", error.details())
            finally:
                self._on_loss()
                await engine.close()
            await asyncio.sleep(_POLL_SECONDS)

    async def drain(self) -> None:
        self._draining = True
        seconds, loop = self.config.graceful_termination_timeout, asyncio.get_running_loop()
        deadline = loop.time() + seconds
        if self.open_replies and self._ending is None:
            logger.info("Waiting up to %d s for %d running requests.", seconds, self.open_replies)
        while self.open_replies and self._ending is None:
            if loop.time() >= deadline:
                logger.warning("Ending %d requests that did not finish in time.", self.open_replies)
                self.end(_DRAINING)
            await asyncio.sleep(_POLL_SECONDS)

    def end(self, reason: str) -> None:
        self._ending = reason
        self.dispatcher.fail_all(GenerationError(reason))

    async def _adopt(self, info: EngineInfo) -> None:
        """A new engine plans with the memory that is free then, and a folder's files may have changed."""
        if self._model is not None and self._model.info == info:
            return
        if self._model is not None and self._model.info.tokenizer != info.tokenizer:
            self.dispatcher.fail_all(GenerationError("the model changed while the engine restarted"))
        self._model = Model(info, await asyncio.to_thread(Validator.for_engine, info, self.config))
        self.metrics.set_limits(info)

    def _on_update(self, engine: EngineClient, update: Update) -> None:
        self.metrics.record_update(update)
        if self._obstacle is None or not update.status.ready:
            return
        if self._obstacle == _RESTARTING:
            logger.info("The engine is back, and %d requests go on.", self.dispatcher.held)
        elif not self._draining:
            # Scripts wait for this word, so nothing else may log it.
            logger.info("Connected: serving %s on port %d.", self.config.model_id, self.config.port)
        self._obstacle = None
        self.dispatcher.attach(engine)

    def _on_loss(self) -> None:
        self.metrics.forget_engine()
        if self._obstacle is None:
            self._obstacle = _RESTARTING
            self.metrics.count_engine_loss()
            self.dispatcher.detach()

    def _state(self) -> RouterState:
        is_ready = not (self._draining or self._obstacle or self._pulse.is_stalled)
        return RouterState(is_ready, self.slots.taken, self.slots.limit, self.dispatcher.held)


def service_of(request: Request) -> Service:
    return request.app.state.service
