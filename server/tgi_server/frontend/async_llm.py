"""`AsyncLLM`, the front end under every entry point: the HTTP server, `LLM`, `batch` and the TGI shard.

async for choice, delta in llm.generate(["Once upon"], Options(max_new_tokens=8)):
    print(delta.released, end="")
"""

import asyncio
import hashlib
import itertools
import json
import logging
import struct
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.frontend.adapters import AdapterRegistry, AdapterVersion
from tgi_server.frontend.admission import Admission, RequestContext
from tgi_server.frontend.image_fetcher import ImageFetcher, MarkedPrompt
from tgi_server.frontend.metrics import Metrics, RouterState, Timings
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.output_processor import OutputProcessor, TokenDelta
from tgi_server.frontend.routing.dispatch import Dispatcher, Job
from tgi_server.frontend.routing.engine_client import EngineClient, GrpcEngineClient
from tgi_server.frontend.routing.replica_pool import Model, ReplicaPool
from tgi_server.frontend.tokenizer_pool import TokenizerPool
from tgi_server.frontend.validation import Prompt, ValidRequest
from tgi_server.protocol.errors import GenerationError, RequestError, ValidationError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.messages import Hypothesis, ImageTokens, Output
from tgi_server.protocol.rpc import EngineCalls
from tgi_server.utils.background import run_in_background

logger = logging.getLogger(__name__)

_DEFAULT_DIALECT = Dialect()


class AsyncLLM:
    """Generates text on the replicas whose heartbeats it is given. It belongs to one event loop.

    `replicas.run()` must be running, and requests can be made once `replicas.started` is set.
    """

    def __init__(
        self,
        config: Config,
        heartbeats: Sequence[Heartbeat],
        connect: Callable[[Heartbeat], EngineClient] = GrpcEngineClient,
        scratch_dir: str | None = None,
    ) -> None:
        self.config = config
        self.dispatcher = Dispatcher()
        self.metrics = Metrics(lambda: RouterState(True, 0, 1, 0), len(heartbeats))
        self.adapters = AdapterRegistry(config, scratch_dir)
        self.replicas = ReplicaPool(config, heartbeats, connect, self.dispatcher, self.metrics, self.adapters)
        self.tokenizer_pool = TokenizerPool(config.server.validation_workers)
        self.request_ids = itertools.count(1)
        self.is_shut_down = asyncio.Event()
        self._shutdown_error: RequestError | None = None
        # An engine decodes one image at a time. More calls would only hold copies of files, and its threads.
        # Each tenant has its own turns, so that none waits for another's backlog.
        self._image_reads = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(2 * len(heartbeats))
        )

    @property
    def model(self) -> Model:
        assert self.replicas.model is not None, "no engine has started yet"
        return self.replicas.model

    def generate(
        self,
        prompts: Sequence[Prompt | MarkedPrompt],
        options: Options,
        dialect: Dialect = _DEFAULT_DIALECT,
        context: RequestContext | None = None,
    ) -> "Generation":
        """Returns a request for `options.n` answers to each prompt, which starts when it is first read."""
        return Generation(self, prompts, options, dialect, context or RequestContext())

    def shut_down(self, error: RequestError) -> None:
        """Fails the running requests with the error's message, and refuses all later ones with the error."""
        self._shutdown_error = error
        self.is_shut_down.set()
        self.dispatcher.fail_all(GenerationError(str(error)))

    def check_running(self) -> None:
        if (error := self._shutdown_error) is not None:
            raise type(error)(str(error))

    def check_generates(self) -> None:
        if not (info := self.model.info).generates:
            raise ValidationError(
                f"{info.model_id} generates no text: it has only `{'` and `'.join(info.pooling)}`. To do "
                "both, start with a generator as --model-id, and add --embedding-model or --reranker-model"
            )

    def resolve_adapter(
        self, options: Options, dialect: Dialect, tenant: str
    ) -> tuple[str, AdapterVersion | None]:
        """Returns the name of the model that a request asks for, and its LoRA adapter if it is one."""
        base = self.config.model_names[0]
        with self.metrics.counting_refusal():
            self.check_generates()
            try:
                return self.adapters.resolve(options.adapter_id, options.model, tenant) or (base, None)
            except ValidationError:
                if dialect.unknown_adapter is None:
                    raise
                message = dialect.unknown_adapter.format(
                    base=base, names=list(self.adapters.visible_to(tenant))
                )
                raise ValidationError(message) from None

    async def plan(self) -> dict[str, Any]:
        """Returns the buckets and the memory plan, as `text-generation-server plan --json` prints them."""
        return json.loads(await self.replicas.call(EngineCalls.plan))

    async def tokenize_image(self, data: bytes, tenant: str) -> ImageTokens:
        """Returns the token ids that stand for an image's file."""
        async with self._image_reads[tenant]:
            return await self.replicas.call(EngineCalls.read_image, data, tenant)


class Generation:
    """One request to an `AsyncLLM`, from admission to its last token. There are three ways to run it.

    - `async for choice, delta in generation` yields each token. Leaving early cancels the request.
    - `await generation.complete()` runs it to its end, and leaves the answers in `choices`.
    - Within `async with generation`, `read` returns the tokens in batches, which costs the least.

    Each admits, validates and submits every prompt, or none. `prepare` validates ahead of that.
    """

    def __init__(
        self,
        llm: AsyncLLM,
        prompts: Sequence[Prompt | MarkedPrompt],
        options: Options,
        dialect: Dialect,
        context: RequestContext,
    ) -> None:
        self.llm = llm
        self.arrived_at = time.perf_counter()
        self.info, self._validator = llm.model
        self.tokenizer = self._validator.tokenizer
        # The reference keeps this version of the adapter loaded.
        self.model_name, self._adapter = llm.resolve_adapter(options, dialect, context.tenant.name)
        self.options = options
        self.usage = context.usage
        self.usage.model = self.model_name
        self.tenant = context.tenant
        self.requests: list[ValidRequest] = []  # one for each prompt, once they are prepared
        self.choices: list[Choice] = []  # a prompt's choices lie side by side
        self.discarded: list[Choice] = []  # those that `best_of` passed over
        self.cached_tokens = 0  # those of `prompt_tokens` that the prefix cache supplied
        self._prompts = prompts
        self._dialect = dialect
        self._context = context
        self._wakeup = context.wakeup
        self._choices_per_prompt = options.n if options.beams else options.best_of or options.n
        self._unfinished = len(prompts) * (1 if options.beams else self._choices_per_prompt)
        self._admission = Admission(context)
        self._jobs: dict[Choice, Job] = {}
        self._unread: list[tuple[Choice, TokenDelta]] = []
        # The deltas of a prompt's further choices wait for its scores, which come with its first answer.
        self._held_back: dict[OutputProcessor, list[tuple[Choice, TokenDelta]]] = {}
        self._error: Exception | None = None
        self._is_closed = False

    @property
    def finished(self) -> bool:
        """Whether every answer has ended, and `read` has returned every delta."""
        return self._unfinished == 0 and not self._unread

    @property
    def prompt_tokens(self) -> int:
        return sum(len(valid.request.prompt_ids) for valid in self.requests)

    @property
    def generated_tokens(self) -> int:
        """The tokens of all answers, the discarded ones included."""
        return sum(len(choice.answer.deltas) for choice in (*self.choices, *self.discarded))

    @property
    def reasoning_tokens(self) -> int:
        """Those of `generated_tokens` that are thinking."""
        return sum(choice.answer.reasoning_tokens for choice in (*self.choices, *self.discarded))

    async def __aiter__(self) -> AsyncIterator[tuple["Choice", TokenDelta]]:
        async with self:
            while not self.finished:
                for each in await self.read():
                    yield each

    async def complete(self) -> None:
        async with self:
            while not self.finished:
                await self.read()
        self._keep_best()

    async def __aenter__(self) -> "Generation":
        self.llm.metrics.count_requests(self._unfinished)
        try:
            self._admission.admit(self._unfinished, self.abort)
            await self.prepare()
            self._admission.charge_prompt(self.prompt_tokens)
            self.submit()
        except BaseException as error:
            self.close(error)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    async def prepare(self) -> None:
        """Fetches the images, validates the prompts and compiles the grammars, unless that has been done."""
        if self.requests:
            return
        llm, options, dialect = self.llm, self.options, self._dialect
        llm.check_running()
        ids = [next(llm.request_ids) for _ in self._prompts]
        tokenize_image = partial(llm.tokenize_image, tenant=self.tenant.name)
        fetcher = ImageFetcher(llm.config, tokenize_image, self._admission.charge_images)
        prompts = [
            await fetcher.read(prompt, self.info.image_marker, self.info.image_refusal)
            for prompt in self._prompts
        ]
        requests = await llm.tokenizer_pool.run(
            self._context.body_bytes,
            lambda: [
                self._validator.check_request(request_id, prompt, options, dialect, images)
                for request_id, (prompt, images) in zip(ids, prompts, strict=True)
                if self._error is None
            ],
            self.tenant.name,
        )
        grammars = dict.fromkeys(valid.syntax for valid in requests)
        for syntax in grammars:
            if options.grammar is not None or (syntax is not None and syntax.is_constrained):
                # It gets a thread of its own, so that it holds up no other request.
                future = run_in_background(self._validator.compile_grammar, options.grammar, syntax, dialect)
                grammars[syntax] = await asyncio.wrap_future(future)
        # The client or the engine may have gone meanwhile.
        if self._error is not None:
            raise self._error
        llm.check_running()
        adapter = self._adapter.digest if self._adapter else ""
        self.requests = [
            valid.with_request(
                grammar=grammars[valid.syntax],
                adapter=adapter,
                tenant=self.tenant.name,
                cache_salt=f"{self.tenant.name}/{adapter}{valid.request.cache_salt}",
                traceparent=self._context.traceparent,
            )
            for valid in requests
        ]

    def submit(self) -> None:
        """Submits the prepared requests. The caller must `close` the generation afterwards.

        This never yields to the event loop, so they travel in one command, which holds each image once.
        """
        for index, valid in zip(itertools.count(0, self._choices_per_prompt), self.requests):
            self._submit_choice(first := Choice(self, index, valid))
            for number in range(1, 1 if self.options.beams else self._choices_per_prompt):
                copy = _copy_request(valid, next(self.llm.request_ids), number)
                self._submit_choice(Choice(self, index + number, copy, first))

    async def read(self) -> list[tuple["Choice", TokenDelta]]:
        """Waits for deltas, and returns all that have come. After `wake` there may be none."""
        if not self._unread and self._error is None:
            self._wakeup.clear()
            await self._wakeup.wait()
        if not self._unread and self._error is not None:
            raise self._error
        deltas, self._unread = self._unread, []
        return deltas

    def wake(self) -> None:
        self._wakeup.set()

    def abort(self, error: Exception) -> None:
        """Cancels every answer. `read` raises the error once it has returned the deltas that came before."""
        self._error = self._error or error
        if self.choices:  # until then, its slots stand for its place in the tokenizer pool
            self._stop_work()
        self._wakeup.set()

    def close(self, error: BaseException | None = None) -> None:
        """Cancels what still runs, and frees all that the request holds. `error` is for the metrics."""
        if self._is_closed:
            return
        self._is_closed = True
        self._stop_work()
        self._admission.close()
        if self.choices:
            reasons = [choice.answer.finish_reason for choice in self.choices]
            self.usage.add_answers(self.generated_tokens, self.cached_tokens, reasons)
        if self._unfinished:
            self.llm.metrics.count_failures(error or self._error, self._unfinished)
        # Reference cycles would keep the prompt and the answer until the next garbage collection.
        self._error = None
        self._unread.clear()
        self._held_back.clear()
        for choice in self.choices:
            del choice.generation

    def add_delta(self, choice: "Choice", delta: TokenDelta) -> None:
        if not self._held_back:
            self._unread.append((choice, delta))
        elif choice.first_answer is choice.answer:
            self._unread += [(choice, delta), *self._held_back.pop(choice.answer, ())]
        else:
            self._held_back.get(choice.first_answer, self._unread).append((choice, delta))
        if delta.finish_reason is not None:
            self._end_choice(choice)
        if self._unread:
            self._wakeup.set()

    def add_hypotheses(self, first: "Choice", hypotheses: Sequence[Hypothesis]) -> None:
        """Makes a choice of each of a beam search's best hypotheses, which all arrive in its one output."""
        best = hypotheses[: self.options.n]
        others = [Choice(self, first.index + at, first.answer.valid, first) for at in range(1, len(best))]
        self.choices += others
        self._unfinished += len(others)
        for choice, hypothesis in zip((first, *others), best, strict=True):
            choice.score = hypothesis.score
            for count, token in enumerate(hypothesis.tokens, 1):
                reason = hypothesis.finish_reason if count == len(hypothesis.tokens) else None
                if choice.answer.finish_reason is None:  # a stop string may end it sooner
                    choice.receive(Output(request_id=0, token=token, finish_reason=reason))

    def add_failure(self, choice: "Choice", error: RequestError) -> None:
        if not self._dialect.isolates_failures:
            self.abort(error)
            return
        logger.warning("An answer has failed: %s", error)
        choice.error = error
        self.llm.metrics.count_failures(error, 1)
        self._unread += self._held_back.pop(choice.answer, ())
        self._end_choice(choice)
        self._wakeup.set()

    def _submit_choice(self, choice: "Choice") -> None:
        self.choices.append(choice)
        self.llm.metrics.record_submission(choice.request)
        if choice.request.score_prompt:
            self._held_back[choice.answer] = []
        try:
            self.llm.check_running()
            self._jobs[choice] = self.llm.dispatcher.submit(choice.request, choice)
        except RequestError as error:
            if not self._dialect.isolates_failures:
                raise
            self.add_failure(choice, error)

    def _end_choice(self, choice: "Choice") -> None:
        self._unfinished -= 1
        if (job := self._jobs.pop(choice, None)) is not None:
            self.llm.dispatcher.cancel(job)  # after a stop string, the engine is still at work on it
        if not self._unfinished:
            self._stop_work()

    def _stop_work(self) -> None:
        """Cancels what still runs and frees the slots, however long the client then takes to read."""
        while self._jobs:
            self.llm.dispatcher.cancel(self._jobs.popitem()[1])
        self._admission.release_slots()

    def _keep_best(self) -> None:
        """Keeps each prompt's `n` choices with the highest mean log-probability, and numbers them anew."""
        generated, n = sorted(self.choices, key=lambda choice: choice.index), self.options.n
        self.choices = []
        for _, each in itertools.groupby(generated, lambda choice: choice.first_answer):
            group = list(each)
            if len(group) > n:
                group.sort(key=lambda choice: (choice.error is not None, -choice.answer.mean_logprob))
            self.choices += group[:n]
            self.discarded += group[n:]
        for index, choice in enumerate(self.choices):
            choice.index = index


class Choice:
    """One answer of a generation, and the dispatcher's listener for it.

    It finds stop strings as the tokens arrive, so a client that reads slowly does not keep the engine busy.
    """

    timings: Timings  # once the answer has ended

    def __init__(
        self, generation: Generation, index: int, valid: ValidRequest, first: "Choice | None" = None
    ) -> None:
        self.generation = generation  # until it is closed
        self.index = index
        self.request = valid.request
        self.answer = OutputProcessor(generation.tokenizer, valid)
        self.first_answer: OutputProcessor = first.answer if first else self.answer  # has the prompt's scores
        self.score: float | None = None  # of a beam search's hypothesis
        self.error: RequestError | None = None  # only if the dialect isolates failures
        self._submitted_at = time.perf_counter()
        self._queued_seconds: float | None = None

    def receive(self, output: Output) -> None:
        generation = self.generation
        if self._queued_seconds is None:
            self._queued_seconds = output.queued_seconds
            generation.usage.note_first_token(now := time.perf_counter(), output.queued_seconds)
            generation.llm.metrics.record_first_token(now - generation.arrived_at)
            if self.first_answer is self.answer:  # further choices find what this one has just cached
                generation.cached_tokens += output.cached_tokens
        if output.hypotheses:
            generation.add_hypotheses(self, output.hypotheses)
            return
        delta = self.answer.push(output)
        generation.tenant.charge(generated_tokens=output.token is not None)
        if delta.finish_reason is not None:
            self._record_success(self._queued_seconds)
        generation.add_delta(self, delta)

    def fail(self, error: RequestError) -> None:
        self.generation.add_failure(self, error)

    def generated_ids(self) -> list[int]:
        return [token.id for token in self.answer.tokens]

    def _record_success(self, queued_seconds: float) -> None:
        generated_tokens = len(self.answer.deltas)
        inference = max(time.perf_counter() - self._submitted_at - queued_seconds, 0.0)
        self.timings = Timings(
            validation=self._submitted_at - self.generation.arrived_at,
            queue=queued_seconds,
            inference=inference,
            per_token=inference / max(generated_tokens, 1),
        )
        self.generation.llm.metrics.record_success(self.timings, generated_tokens)
        logger.debug(
            "Request %d: %d tokens in and %d out in %.3f s (%s).",
            self.request.id,
            len(self.request.prompt_ids),
            generated_tokens,
            self.timings.total,
            self.answer.finish_reason,
        )


def _copy_request(valid: ValidRequest, request_id: int, number: int) -> ValidRequest:
    """Returns a further request for the same prompt, which only the first request scores.

    The seed is hashed with the copy's number. Were they added, nearby seeds would share answers.
    """
    sampling = valid.request.sampling
    if sampling.temperature:
        digest = hashlib.blake2b(struct.pack("<QQ", sampling.seed, number), digest_size=8).digest()
        sampling = replace(sampling, seed=int.from_bytes(digest, "little"))
    return valid.with_request(id=request_id, sampling=sampling, score_prompt=False)
