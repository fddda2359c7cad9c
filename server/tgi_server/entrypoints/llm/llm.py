"""`LLM`."""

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
from tgi_server.entrypoints.llm.event_loop import CLOSED, Host
from tgi_server.entrypoints.llm.params import SamplingParams, copies_of
from tgi_server.entrypoints.llm.prompts import listed_chats, listed_prompts, read_chat, read_prompt
from tgi_server.entrypoints.llm.question_answering import Questions, answers_questions
from tgi_server.entrypoints.llm.results import RequestOutput
from tgi_server.entrypoints.llm.session import Prepared, Session, open_session
from tgi_server.entrypoints.llm.settings import read_arguments
from tgi_server.frontend.chat.prompt import Chat
from tgi_server.frontend.validation import Prompt
from tgi_server.model.artifacts.manifest import is_artifact
from tgi_server.protocol.errors import (
    ConfigError,
    GenerationError,
    RequestError,
    UnavailableError,
    ValidationError,
)
from tgi_server.protocol.question_answering import Span

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, ready to answer. `settings` are the launcher's flags, with underscores: see docs/library.md.

    `seed` makes the answers of a program the same in each run. Any thread may call any method.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any) -> None:
        self._config = config = read_arguments(model, settings)
        self._seeds = random.Random(seed)
        self._host = Host()
        self._close = weakref.finalize(self, self._host.close)
        self._worker: Session | Questions | None = self._host.enter(_open(config))

    @classmethod
    def from_artifacts(cls, folder: str | os.PathLike[str], **settings: Any) -> "LLM":
        if not is_artifact(Path(folder).expanduser()):
            raise ConfigError(f"{folder} is not an artifact: name a folder that `export` has written.")
        return cls(folder, **settings)

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """For one prompt or several, each as text or token ids. The results are in their order."""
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
        """For one conversation or several, through the model's chat template."""

        def read(given: Any) -> Chat:
            return replace(
                read_chat(given),
                variables=chat_template_kwargs or {},
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )

        return self._run(listed_chats(messages), read, sampling_params, use_tqdm)

    async def stream_generate(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncIterator[str]:
        """The text of one answer, to a prompt or a conversation, as it comes. Leaving early cancels it."""
        session, [params] = self._session(), _listed_params(sampling_params, 1)
        if copies_of(params) > 1 or params.use_beam_search:
            raise ValidationError("a stream is one answer: leave out `n`, `best_of` and `use_beam_search`")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        read, seed = (read_chat if is_chat else read_prompt)(prompt), self._seeds.getrandbits(64)
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def pass_on(piece: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        async def run() -> RequestOutput:
            return await session.complete(await session.prepare(read, params, seed), pass_on)

        call = self._host.start(run())
        call.add_done_callback(lambda _: pass_on(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            if call.cancelled():
                raise UnavailableError(CLOSED)
            if error := call.result().outputs[0].error:
                raise GenerationError(error)
        finally:
            call.cancel()

    def answer(
        self, questions: str | Sequence[str], contexts: str | Sequence[str], *, max_answer_tokens: int = 15
    ) -> list[Span]:
        """With a question-answering encoder: for each question, the likeliest span of its context."""
        if not isinstance(worker := self._open_worker(), Questions):
            raise ValidationError("`answer` needs a question-answering encoder; this model generates text")
        return self._host.wait(worker.answer(questions, contexts, max_answer_tokens))

    def export(self, folder: str | os.PathLike[str], *, workers: int | None = None) -> Path:
        """Writes an artifact, which starts without the Hub and without compiling."""
        return self._host.wait(export.export(self._config, Path(folder), workers, self._session()))

    @property
    def plan(self) -> dict[str, Any]:
        """As `text-generation-server plan --json` prints it."""
        return self._host.wait(self._session().plan())

    def close(self) -> None:
        """Ends what is running, and frees the model. It is also done at exit."""
        self._close()
        self._worker = None
        gc.collect()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_worker(self) -> Session | Questions:
        if self._worker is None:
            raise UnavailableError(CLOSED)
        return self._worker

    def _session(self) -> Session:
        if not isinstance(worker := self._open_worker(), Session):
            raise ValidationError("this model is a question-answering encoder: it has only `answer`")
        return worker

    def _run(
        self, given: list[Any], read: Callable[[Any], Prompt], params: Params, shows: bool
    ) -> list[RequestOutput]:
        session, all_params = self._session(), _listed_params(params, len(given))
        seeds = [self._seeds.getrandbits(64) for _ in given]
        results: dict[int, RequestOutput] = {}

        async def prepare() -> list[Prepared]:
            """All of them first, so that a bad one costs no work."""
            prepared = []
            for index, prompt in enumerate(given):
                try:
                    prepared.append(await session.prepare(read(prompt), all_params[index], seeds[index]))
                except RequestError as error:
                    raise type(error)(f"Prompt {index}: {error}") from None
            return prepared

        async def complete(index: int) -> None:
            results[index] = await session.complete(prepared[index])
            bar.update()

        prepared = self._host.wait(prepare())
        with tqdm(total=len(given), unit="prompt", disable=not shows) as bar:
            self._host.wait(session.for_each(range(len(given)), complete))
        return [results[index] for index in range(len(given))]


def _open(config: Config) -> contextlib.AbstractAsyncContextManager[Session | Questions]:
    return Questions.open(config) if answers_questions(config) else open_session(config)


def _listed_params(given: Params, count: int) -> list[SamplingParams]:
    listed: list[Any] = (
        list(given)
        if isinstance(given, list | tuple)
        else [SamplingParams() if given is None else given] * count
    )
    if len(listed) != count or not all(isinstance(each, SamplingParams) for each in listed):
        raise ValidationError(
            f"`sampling_params` must be one SamplingParams, or {count}: one for each prompt"
        )
    return listed
