"""What all routes share: the engine, the tokenizer, readiness and the request slots."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import grpc
from starlette.requests import Request

from tgi_protocol.config import Config
from tgi_protocol.errors import GenerationError, OverloadedError, UnavailableError, ValidationError
from tgi_protocol.messages import EngineInfo, Update
from tgi_router.engine_client import EngineClient
from tgi_router.metrics import Metrics
from tgi_text.validation import NEW_TOKENS_WITHOUT_EOS, Validator

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_STARTING = "the model is loading or warming up; try again when /ready answers 200"
_ENGINE_LOST = "the engine has stopped"
_DRAINING = "the server is shutting down"


class Model(NamedTuple):
    info: EngineInfo
    validator: Validator


class Service:
    def __init__(self, config: Config, engine_address: str) -> None:
        self.config = config
        self.metrics = Metrics()
        self.engine = EngineClient(engine_address)
        self.request_ids = itertools.count(1)
        self._workers = ThreadPoolExecutor(config.validation_workers, thread_name_prefix="tokenize")
        self._model: Model | None = None
        self._engine_ready = False
        self._engine_lost = False
        self._draining = False
        self._slots_taken = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def ready_model(self) -> Model:
        """The one test of readiness, for the probes and for new work."""
        if self._draining:
            raise UnavailableError(_DRAINING)
        return self.running_model()

    def running_model(self) -> Model:
        """For work that is already admitted, which a drain lets finish."""
        if self._engine_lost:
            raise UnavailableError(_ENGINE_LOST)
        if self._model is None or not self._engine_ready:
            raise UnavailableError(_STARTING)
        return self._model

    def take_slots(self, count: int) -> None:
        limit = self.config.max_concurrent_requests
        if count > limit:  # trying again would never help
            raise ValidationError(
                f"the prompts times `n` or `best_of` must be at most {limit} (--max-concurrent-requests). "
                f"Given: {count}"
            )
        if self._slots_taken + count > limit:
            raise OverloadedError(f"Model is overloaded: it takes {limit} requests at once; try again later")
        self._slots_taken += count
        self._idle.clear()

    def return_slots(self, count: int) -> None:
        self._slots_taken -= count
        if self._slots_taken == 0:
            self._idle.set()

    async def off_loop(self, work: Callable[[], ResultT]) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def run(self) -> None:
        """Follows the engine until its stream ends."""
        if self.config.text_generation_server_ignore_eos_token:
            logger.warning(
                "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN is set, so answers run on past their end, to %d "
                "tokens unless a request gives a length. It is for benchmarks: unset it to serve users.",
                NEW_TOKENS_WITHOUT_EOS,
            )
        try:
            info = await self.engine.info()
            self._model = Model(info, await self.off_loop(lambda: Validator.for_engine(info, self.config)))
            self.metrics.set_limits(info)
            await self.engine.stream(self._on_update)
            logger.error("The engine closed its stream.")
        except grpc.RpcError as error:
            logger.error("Lost the engine: %s", error.details())
        finally:
            self._engine_lost = True
            self.metrics.forget_engine()
            self.engine.fail_all(GenerationError(_ENGINE_LOST))
            await self.engine.close()

    async def drain(self) -> None:
        self._draining = True
        if self._idle.is_set():
            return
        seconds = self.config.graceful_termination_timeout
        logger.info("Waiting up to %d s for %d running requests.", seconds, self._slots_taken)
        try:
            await asyncio.wait_for(self._idle.wait(), seconds)
        except asyncio.TimeoutError:
            logger.warning("Ending %d requests that did not finish in time.", self._slots_taken)
            self.engine.fail_all(GenerationError(_DRAINING))

    def _on_update(self, update: Update) -> None:
        self.metrics.record_update(update)
        if update.status.ready and not self._engine_ready and not self._draining:
            # Scripts wait for this word, so nothing else may log it.
            logger.info("Connected: serving %s on port %d.", self.config.model_id, self.config.port)
        self._engine_ready = update.status.ready


def service_of(request: Request) -> Service:
    return request.app.state.service
