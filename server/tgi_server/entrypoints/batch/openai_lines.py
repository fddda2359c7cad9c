"""Answers a line of OpenAI's batch input with a line of its batch output, whose body is the HTTP route's."""

import asyncio
import json
import sys
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.batch.runner import Answer, Result
from tgi_server.entrypoints.http.bodies import GenerationBody
from tgi_server.entrypoints.http.error_responses import on_failure
from tgi_server.entrypoints.http.openai import chat, completions
from tgi_server.entrypoints.http.openai.chat_replies import ChatReply
from tgi_server.entrypoints.http.openai.responses import request as responses
from tgi_server.entrypoints.http.openai.responses.reply import ResponseReply
from tgi_server.entrypoints.http.openai.responses.schema import ResponsesRequest
from tgi_server.entrypoints.http.openai.schema import ChatRequest, CompletionRequest
from tgi_server.entrypoints.http.pooling import embeddings
from tgi_server.entrypoints.http.pooling.embeddings import EmbeddingRequest
from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS
from tgi_server.frontend.data_files.record import (
    Record,
    decode_if_json,
    field_name,
    is_empty,
    list_alternatives,
)
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import RequestError, ValidationError

_LINE_FIELDS = frozenset({"custom_id", "method", "url", "body"})


class _ReadBody(NamedTuple):
    prompts: Sequence[Prompt]
    options: Options
    dialect: Dialect
    reply: Callable[[Generation], Awaitable[Response]]


def _read_chat(raw: GenerationBody) -> _ReadBody:
    conversation, options, dialect = chat.read_request(body := raw.parse(ChatRequest))
    return _ReadBody([conversation], options, dialect, lambda each: ChatReply(each, body).complete())


def _read_completion(raw: GenerationBody) -> _ReadBody:
    body = raw.parse(CompletionRequest)
    return _ReadBody(
        *completions.read_request(body, max_prompts=sys.maxsize),
        lambda each: completions.CompletionReply(each, body).complete(echoes_prompt=bool(body.echo)),
    )


def _read_response(raw: GenerationBody) -> _ReadBody:
    conversation, options, dialect = responses.read_request(body := raw.parse(ResponsesRequest))
    return _ReadBody(
        [conversation], options, dialect, lambda each: ResponseReply(each, body).respond(stream=False)
    )


class _Route(NamedTuple):
    read: Callable[[GenerationBody], _ReadBody | EmbeddingRequest]
    length_field: str | None = "max_tokens"  # None if it generates nothing


_ROUTES = {
    "/v1/chat/completions": _Route(_read_chat),
    "/v1/completions": _Route(_read_completion),
    "/v1/responses": _Route(_read_response, "max_output_tokens"),
    "/v1/embeddings": _Route(lambda raw: raw.parse(EmbeddingRequest), None),
}


class _LineError(RequestError):
    """A line never reaches a route, so its result has no `response`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class OpenAILine:
    """A `Line` with `custom_id`, `method`, `url` and `body`. `flags` are defaults for the body."""

    format_version = 2

    def __init__(self, fields: Mapping[str, Any], flags: Mapping[str, Any], error: _LineError | None) -> None:
        self._fields = fields
        self._flags = flags
        self._error = error

    def check(self) -> None:
        self._read()

    async def prepare(self, llm: AsyncLLM, default_seed: int) -> Answer:
        if isinstance(body := self._read(), EmbeddingRequest):
            return await self._prepare_embeddings(llm, body)
        prompts, options, dialect, reply = body
        if options.seed is None:
            options = replace(options, seed=default_seed)
        generation = llm.generate(prompts or [completions.new_document(llm.model)], options, dialect)
        await generation.prepare()

        async def answer() -> Result:
            return self._result(await reply(generation), None)

        return answer

    async def _prepare_embeddings(self, llm: AsyncLLM, body: EmbeddingRequest) -> Answer:
        llm.check_running()
        call = PoolingCall(llm, "embed", model_name=body.model)
        await asyncio.to_thread(embeddings.check, call, body)

        async def answer() -> Result:
            return self._result(await embeddings.answer(call, body), None)

        return answer

    async def failure(self, error: RequestError) -> Result:
        if isinstance(error, _LineError):
            return self._result(None, {"code": error.code, "message": str(error)})
        response = await on_failure(Request({"type": "http", "path": self._url, "headers": []}), error)
        return self._result(response, {"code": error.error_type, "message": str(error)})

    @property
    def _url(self) -> str:
        return "/" + str(self._fields.get("url", "")).strip().strip("/")

    def _read(self) -> _ReadBody | EmbeddingRequest:
        if self._error is not None:
            raise self._error
        if str(self._fields.get("method", "POST")).strip().upper() != "POST":
            raise _LineError("invalid_method", '"method" must be POST')
        if (route := _ROUTES.get(self._url)) is None:
            given = self._fields.get("url")
            raise _LineError(
                "invalid_url", f'"url" must be {list_alternatives(_ROUTES)}. Given: {given!r:.80}'
            )
        if not isinstance(body := decode_if_json(self._fields.get("body"), "body"), dict):
            raise ValidationError('"body" must be an object with the fields of the request')
        if isinstance(extra := body.get("extra_body"), dict):  # which OpenAI's client merges in the same way
            body = body | extra
        fields = (
            {route.length_field: "max_tokens", "temperature": "temperature"} if route.length_field else {}
        )
        unset = {name: self._flags.get(flag) for name, flag in fields.items() if body.get(name) is None}
        try:
            # A stream would hold the same answer, and a result has room only for the whole one.
            text = json.dumps(body | unset | {"stream": False}, allow_nan=False)
        except (ValueError, RecursionError):
            raise ValidationError('"body" has NaN or infinity, or is nested too deeply') from None
        return route.read(GenerationBody(text.encode()))

    def _result(self, response: Response | None, error: dict[str, str] | None) -> Result:
        name = uuid.uuid4().hex
        reply = response and {
            "status_code": response.status_code,
            "request_id": f"req_{name}",
            "body": json.loads(bytes(response.body)),
        }
        custom_id = self._fields.get("custom_id")
        return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": reply, "error": error}


def find_openai_lines(records: Mapping[int, Record], flags: Mapping[str, Any]) -> dict[int, OpenAILine]:
    """Returns the lines that are OpenAI's. If all the readable ones are, so are the others."""
    lines: dict[int, OpenAILine] = {}
    first_lines: dict[str, int] = {}  # by `custom_id`
    for number, record in records.items():
        if (fields := _line_fields(record.value)) is None:
            continue
        error = None
        if not isinstance(custom_id := fields.get("custom_id"), str | int):
            error = _LineError("invalid_custom_id", '"custom_id" must be a text that no other line has')
            fields.pop("custom_id", None)
        elif (first := first_lines.setdefault(str(custom_id), number)) != number:
            error = _LineError("duplicate_custom_id", f'line {first} has this "custom_id" too: change one')
        lines[number] = OpenAILine(fields, flags, error)
    unreadable = {number: record.error for number, record in records.items() if record.error is not None}
    if lines and len(lines) + len(unreadable) == len(records):
        for number, cause in unreadable.items():
            lines[number] = OpenAILine({}, flags, _LineError("invalid_json_line", cause))
    return lines


def _line_fields(value: Any) -> dict[str, Any] | None:
    """Returns the fields of an OpenAI line, of which one may be missing, or None for any other record."""
    if not isinstance(value, dict):
        return None
    fields = {field_name(name): each for name, each in value.items() if not is_empty(each)}
    # A record of a web page may have a `url` and a `body` beside its prompt.
    is_openai = len(fields.keys() & _LINE_FIELDS) >= 3 and fields.keys().isdisjoint(PROMPT_FIELDS)
    return {name: fields[name] for name in fields.keys() & _LINE_FIELDS} if is_openai else None
