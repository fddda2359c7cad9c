"""Checks all of a batch's lines, reports the bad ones, and then answers the others."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from tqdm import tqdm

from tgi_server.config.config import Config
from tgi_server.entrypoints.batch.journal import Journal, Origin
from tgi_server.entrypoints.engines import for_each, open_async_llm
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.protocol.errors import GenerationError, RequestError, ValidationError
from tgi_server.protocol.rpc import EngineCalls

logger = logging.getLogger(__name__)

Result = dict[str, Any]
Answer = Callable[[], Awaitable[Result]]

# With the model's identity, these make an answer's `Origin`. All other settings may change between two runs.
_GENERATION_SETTINGS = ("text_generation_server_ignore_eos_token", "watermark_gamma", "watermark_delta")
_MAX_LOGGED_ERRORS = 20


class Line(Protocol):
    """A line of the input, which is read and answered in its own format."""

    format_version: int  # of its result

    def check(self) -> None:
        """Raises the errors that can be found without the model."""

    async def prepare(self, llm: AsyncLLM, default_seed: int) -> Answer:
        """Raises the errors that the model finds, or returns the function that generates the result."""

    async def failure(self, error: RequestError) -> Result:
        """Returns the result that reports an error."""


class BatchRunner:
    """Answers the lines that have no result yet, and writes each result to the journal."""

    def __init__(self, journal: Journal, lines: Mapping[int, Line]) -> None:
        self._journal = journal
        self._lines = lines
        self._remaining = dict.fromkeys(number for number in lines if number not in journal.done)

    async def run(self, config: Config) -> None:
        journal = self._journal
        if journal.done and self._remaining and not journal.origins:
            logger.warning("The earlier answers do not state their model, so it cannot be checked.")
        errors = self._check_without_model()
        # Even finished results are not passed off as this model's until it is known to be the same.
        if not (self._remaining or journal.origins):
            await self._add_failures(errors)
            return
        async with open_async_llm(self._pinned(config)) as llm:
            settings = {
                name: value
                for name, value in config.non_default_settings().items()
                if name in _GENERATION_SETTINGS
            }
            if (embedder := llm.replicas.pooling_models.get("embed")) and not embedder.is_main:
                settings["embedding_model"] = embedder.info.model_sha or embedder.info.fingerprint
            journal.continue_with(Origin(await llm.replicas.call(EngineCalls.model_identity), settings))
            await self._add_failures(errors)
            await self._add_failures(await self._check_with_model(llm))
            logger.info("%d of %d lines are left to answer.", len(self._remaining), len(self._lines))
            await self._answer_all(llm)

    def _pinned(self, config: Config) -> Config:
        """Pins a model from the Hub to the commit that gave the earlier answers, as its branch may move."""
        commit = next((origin.model.commit for origin in self._journal.origins), None)
        if commit is None:
            return config
        logger.info("Using commit %s of %s, as the earlier answers did.", commit, config.model.model_id)
        return config.with_settings(revision=commit)

    def _check_without_model(self) -> dict[int, RequestError]:
        errors = {}
        for number in self._remaining:
            try:
                self._lines[number].check()
            except (RequestError, ValueError) as error:
                errors[number] = _line_error(error)
        return self._set_aside(errors)

    async def _check_with_model(self, llm: AsyncLLM) -> dict[int, RequestError]:
        """Prepares each line and discards it, as the tokens and images of all might not fit in memory."""
        errors = {}

        async def check(number: int) -> None:
            if isinstance(prepared := await self._prepare(llm, number), RequestError):
                errors[number] = prepared
            bar.update()

        with tqdm(desc="Checking", total=len(self._remaining), unit="line", leave=False, disable=None) as bar:
            await for_each(llm, self._remaining, check)
        return self._set_aside(errors)

    async def _answer_all(self, llm: AsyncLLM) -> None:
        async def answer(number: int) -> None:
            line, prepared = self._lines[number], await self._prepare(llm, number)
            try:
                result = await (line.failure(prepared) if isinstance(prepared, RequestError) else prepared())
            except RequestError as error:
                result = await line.failure(error)
            self._journal.add(number, line.format_version, result)
            bar.update()

        total = len(self._lines)
        with tqdm(initial=total - len(self._remaining), total=total, unit="prompt", disable=None) as bar:
            await for_each(llm, self._remaining, answer)

    async def _prepare(self, llm: AsyncLLM, number: int) -> Answer | RequestError:
        line = self._lines[number]
        try:
            return await line.prepare(llm, int(self._journal.key(number, line.format_version), 16))
        except GenerationError:  # the engine is gone, and would fail every line
            raise
        except (RequestError, ValueError) as error:
            return _line_error(error)

    def _set_aside(self, errors: dict[int, RequestError]) -> dict[int, RequestError]:
        """Logs the bad lines, and leaves them out of the run."""
        for number in sorted(errors)[:_MAX_LOGGED_ERRORS]:
            logger.warning("Line %d cannot be answered: %.300s", number, errors[number])
        if len(errors) > _MAX_LOGGED_ERRORS:
            logger.warning("Nor can %d more lines: see their results.", len(errors) - _MAX_LOGGED_ERRORS)
        for number in errors:
            del self._remaining[number]
        return errors

    async def _add_failures(self, errors: Mapping[int, RequestError]) -> None:
        for number in sorted(errors):
            line = self._lines[number]
            self._journal.add(number, line.format_version, await line.failure(errors[number]))


def _line_error(error: Exception) -> RequestError:
    """Returns the error without its tracebacks, which would keep the line's tokens and images in memory."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None) if isinstance(error, RequestError) else ValidationError(str(error))
