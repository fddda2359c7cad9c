"""From a prompt to its result, on the host's loop."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.engine.plan_call import GET_PLAN
from tgi_server.entrypoints.llm.backend import Backend
from tgi_server.entrypoints.llm.local import open_local
from tgi_server.entrypoints.llm.params import SamplingParams, beams_of, copies_of, dialect_of, options_of
from tgi_server.entrypoints.llm.ranks import open_ranks
from tgi_server.entrypoints.llm.reply import Reply
from tgi_server.entrypoints.llm.results import RequestOutput
from tgi_server.frontend.image_fetcher import ImageFetcher
from tgi_server.frontend.parallel_sampling import copy_request
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.frontend.structured_output.formats import add_grammars
from tgi_server.frontend.validation import Prompt, ValidRequest
from tgi_server.protocol.errors import GenerationError, RequestError, ValidationError
from tgi_server.protocol.messages import Beams

logger = logging.getLogger(__name__)

ItemT = TypeVar("ItemT")

# Prompts under way for each row of a step, so that the engine always has the next at hand.
_LEAD = 2


class Prepared(NamedTuple):
    valid: ValidRequest
    params: SamplingParams


class Session:
    def __init__(self, config: Config, backend: Backend, dispatcher: Dispatcher) -> None:
        self.backend = backend
        self._config = config
        self._dispatcher = dispatcher
        self._loss: GenerationError | None = None

    async def plan(self) -> dict[str, Any]:
        return json.loads(await self.backend.ask(GET_PLAN, b""))

    async def prepare(self, prompt: Prompt, params: SamplingParams, spare_seed: int | None) -> Prepared:
        if self._loss is not None:
            raise self._loss
        info, validator = self.backend.info, self.backend.validator
        if params.adapter_id is not None and params.adapter_id not in info.adapters:
            raise ValidationError(
                f"`adapter_id` must be one of `lora_adapters`, which are {list(info.adapters)}"
            )
        prompt, images = await ImageFetcher(self._config, self.backend.ask).read(prompt, info.image_token)
        options = options_of(params, spare_seed)
        valid = validator.validate(0, prompt, options, dialect_of(params), images, with_grammar=False)
        [valid] = await add_grammars(validator, [valid], options.grammar)
        if params.adapter_id is not None:
            valid = valid.with_adapter(info.adapters[params.adapter_id])
        if (beams := beams_of(params)) is not None:
            self._check(beams)
            valid = replace(valid, request=replace(valid.request, beams=beams))
        await asyncio.sleep(0)  # streams go on while a long list is checked
        return Prepared(valid, params)

    async def complete(
        self, prepared: Prepared, on_text: Callable[[str], None] | None = None
    ) -> RequestOutput:
        """An answer that the engine cannot finish has its error, and the tokens that it had."""
        (valid, params), tokenizer = prepared, self.backend.validator.tokenizer
        copies = (
            copy_request(valid, 0, number)
            for number in range(1, 1 if params.use_beam_search else copies_of(params))
        )
        replies = [Reply(tokenizer, each, params, on_text) for each in (valid, *copies)]
        with contextlib.ExitStack() as stack:
            for reply in replies:
                try:
                    if self._loss is not None:
                        raise self._loss
                    stack.callback(self._dispatcher.cancel, self._dispatcher.submit(reply.request, reply))
                except RequestError as error:
                    reply.fail(error)
            for reply in replies:
                await reply.ended.wait()
        return Reply.gather(replies)

    async def for_each(self, items: Iterable[ItemT], work: Callable[[ItemT], Awaitable[None]]) -> None:
        left = iter(items)

        async def take_turns() -> None:
            for item in left:
                await work(item)

        count = _LEAD * self.backend.info.max_batch_size * self._config.parallel.data_parallel_size
        tasks = [asyncio.create_task(take_turns()) for _ in range(count)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def watch(self) -> None:
        try:
            await self.backend.watch()
        except Exception as error:
            logger.error("The engine has failed.", exc_info=error)
            self._loss = GenerationError(f"the engine has failed ({error}); open a new LLM")
            self._dispatcher.fail_all(self._loss)

    def _check(self, beams: Beams) -> None:
        if self._config.parallel.prefill_replicas:
            raise ValidationError("`use_beam_search` cannot go with `prefill_replicas`")
        needed = beams.width + len(self.backend.info.tokenizer.eos_ids)
        if needed > self.backend.validator.limits.max_top_n_tokens:
            raise ValidationError(f"{beams.width} beams need LLM(max_top_n_tokens={needed})")


@contextlib.asynccontextmanager
async def open_session(config: Config, *, apart: bool = False) -> AsyncIterator[Session]:
    """With `apart`, even one rank gets a process of its own."""
    is_apart, dispatcher = (
        apart or ParallelLayout.of(config).size > 1 or config.parallel.ray_address,
        Dispatcher(),
    )
    async with (open_ranks if is_apart else open_local)(config, dispatcher) as backend:
        session = Session(config, backend, dispatcher)
        watching = asyncio.create_task(session.watch())
        try:
            yield session
        finally:
            watching.cancel()
