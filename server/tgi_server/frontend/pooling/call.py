"""`PoolingCall`, one request to a pooling model, from its admission to the result of its last input."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tgi_server.frontend.admission import Admission, RequestContext
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.pooling.inputs import PoolingInput
from tgi_server.frontend.pooling.model import PoolingModel, Vector
from tgi_server.frontend.routing.dispatch import Job
from tgi_server.frontend.routing.replica_pool import MODEL_CHANGED
from tgi_server.frontend.validation import check_priority
from tgi_server.protocol.errors import GenerationError, RequestError, UnknownModelError, ValidationError
from tgi_server.protocol.messages import Output, Request
from tgi_server.protocol.pooling import PoolingTask

# Enough to fill the steps of several replicas, and few enough to be submitted without a noticeable pause.
_INPUTS_IN_FLIGHT = 1024
_MISSING: dict[PoolingTask, str] = {
    "embed": "no embedding model is loaded: start with --embedding-model, or with one as --model-id",
    "rerank": "no reranker is loaded: start with --reranker-model, or with a cross-encoder as --model-id",
    "answer": "`answer` needs a question-answering encoder as the model",
}


class PoolingCall:
    """Runs any number of inputs, which together take one slot. Either all get a result, or it fails."""

    def __init__(
        self,
        llm: AsyncLLM,
        task: PoolingTask,
        context: RequestContext | None = None,
        *,
        model_name: str | None = None,
        priority: int = 0,
        on_progress: Callable[[], object] | None = None,
    ) -> None:
        with llm.metrics.counting_refusal():
            self.model = _find_model(llm, task, model_name)
            self._priority = check_priority(priority)
        self.inputs: list[PoolingInput] = []  # once they are encoded
        self._llm = llm
        self._context = context or RequestContext()
        self._context.usage.model = self.model.names[0]
        self._on_progress = on_progress
        self._waiting: Iterator[int] = iter(())
        self._jobs: dict[int, Job] = {}
        self._results: dict[int, bytes] = {}
        self._error: Exception | None = None
        self._ended = asyncio.Event()

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.ids) for each in self.inputs)

    async def run(self, encode: Callable[[], list[PoolingInput]]) -> list[Vector]:
        """Returns the engine's result for each input. `encode` makes and checks them, on another thread."""
        llm, context = self._llm, self._context
        arrived_at, admission = time.perf_counter(), Admission(context)
        llm.metrics.count_requests(1)
        try:
            admission.admit(1, self.abort)
            self.inputs = await llm.tokenizer_pool.run(
                context.body_bytes, lambda: encode() if self._error is None else [], context.tenant.name
            )
            self._check_can_start()
            admission.charge_prompt(tokens := self.prompt_tokens)
            await self._run_inputs()
        except BaseException as error:
            llm.metrics.count_failures(error, 1)
            raise
        finally:
            self._cancel()
            self._error = None  # its traceback refers to this call
            admission.close()
        seconds = time.perf_counter() - arrived_at
        llm.metrics.record_pooling(self.model.task, len(self.inputs), tokens, seconds)
        return [np.frombuffer(self._results.pop(index), np.float32) for index in range(len(self.inputs))]

    def abort(self, error: Exception) -> None:
        self._error = self._error or error
        self._cancel()
        self._ended.set()

    def add_result(self, index: int, output: Output) -> None:
        del self._jobs[index]
        if not self._results:
            self._context.usage.queued_seconds = output.queued_seconds
        self._results[index] = output.pooled
        self._llm.metrics.tokens["pooling"] += len(self.inputs[index].ids)  # a long call shows as it goes
        self._submit_next()
        if self._on_progress is not None:
            self._on_progress()
        if not self._jobs:
            self._ended.set()

    def _check_can_start(self) -> None:
        """The client or the engine may have gone while the inputs were encoded."""
        if self._error is not None:
            raise self._error
        self._llm.check_running()
        if self._llm.model.info.pooling.get(self.model.task) != self.model.info:
            raise GenerationError(MODEL_CHANGED)

    async def _run_inputs(self) -> None:
        # Inputs of like length are in flight together, so that the engine has little to pad.
        self._waiting = iter(sorted(range(len(self.inputs)), key=lambda index: -len(self.inputs[index].ids)))
        for _ in range(min(len(self.inputs), _INPUTS_IN_FLIGHT)):
            self._submit_next()
        if self._jobs:
            await self._ended.wait()
        if self._error is not None:
            raise self._error

    def _submit_next(self) -> None:
        if (index := next(self._waiting, None)) is None:
            return
        request = Request(
            id=next(self._llm.request_ids),
            prompt_ids=self.inputs[index].ids,
            max_new_tokens=0,
            pooling=self.inputs[index].pooling,
            tenant=self._context.tenant.name,
            priority=self._priority,
            traceparent=self._context.traceparent,
        )
        try:
            self._jobs[index] = self._llm.dispatcher.submit(request, _Listener(self, index))
        except RequestError as error:
            self.abort(error)

    def _cancel(self) -> None:
        self._waiting = iter(())
        while self._jobs:
            self._llm.dispatcher.cancel(self._jobs.popitem()[1])


class _Listener:
    """The dispatcher's listener for one input."""

    def __init__(self, call: PoolingCall, index: int) -> None:
        self._call = call
        self._index = index

    def receive(self, output: Output) -> None:
        self._call.add_result(self._index, output)

    def fail(self, error: RequestError) -> None:
        self._call.abort(error)

    def generated_ids(self) -> Sequence[int]:
        return ()


def _find_model(llm: AsyncLLM, task: PoolingTask, name: str | None) -> PoolingModel:
    """Returns the task's model. Clients send any name, so only that of another served model is refused."""
    models = llm.replicas.pooling_models
    if (model := models.get(task)) is None:
        raise ValidationError(_MISSING[task])
    served = {*llm.config.model_names, *(each for other in models.values() for each in other.names)}
    if name in served and name not in model.names:
        raise UnknownModelError(f"`model` must be {model.names[0]} for this task")
    return model
