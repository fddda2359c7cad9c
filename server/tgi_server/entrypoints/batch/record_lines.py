"""Answers a line that is a record with a prompt, in the form of `LLM`'s results."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from tgi_server.entrypoints.batch.input_lines import other_fields, read_line
from tgi_server.entrypoints.batch.line_settings import read_line_settings
from tgi_server.entrypoints.batch.runner import Answer, Result
from tgi_server.entrypoints.llm.params import SamplingParams, new_generation
from tgi_server.entrypoints.llm.results import complete
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS
from tgi_server.frontend.data_files.record import Record
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import GenerationError, RequestError

logger = logging.getLogger(__name__)

DEFAULTS = {"max_tokens": 256, "temperature": 0.0}
_PROMPT_FIELDS = frozenset(PROMPT_FIELDS)
_NOT_STORED = ("request_id", "num_cached_tokens")


class RecordLine:
    """A `Line` whose result has `outputs`. `copied_fields` has the names in `extra` that were logged."""

    format_version = 1

    def __init__(self, record: Record, flags: Mapping[str, Any], copied_fields: set[str]) -> None:
        self._record = record
        self._flags = flags
        self._copied_fields = copied_fields

    def check(self) -> None:
        self._read(adapters=())

    async def prepare(self, llm: AsyncLLM, default_seed: int) -> Answer:
        prompt, params, used = self._read(llm.adapters.names)
        generation = new_generation(llm, prompt, params, default_seed)
        await generation.prepare()

        async def answer() -> Result:
            result = await complete(generation, params, is_chat=isinstance(prompt, Chat))
            for error in filter(None, (output.error for output in result.outputs)):
                raise GenerationError(error)
            fields = dataclasses.asdict(result, dict_factory=_stored_fields)
            fields["prompt_tokens"] = len(fields.pop("prompt_token_ids"))
            return self._extra(used) | fields

        return answer

    async def failure(self, error: RequestError) -> Result:
        try:
            used = read_line(self._record).used
        except (RequestError, ValueError):
            used = _PROMPT_FIELDS
        return self._extra(used) | {"error": str(error)}

    def _read(self, adapters: Collection[str]) -> tuple[Prompt, SamplingParams, frozenset[str]]:
        prompt, fields, used = read_line(self._record)
        settings = read_line_settings(fields, {**DEFAULTS, **self._flags}, adapters)
        return settings.apply_to(prompt), settings.params, used

    def _extra(self, used: frozenset[str]) -> Result:
        others = other_fields(self._record, used)
        if new := others.keys() - self._copied_fields:
            self._copied_fields |= new
            logger.info(
                "These fields are no settings, and are copied to `extra`: %.200s.", ", ".join(sorted(new))
            )
        return {"extra": others} if others else {}


def _stored_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in pairs if value is not None and name not in _NOT_STORED}
