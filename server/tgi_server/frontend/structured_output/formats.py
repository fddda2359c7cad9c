"""`grammar` and `response_format`, in TGI's spelling and in OpenAI's. Both fields take either."""

import asyncio
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.tool_calls.call_syntax import CallSyntax
from tgi_server.frontend.validation import Validator, ValidRequest
from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.background import run_in_background

_ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None


class OutputFormat(Struct):
    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str | None = None  # TGI's
    json_schema: NamedSchema | None = None  # OpenAI's


def read_grammar(given: OutputFormat | None, field: str) -> Grammar | None:
    if given is None:
        return None
    if given.json_schema is not None and (given.type != "json_schema" or given.value is not None):
        raise ValidationError(f"`{field}` takes `json_schema` only with that type, and then no `value`")
    if given.type == "text":
        if given.value is not None:
            raise ValidationError(f"`{field}` of type `text` takes no `value`")
        return None
    if given.type == "regex":
        if not isinstance(given.value, str):
            raise ValidationError(f"`{field}` of type `regex` needs a string as `value`")
        return Grammar("regex", given.value, field)
    # TGI's field and TGI's spelling have TGI's meaning. OpenAI's leave objects open, as JSON Schema does.
    closed = field == "grammar" or given.value is not None
    return Grammar("json", msgspec.json.encode(_schema(given, field)).decode(), field, closed)


async def add_grammars(
    validator: Validator, requests: list[ValidRequest], grammar: Grammar | None
) -> list[ValidRequest]:
    """Completes requests that were validated without their grammar, which holds up no other request."""
    compiled: dict[CallSyntax | None, str | None] = {}
    for syntax in dict.fromkeys(valid.call_syntax for valid in requests):
        if grammar is not None or syntax is not None:
            compiling = run_in_background(validator.compile_grammar, grammar, syntax)
            compiled[syntax] = await asyncio.wrap_future(compiling)
    return [
        replace(valid, request=replace(valid.request, grammar=compiled.get(valid.call_syntax)))
        for valid in requests
    ]


def _schema(given: OutputFormat, field: str) -> dict[str, Any]:
    if given.json_schema is not None:
        return given.json_schema.schema or _ANY_OBJECT
    if given.value is None:
        if given.type == "json_object":
            return _ANY_OBJECT
        raise ValidationError(f"`{field}` of type `{given.type}` needs a schema, as `value` or `json_schema`")
    value = _as_object(given.value, field)
    # TGI wraps the schema of this type with its name.
    return _as_object(value["schema"], field) if given.type == "json_schema" and "schema" in value else value


def _as_object(value: object, field: str) -> dict[str, Any]:
    try:
        schema = msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValidationError(f"`{field}` has a schema that is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValidationError(f"`{field}` needs a schema that is a JSON object")
    return schema
