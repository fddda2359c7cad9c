"""`LLM`, the blocking interface to an `AsyncLLM` that runs on a thread of its own."""

import asyncio
import contextlib
import gc
import os
import random
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from tgi_server.config.config import Config
from tgi_server.entrypoints import export
from tgi_server.entrypoints.engines import for_each, open_async_llm
from tgi_server.entrypoints.llm.event_loop import CLOSED, EventLoopThread
from tgi_server.entrypoints.llm.params import SamplingParams, new_generation
from tgi_server.entrypoints.llm.prompts import listed_chats, listed_prompts, read_chat, read_prompt
from tgi_server.entrypoints.llm.question_answering import Questions, is_question_answering
from tgi_server.entrypoints.llm.results import RequestOutput, complete
from tgi_server.entrypoints.llm.settings import read_arguments
from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.validation import Prompt
from tgi_server.model.artifacts.manifest import is_artifact
from tgi_server.protocol.errors import (
    ConfigError,
    RequestError,
    UnavailableError,
    ValidationError,
)
from tgi_server.protocol.question_answering import Span

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs a model from a Python program, with continuous batching and without a server.

    `settings` are the launcher's flags, with underscores: see docs/library.md.
    `seed` makes the answers of a program the same in each run. Any thread may call any method.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any) -> None:
        self._config = config = read_arguments(model, settings)
        self._seeds = random.Random(seed)
        self._thread = EventLoopThread()
        self._close = weakref.finalize(self, self._thread.close)
        self._backend: AsyncLLM | Questions | None = self._thread.enter(_open(config))

    @classmethod
    def from_artifacts(cls, folder: str | os.PathLike[str], **settings: Any) -> "LLM":
        if not is_artifact(Path(folder).expanduser()):
            raise ConfigError(f"{folder} is not an artifact: name a folder that `export` has written.")
        return cls(folder, **settings)

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Answers one prompt or several, each as text or token ids, and returns the results in that order."""
        return self._run(listed_prompts(prompts), read_prompt, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, through the model's chat template."""

        def read(conversation: Any) -> Chat:
            return replace(
                read_chat(conversation),
                variables=chat_template_kwargs or {},
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )

        return self._run(listed_chats(messages), read, sampling_params, use_tqdm)

    async def stream_generate(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncIterator[str]:
        """Yields the text of one answer to a prompt or a conversation. Leaving early cancels it."""
        llm, [params] = self._async_llm(), _listed_params(sampling_params, 1)
        if (params.best_of or params.n) > 1 or params.use_beam_search:
            raise ValidationError("a stream is one answer: leave out `n`, `best_of` and `use_beam_search`")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        prompt, seed = (read_chat if is_chat else read_prompt)(prompt), self._seeds.getrandbits(64)
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(text: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(texts.put_nowait, text)

        async def run() -> None:
            async for _, delta in (generation := new_generation(llm, prompt, params, seed)):
                if delta.released:
                    put(delta.released)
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

    def answer(
        self, questions: str | Sequence[str], contexts: str | Sequence[str], *, max_answer_tokens: int = 15
    ) -> list[Span]:
        """Returns the likeliest span of each question's context. It needs a question-answering encoder."""
        if not isinstance(backend := self._open_backend(), Questions):
            raise ValidationError("`answer` needs a question-answering encoder; this model generates text")
        return self._thread.wait(backend.answer(questions, contexts, max_answer_tokens))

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

    def _open_backend(self) -> AsyncLLM | Questions:
        if self._backend is None:
            raise UnavailableError(CLOSED)
        return self._backend

    def _async_llm(self) -> AsyncLLM:
        if not isinstance(backend := self._open_backend(), AsyncLLM):
            raise ValidationError("this model is a question-answering encoder: it has only `answer`")
        return backend

    def _run(
        self, prompts: list[Any], read: Callable[[Any], Prompt], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        llm, all_params = self._async_llm(), _listed_params(params, len(prompts))
        seeds = [self._seeds.getrandbits(64) for _ in prompts]
        generations: dict[int, Generation] = {}
        results: dict[int, RequestOutput] = {}

        async def prepare_all() -> None:
            """Validates every prompt before any runs, so that a bad one costs no work."""
            for index, prompt in enumerate(prompts):
                try:
                    generations[index] = new_generation(llm, read(prompt), all_params[index], seeds[index])
                    await generations[index].prepare()
                except RequestError as error:
                    raise type(error)(f"Prompt {index}: {error}") from None

        async def run(index: int) -> None:
            results[index] = await complete(generations.pop(index), all_params[index])
            bar.update()

        self._thread.wait(prepare_all())
        with tqdm(total=len(prompts), unit="prompt", disable=not use_tqdm) as bar:
            self._thread.wait(for_each(llm, range(len(prompts)), run))
        return [results[index] for index in range(len(prompts))]


def _open(config: Config) -> contextlib.AbstractAsyncContextManager[AsyncLLM | Questions]:
    return Questions.open(config) if is_question_answering(config) else open_async_llm(config)


def _listed_params(params: Params, count: int) -> list[SamplingParams]:
    listed: list[Any] = (
        list(params)
        if isinstance(params, list | tuple)
        else [SamplingParams() if params is None else params] * count
    )
    if len(listed) != count or not all(isinstance(each, SamplingParams) for each in listed):
        raise ValidationError(
            f"`sampling_params` must be one SamplingParams, or {count}: one for each prompt"
        )
    return listed
