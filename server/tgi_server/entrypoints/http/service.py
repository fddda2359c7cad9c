"""The HTTP server's state on top of its `AsyncLLM`: readiness, draining and the limits on requests."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.address import describe_address
from tgi_server.entrypoints.http.api_keys import ApiKeys
from tgi_server.entrypoints.http.fine_tuning.jobs import Jobs
from tgi_server.entrypoints.http.fine_tuning.store import Store
from tgi_server.entrypoints.http.openai.responses.store import ResponseStore
from tgi_server.entrypoints.http.request_log import record_of
from tgi_server.entrypoints.http.tracing import current_traceparent
from tgi_server.frontend.admission import Budget, RequestContext
from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.image_fetcher import ImageFetcher, image_budget
from tgi_server.frontend.metrics import RouterState
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.frontend.routing.replica_pool import Model
from tgi_server.frontend.throughput_log import log_throughput
from tgi_server.frontend.validation import NEW_TOKENS_WITHOUT_EOS, Prompt, Validator
from tgi_server.protocol.errors import RESTARTING, UnavailableError

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_STARTING = "the model is loading or warming up; try again when /ready answers 200"
_STALLED = "the engine has stalled"
_DRAINING = "the server is shutting down"
_POLL_SECONDS = 0.05
_FREE_ADAPTERS_SECONDS = 1


class Service:
    """What all routes share. It answers 503 until `run` has seen the replicas start."""

    def __init__(self, llm: AsyncLLM) -> None:
        self.llm = llm
        self.config = config = llm.config
        self.metrics = llm.metrics
        self.metrics.router_state = self._state
        self.keys = ApiKeys(config.server)
        self.adapters = llm.adapters
        self.adapter_lock = asyncio.Lock()
        max_requests = config.server.max_concurrent_requests
        self.slots = Budget(max_requests, "requests")
        self.uploads = Budget(max_requests * config.server.payload_limit, "bytes of bodies")
        self._image_bytes = Budget(image_budget(config), "bytes of images")
        self._tokenizations = Budget(max_requests, "texts to tokenize")
        self.responses = ResponseStore()
        self.jobs: Jobs | None = None
        if config.training.fine_tuning and config.lora.adapter_dir is not None:
            store = Store(config.lora.adapter_dir, config.model.model_id)
            self.jobs = Jobs(store, self.adapters, self._training_engine, config.training.max_stored_bytes)
        self._has_started = False
        self._draining = False
        self._open_requests = 0

    def generate(
        self, request: Request, prompts: Sequence[Prompt], options: Options, dialect: Dialect
    ) -> Generation:
        self.ready_model()
        return self.llm.generate(prompts, options, dialect, self.context(request))

    def context(self, request: Request) -> RequestContext:
        """Puts a request whose body has been read under the server's and its tenant's limits."""

        async def watch_client() -> Exception:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            return ClientDisconnect()

        return RequestContext(
            tenant=self.keys.tenants[tenant_of(request)],
            is_in_batch=getattr(request.state, "is_batch", False),
            slots=self.slots,
            image_bytes=self._image_bytes,
            timeout=self.config.server.request_timeout,
            body_bytes=request.state.body_bytes,
            traceparent=current_traceparent.get(),
            watch_client=watch_client,
            usage=record_of(request.scope).usage,
        )

    def check_live(self) -> None:
        if self.llm.replicas.is_stalled:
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
        """Returns the model, or refuses a probe or a new request while no engine is ready."""
        self.check_live()
        if reason := self._unready_reason():
            raise UnavailableError(reason)
        return self.llm.model

    async def tokenize(self, request: Request, work: Callable[[], ResultT]) -> ResultT:
        """Runs the work in the tokenizer pool, for the routes that generate nothing and so take no slot."""
        with contextlib.ExitStack() as held:
            _hold(held, self._tokenizations, tenant := tenant_of(request), 1)
            return await self.llm.tokenizer_pool.run(request.state.body_bytes, work, tenant)

    async def count_tokens(self, request: Request, chat: Chat, model: str | None, dialect: Dialect) -> int:
        """Returns the length of a chat's prompt with its images, even if it is too long to be answered."""
        info, validator = self.ready_model()
        self.adapters.resolve(None, model, tenant := tenant_of(request))
        limits = replace(validator.limits, max_input_tokens=sys.maxsize, max_total_tokens=sys.maxsize)
        unlimited = Validator(validator.tokenizer, validator.chat_renderer, limits)
        with contextlib.ExitStack() as held:
            _hold(held, self._tokenizations, tenant, 1)
            fetcher = ImageFetcher(
                self.config,
                partial(self.llm.tokenize_image, tenant=tenant),
                partial(_hold, held, self._image_bytes, tenant),
            )
            chat, images = await fetcher.read(chat, info.image_marker, info.image_refusal)
            check = partial(unlimited.check_request, 0, chat, Options(), dialect, images)
            valid = await self.llm.tokenizer_pool.run(request.state.body_bytes, check, tenant)
        return len(valid.request.prompt_ids)

    async def run(self) -> None:
        """Starts serving once the replicas are ready, and runs the fine-tuning jobs. It never returns."""
        if self.config.sampling.text_generation_server_ignore_eos_token:
            logger.warning(
                "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN is set, so answers run on past their end, to %d "
                "tokens unless a request gives a length. It is for benchmarks: unset it to serve users.",
                NEW_TOKENS_WITHOUT_EOS,
            )
        if self.config.lora.adapter_dir is not None and not self.config.server.has_keys:
            logger.info("Without --api-key, only local clients may manage files, jobs and adapters.")
        await asyncio.gather(
            self._start_serving(), self._free_unused_adapters(), self.keys.watch(), log_throughput(self.llm)
        )

    async def drain(self) -> None:
        """Refuses new requests, and gives the open ones --graceful-termination-timeout to finish."""
        self._draining = True
        seconds, loop = self.config.supervision.graceful_termination_timeout, asyncio.get_running_loop()
        deadline = loop.time() + seconds
        if self._open_requests and not self.llm.is_shut_down.is_set():
            logger.info("Waiting up to %d s for %d running requests.", seconds, self._open_requests)
        while self._open_requests and not self.llm.is_shut_down.is_set():
            if loop.time() >= deadline:
                logger.warning("Ending %d requests that did not finish in time.", self._open_requests)
                self.llm.shut_down(UnavailableError(_DRAINING))
            await asyncio.sleep(_POLL_SECONDS)

    async def _free_unused_adapters(self) -> None:
        while True:
            await asyncio.sleep(_FREE_ADAPTERS_SECONDS)
            await self.adapters.free_unused()

    async def _start_serving(self) -> None:
        await self.llm.replicas.started.wait()
        if self.jobs is not None:
            await self.jobs.open()
        self._has_started = True
        if not self._draining:
            # Scripts wait for this word, so nothing else may log it.
            logger.info(
                "Connected: serving %s at %s", self.config.model.model_id, describe_address(self.config)
            )
        if self.jobs is not None:
            await self.jobs.run()

    def _training_engine(self) -> EngineClient | None:
        """Returns no engine while a request is retried alone, as a job's crash would be blamed on it."""
        return None if self.llm.dispatcher.is_isolating else self.llm.replicas.first_engine()

    def _unready_reason(self) -> str | None:
        if not self._has_started:
            return _STARTING
        return None if self.llm.replicas.serving else RESTARTING

    def _state(self) -> RouterState:
        decoders = sum(replica.role != "prefill" for replica in self.llm.replicas.serving)
        is_ready = not (self._draining or self._unready_reason())
        return RouterState(is_ready, self.slots.taken, self.slots.limit, self.llm.dispatcher.held, decoders)


def _hold(stack: contextlib.ExitStack, budget: Budget, tenant: str, count: int) -> None:
    budget.take(count, tenant)
    stack.callback(budget.release, count, tenant)


def service_of(request: Request) -> Service:
    return request.app.state.service
