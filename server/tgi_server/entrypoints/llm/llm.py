"""`LLM`, the blocking interface to an `AsyncLLM` that runs on a thread of its own."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import random
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from tgi_server.entrypoints import export
from tgi_server.entrypoints.engines import for_each, open_async_llm
from tgi_server.entrypoints.llm import pooling
from tgi_server.entrypoints.llm.beam_search import BeamSearchOutput, BeamSearchParams, beam_search_output
from tgi_server.entrypoints.llm.event_loop import CLOSED, EventLoopThread
from tgi_server.entrypoints.llm.lora import LoRARequest, RequestedAdapters
from tgi_server.entrypoints.llm.params import SamplingParams, new_generation
from tgi_server.entrypoints.llm.pooling import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from tgi_server.entrypoints.llm.prompts import (
    listed_chats,
    listed_prompts,
    read_chat_settings,
    read_messages,
    read_prompt,
)
from tgi_server.entrypoints.llm.results import RequestOutput, complete
from tgi_server.entrypoints.llm.settings import read_arguments
from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.image_fetcher import MarkedPrompt
from tgi_server.frontend.pooling import tasks
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.pooling.inputs import Wording
from tgi_server.frontend.pooling.spans import Span
from tgi_server.frontend.validation import Prompt
from tgi_server.model.artifacts.manifest import is_artifact
from tgi_server.protocol.errors import (
    ConfigError,
    RequestError,
    UnavailableError,
    ValidationError,
)

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Progress = bool | Callable[..., "tqdm[Any]"]


class LLM:
    """Runs a model from a Python program, with continuous batching and without a server.

    `settings` are the launcher's flags, with underscores: see docs/library.md.
    `seed` makes the answers of a program the same in each run. Any thread may call any method.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any) -> None:
        self._config = config = read_arguments(model, settings)
        self._seeds = random.Random(seed)
        self._request_ids = itertools.count()
        self._tokenizer: Any = None
        self._thread = EventLoopThread()
        self._close = weakref.finalize(self, self._thread.close)
        self._backend: AsyncLLM | None = self._thread.enter(open_async_llm(config))
        self._adapters = RequestedAdapters()

    @classmethod
    def from_artifacts(cls, folder: str | os.PathLike[str], **settings: Any) -> "LLM":
        if not is_artifact(Path(folder).expanduser()):
            raise ConfigError(f"{folder} is not an artifact: name a folder that `export` has written.")
        return cls(folder, **settings)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answers one prompt or several, each as text or token ids, and returns the results in that order."""
        return self._run(listed_prompts(prompts), read_prompt, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, through `chat_template` or else the model's."""
        if not isinstance(chat_template, str | None) or "{" not in (chat_template or "{"):
            raise ValidationError("`chat_template` must be the text of a Jinja template, not its file's name")
        settings = read_chat_settings(
            {
                "chat_template_kwargs": chat_template_kwargs,
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "tools": tools,
                "tool_choice": tool_choice,
                "parallel_tool_calls": parallel_tool_calls,
                "reasoning_effort": reasoning_effort,
            }
        )

        def read(conversation: Any) -> Chat:
            return replace(settings, messages=read_messages(conversation), template=chat_template or None)

        return self._run(listed_chats(messages), read, sampling_params, lora_request, use_tqdm)

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: Progress = False,
    ) -> list[BeamSearchOutput]:
        """Returns each prompt's `beam_width` likeliest continuations."""
        decode = self.get_tokenizer().decode
        search = params.sampling_params()
        results = self.generate(prompts, search, use_tqdm=use_tqdm, lora_request=lora_request)
        return [beam_search_output(result, decode) for result in results]

    async def stream_generate(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncIterator[str]:
        """Yields the text of one answer to a prompt or a conversation. Leaving early cancels it."""
        llm, [params] = self._async_llm(), self._listed_params(sampling_params, 1)
        if (params.best_of or params.n) > 1 or params.use_beam_search:
            raise ValidationError("a stream is one answer: leave out `n`, `best_of` and `use_beam_search`")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        prompt = Chat(read_messages(prompt)) if is_chat else read_prompt(prompt)
        seed = self._seeds.getrandbits(64)
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(text: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(texts.put_nowait, text)

        async def run() -> None:
            sent = 0
            async for choice, delta in (generation := new_generation(llm, prompt, params, seed)):
                # Only the whole text leaves out what may be the start of a stop string.
                if text := choice.answer.raw_text[sent:] if params.stop else delta.text:
                    sent += len(text)
                    put(text)
            if (error := generation.choices[0].error) is not None:
                raise error

        call = self._thread.start(run())
        call.add_done_callback(lambda _: put(None))
        try:
            while (text := await texts.get()) is not None:
                yield text
            if call.cancelled():
                raise UnavailableError(CLOSED)
            call.result()
        finally:
            call.cancel()

    def embed(
        self,
        prompts: Any,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds one prompt or several, each as text or token ids, and returns the results in that order."""
        inputs = pooling.read_inputs(prompts)
        params = _listed_pooling_params(pooling_params, len(inputs))
        options = pooling.read_input_options(params, truncate_prompt_tokens, tokenization_kwargs, prompt_name)
        with _progress_bar(use_tqdm, len(inputs)) as bar:
            call = PoolingCall(self._async_llm(), "embed", on_progress=bar.update)
            dimensions = {each.dimensions for each in params}
            results = self._thread.wait(tasks.embed(call, inputs, options, Wording("Prompt {}"), dimensions))
        return [
            EmbeddingRequestOutput(
                outputs=pooling.EmbeddingOutput(
                    call.model.embedding(pooled, each.dimensions, each.normalizes).tolist()
                ),
                prompt_token_ids=list(encoded.ids),
                request_id=str(next(self._request_ids)),
            )
            for pooled, each, encoded in zip(results, params, call.inputs, strict=True)
        ]

    def score(
        self,
        queries: Any,
        documents: Any,
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores pairs of texts with the reranker, or else by the cosine of their embeddings."""
        llm, pairs = self._async_llm(), pooling.read_text_pairs(queries, documents)
        [params] = _listed_pooling_params(pooling_params, 1)
        if params.dimensions is not None:
            raise ValidationError("`dimensions` is for `embed`: leave it out")
        options = pooling.read_input_options(
            [params], truncate_prompt_tokens, tokenization_kwargs, prompt_name
        )
        task = tasks.scoring_task(llm)
        with _progress_bar(use_tqdm, len(pairs if task == "rerank" else set().union(*pairs))) as bar:
            call = PoolingCall(llm, task, on_progress=bar.update)
            sigmoid = False if params.use_activation is False else None
            scores = self._thread.wait(tasks.score(call, pairs, options, Wording("Pair {}"), sigmoid))
        return [
            ScoringRequestOutput(
                outputs=pooling.ScoringOutput(each.score),
                prompt_token_ids=list(each.ids),
                request_id=str(next(self._request_ids)),
            )
            for each in scores
        ]

    def answer(
        self, questions: str | Sequence[str], contexts: str | Sequence[str], *, max_answer_tokens: int = 15
    ) -> list[Span]:
        """Returns the likeliest span of each question's context. It needs a question-answering encoder."""
        call = PoolingCall(self._async_llm(), "answer")
        if not (isinstance(max_answer_tokens, int) and max_answer_tokens > 0):
            raise ValidationError("`max_answer_tokens` must be a whole number above 0")
        pairs = pooling.read_questions(questions, contexts)
        return self._thread.wait(tasks.answer(call, pairs, max_answer_tokens))

    def get_tokenizer(self) -> Any:
        """Returns a copy of the model's transformers tokenizer, with the chat template that is in use."""
        if self._tokenizer is None:
            self._tokenizer = _load_tokenizer(self._async_llm())
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters of a call that gives none, with the values in generation_config.json."""
        defaults: Mapping[str, Any] = self._async_llm().model.validator.limits.sampling_defaults
        return SamplingParams(**defaults)

    def export(self, folder: str | os.PathLike[str], *, workers: int | None = None) -> Path:
        """Writes an artifact, which starts without the Hub and without compiling."""
        return self._thread.wait(export.export(self._config, Path(folder), workers, self._async_llm()))

    @property
    def plan(self) -> dict[str, Any]:
        """The buckets and the memory plan, as `text-generation-server plan --json` prints them."""
        return self._thread.wait(self._async_llm().plan())

    def close(self) -> None:
        """Cancels what is running, and frees the model. This also happens at exit."""
        self._close()
        self._backend = None
        gc.collect()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _async_llm(self) -> AsyncLLM:
        if self._backend is None:
            raise UnavailableError(CLOSED)
        return self._backend

    def _listed_params(self, params: Params, count: int) -> list[SamplingParams]:
        self._async_llm().check_generates()
        given = self.get_default_sampling_params() if params is None else params
        return _for_each_prompt(given, count, SamplingParams, "`sampling_params` must be one SamplingParams")

    def _run(
        self,
        prompts: list[Any],
        read: Callable[[Any], Prompt | MarkedPrompt],
        params: Params,
        adapters: Adapters,
        use_tqdm: Progress,
    ) -> list[RequestOutput]:
        llm, count = self._async_llm(), len(prompts)
        all_params = self._listed_params(params, count)
        loras = _for_each_prompt(
            adapters, count, LoRARequest | None, "`lora_request` must be one LoRARequest"
        )
        seeds = [self._seeds.getrandbits(64) for _ in prompts]
        request_ids = [str(next(self._request_ids)) for _ in prompts]
        generations: dict[int, tuple[Generation, bool]] = {}  # each with whether it is a chat's
        results: dict[int, RequestOutput] = {}

        async def prepare_all() -> None:
            """Validates every prompt before any runs, so that a bad one costs no work."""
            for index, given in enumerate(prompts):
                try:
                    adapted = await self._adapters.apply(llm, loras[index], all_params[index])
                    prompt = read(given)
                    generation = new_generation(llm, prompt, adapted, seeds[index])
                    await generation.prepare()
                except RequestError as error:
                    raise type(error)(f"Prompt {index}: {error}") from None
                generations[index] = generation, isinstance(prompt, Chat)
            await self._adapters.trim(llm)

        async def run(index: int) -> None:
            generation, is_chat = generations.pop(index)
            result = await complete(generation, all_params[index], is_chat=is_chat)
            results[index] = dataclasses.replace(
                result, request_id=request_ids[index], lora_request=loras[index]
            )
            bar.update()

        self._thread.wait(prepare_all())
        with _progress_bar(use_tqdm, count) as bar:
            self._thread.wait(for_each(llm, range(count), run))
        return [results[index] for index in range(count)]


def _progress_bar(use_tqdm: Progress, total: int) -> "tqdm[Any]":
    new_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=not use_tqdm)
    return new_bar(total=total, unit="prompt")


def _listed_pooling_params(params: Any, count: int) -> list[PoolingParams]:
    if isinstance(params, PoolingParams | None):
        return [(params or PoolingParams()).clone()] * count
    rule = "`pooling_params` must be one PoolingParams"
    return [each.clone() for each in _for_each_prompt(params, count, PoolingParams, rule)]


def _load_tokenizer(backend: AsyncLLM) -> Any:
    from tgi_server.model.checkpoint import Checkpoint  # torch must follow the device's preparation

    info = backend.model.info
    # The model's branch on the Hub may have moved since the engine started.
    tokenizer = Checkpoint(
        backend.config.with_settings(revision=info.model_sha, lora_adapters=())
    ).tokenizer()
    default, with_tools = info.tokenizer.chat_template, info.tokenizer.tool_template
    tokenizer.chat_template = default if with_tools is None else {"default": default, "tool_use": with_tools}
    return tokenizer


def _for_each_prompt(value: Any, count: int, kind: Any, rule: str) -> list[Any]:
    listed = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(listed) != count or not all(isinstance(each, kind) for each in listed):
        raise ValidationError(f"{rule}, or {count}: one for each prompt")
    return listed
