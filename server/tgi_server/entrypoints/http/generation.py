"""One HTTP request's work, from admission to its last token, whatever its dialect."""

import asyncio
import logging
import time
from collections.abc import Sequence
from types import TracebackType

from starlette.requests import ClientDisconnect, Request

from tgi_server.entrypoints.http.service import Service, service_of
from tgi_server.frontend.image_fetcher import ImageFetcher
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.output_processor import OutputProcessor, TokenDelta
from tgi_server.frontend.parallel_sampling import copy_request
from tgi_server.frontend.routing.dispatch import Job
from tgi_server.frontend.structured_output.formats import add_grammars
from tgi_server.frontend.timings import Timings
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.validation import Prompt, ValidRequest
from tgi_server.protocol.errors import DeadlineError, RequestError
from tgi_server.protocol.messages import Output

logger = logging.getLogger(__name__)


class Generation:
    """Entering admits, validates and submits every prompt, or none. Leaving cancels what still runs.

    Each prompt gets `copies` choices, which lie side by side.
    """

    def __init__(
        self, request: Request, prompts: Sequence[Prompt], options: Options, dialect: Dialect, copies: int = 1
    ) -> None:
        self.service: Service = service_of(request)
        self.arrived_at = time.perf_counter()
        model = self.service.ready_model()
        self.info = model.info
        with self.service.metrics.counting_refusal():
            chosen = self.service.adapters.choose(options.adapter_id, options.model)
        self.model_name = chosen[0] if chosen else model.info.model_id
        self._adapter = chosen[1] if chosen else None
        self.tokenizer: TextTokenizer = model.validator.tokenizer
        self.choices: list[Choice] = []
        self.prompt_tokens = 0  # each prompt counts once
        self._validator = model.validator
        self._receive = request.receive
        self._body_bytes: int = request.state.body_bytes
        self._image_bytes = 0
        self._jobs: dict[Choice, Job] = {}
        self._prompts = prompts
        self._options = options
        self._dialect = dialect
        self._unread: list[tuple[Choice, TokenDelta]] = []
        # The pieces of a prompt's further choices wait for its scores, which come with its first answer.
        self._held_back: dict[OutputProcessor, list[tuple[Choice, TokenDelta]]] = {}
        self._copies = copies
        self._unfinished = self._slots = len(prompts) * copies
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    @property
    def finished(self) -> bool:
        """Every prompt has ended, and `read` has returned every piece."""
        return self._unfinished == 0 and not self._unread

    @property
    def generated_tokens(self) -> int:
        return sum(len(choice.answer.pieces) for choice in self.choices)

    async def __aenter__(self) -> "Generation":
        service, count = self.service, self._slots
        service.metrics.count_requests(count)
        try:
            service.take_slots(count)
        except RequestError as error:
            service.metrics.count_failures(error, count)
            raise
        self._watcher = asyncio.create_task(self._watch_client())
        seconds = service.config.server.request_timeout
        late = DeadlineError(f"The request did not finish within {seconds} s (--request-timeout)")
        self._deadline = asyncio.get_running_loop().call_later(seconds, self.fail, late)
        try:
            await self._submit()
        except BaseException as error:
            self._close(error)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(error)

    async def read(self) -> list[tuple["Choice", TokenDelta]]:
        """All that has come since the last call. Waits for news; `wake` makes it return nothing."""
        if not self._unread and self._error is None:
            self._has_news.clear()
            await self._has_news.wait()
        if not self._unread and self._error is not None:
            raise self._error
        pieces, self._unread = self._unread, []
        return pieces

    async def complete(self) -> None:
        """Runs from start to end, for a reply that is not streamed."""
        async with self:
            while not self.finished:
                await self.read()

    def keep_best(self, count: int) -> list["Choice"]:
        """Narrows each prompt's ended choices to those with the likeliest tokens, and returns the others."""
        kept, others = [], []
        for start in range(0, len(self.choices), self._copies):
            group = self.choices[start : start + self._copies]
            if count < len(group):
                group.sort(key=lambda choice: -choice.answer.mean_logprob)
            kept += group[:count]
            others += group[count:]
        for index, choice in enumerate(kept):
            choice.index = index
        self.choices = kept
        return others

    def wake(self) -> None:
        self._has_news.set()

    def add(self, choice: "Choice", piece: TokenDelta) -> None:
        if choice.first_answer is choice.answer:
            self._unread += [(choice, piece), *self._held_back.pop(choice.answer, ())]
        else:
            self._held_back.get(choice.first_answer, self._unread).append((choice, piece))
        if piece.ending is not None:
            self._unfinished -= 1
            self.service.dispatcher.cancel(self._jobs[choice])  # after a stop string, it is still at work
            if not self._unfinished:
                self._stop_work()
        if self._unread:
            self._has_news.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        if self.choices:  # until then, its slots stand for its place among the workers
            self._stop_work()
        self._has_news.set()

    async def _submit(self) -> None:
        request_ids = [next(self.service.request_ids) for _ in self._prompts]
        fetcher = ImageFetcher(self.service.config, self.service.ask_engine, self._charge_images)
        prompts = [await fetcher.read(prompt, self.info.image_token) for prompt in self._prompts]
        requests = await self.service.workers.run(
            self._body_bytes,
            lambda: [
                self._validator.validate(
                    request_id, prompt, self._options, self._dialect, images, with_grammar=False
                )
                for request_id, (prompt, images) in zip(request_ids, prompts, strict=True)
                if self._error is None
            ],
        )
        requests = await add_grammars(self._validator, requests, self._options.grammar)
        # The client or the engine may have gone meanwhile.
        if self._error is not None:
            raise self._error
        self.service.check_not_ended()
        for valid in requests:
            self.prompt_tokens += len(valid.request.prompt_ids)
            first = self._start(valid)
            for number in range(1, self._copies):
                self._start(copy_request(valid, next(self.service.request_ids), number), first)

    def _charge_images(self, count: int) -> None:
        self.service.image_bytes.take(count)
        self._image_bytes += count

    def _start(self, valid: ValidRequest, first: "Choice | None" = None) -> "Choice":
        if self._adapter is not None:
            valid = valid.with_adapter(self._adapter.digest)
        choice = Choice(self, len(self.choices), valid, first)
        self.choices.append(choice)
        self.service.metrics.record_submission(valid.request)
        self._jobs[choice] = self.service.dispatcher.submit(valid.request, choice)
        if valid.request.score_prompt:
            self._held_back[choice.answer] = []
        return choice

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.fail(ClientDisconnect())

    def _stop_work(self) -> None:
        """The slots are free from here on, however long the client takes to read."""
        self._deadline.cancel()
        while self._jobs:
            self.service.dispatcher.cancel(self._jobs.popitem()[1])
        self.service.slots.give_back(self._slots)
        self._slots = 0

    def _close(self, error: BaseException | None) -> None:
        self._watcher.cancel()
        self._stop_work()
        self.service.image_bytes.give_back(self._image_bytes)
        if self._unfinished:
            self.service.metrics.count_failures(error or self._error, self._unfinished)
        # Cycles would keep the prompt and the answer until the next collection.
        self._error = None
        self._unread.clear()
        self._held_back.clear()
        for choice in self.choices:
            choice.detach()


class Choice:
    """One answer of a generation. It keeps its tokens, and finds stop strings as they arrive, so that a
    client which reads slowly does not keep the engine working."""

    timings: Timings  # once the answer has ended

    def __init__(
        self, generation: Generation, index: int, valid: ValidRequest, first: "Choice | None"
    ) -> None:
        self.index = index
        self.request = valid.request
        self.answer = OutputProcessor(generation.tokenizer, valid)
        self.first_answer: OutputProcessor = first.answer if first else self.answer  # has the prompt's scores
        self._generation = generation
        self._submitted_at = time.perf_counter()
        self._queued_seconds: float | None = None

    def receive(self, output: Output) -> None:
        generation = self._generation
        if self._queued_seconds is None:
            self._queued_seconds = output.queued_seconds
            generation.service.metrics.record_first_token(time.perf_counter() - generation.arrived_at)
        piece = self.answer.push(output)
        if piece.ending is not None:
            self._finish(self._queued_seconds)
        generation.add(self, piece)

    def fail(self, error: RequestError) -> None:
        self._generation.fail(error)

    def detach(self) -> None:
        del self._generation

    def generated_ids(self) -> list[int]:
        return [token.id for token in self.answer.tokens]

    def _finish(self, queued_seconds: float) -> None:
        service, generated_tokens = self._generation.service, len(self.answer.pieces)
        inference = max(time.perf_counter() - self._submitted_at - queued_seconds, 0.0)
        self.timings = Timings(
            validation=self._submitted_at - self._generation.arrived_at,
            queue=queued_seconds,
            inference=inference,
            per_token=inference / max(generated_tokens, 1),
        )
        service.metrics.record_success(self.timings, generated_tokens)
        logger.debug(
            "Request %d: %d tokens in and %d out in %.3f s (%s).",
            self.request.id,
            len(self.request.prompt_ids),
            generated_tokens,
            self.timings.total,
            self.answer.ending,
        )
