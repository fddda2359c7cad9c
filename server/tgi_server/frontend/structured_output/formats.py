"""Reads the request fields that ask for structured output: TGI's, OpenAI's and vLLM's.

`grammar` and `response_format` each take both TGI's spelling and OpenAI's.
"""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.sampling import SamplingFields
from tgi_server.protocol.errors import ValidationError

_ANY_OBJECT = {"type": "object"}
# Answers have no free whitespace, and there is only one backend.
_WITHOUT_EFFECT = ("disable_any_whitespace", "disable_fallback", "backend")
_PUNCTUATION = re.compile(r"[^0-9A-Za-z\x80-\U0010ffff]")


class NamedSchema(Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None


class OutputFormat(Struct):
    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str | None = None  # TGI's
    json_schema: NamedSchema | None = None  # OpenAI's


def read_grammar(spec: OutputFormat | None, field: str) -> Grammar | None:
    if spec is None:
        return None
    if spec.json_schema is not None and (spec.type != "json_schema" or spec.value is not None):
        raise ValidationError(f"`{field}` takes `json_schema` only with that type, and then no `value`")
    if spec.type == "text":
        if spec.value is not None:
            raise ValidationError(f"`{field}` of type `text` takes no `value`")
        return None
    if spec.type == "regex":
        if not isinstance(spec.value, str):
            raise ValidationError(f"`{field}` of type `regex` needs a string as `value`")
        return Grammar("regex", spec.value, field)
    # TGI's field and TGI's spelling have TGI's meaning. OpenAI's leave objects open, as JSON Schema does.
    closed = field == "grammar" or spec.value is not None
    return Grammar("json", msgspec.json.encode(_schema(spec, field)).decode(), field, closed)


def _schema(spec: OutputFormat, field: str) -> dict[str, Any]:
    if spec.json_schema is not None:
        return spec.json_schema.schema or _ANY_OBJECT
    if spec.value is None:
        if spec.type == "json_object":
            return _ANY_OBJECT
        raise ValidationError(f"`{field}` of type `{spec.type}` needs a schema, as `value` or `json_schema`")
    value = _as_object(spec.value, field)
    # TGI wraps the schema of this type with its name.
    return _as_object(value["schema"], field) if spec.type == "json_schema" and "schema" in value else value


def _as_object(value: object, field: str) -> dict[str, Any]:
    try:
        schema = msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValidationError(f"`{field}` has a schema that is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValidationError(f"`{field}` needs a schema that is a JSON object")
    return schema


class OpenAIFields(SamplingFields, frozen=True, kw_only=True):
    """The sampling and structured-output fields of a /v1 request or a line of a batch."""

    response_format: OutputFormat | None = None
    grammar: OutputFormat | None = None  # TGI's
    structured_outputs: dict[str, Any] | None = None  # vLLM's, as are the rest
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool = False
    disable_additional_properties: bool = False


def requested_grammar(fields: OpenAIFields) -> Grammar | None:
    """Returns the grammar that the fields ask for, and refuses more than one."""
    newer = _read_structured_outputs(fields.structured_outputs or {})
    vllm_formats = [
        ("guided_json", _json(fields.guided_json)),
        ("guided_regex", _regex(fields.guided_regex)),
        ("guided_choice", _choice(fields.guided_choice or None)),
        ("structured_outputs.json", _json(newer.json)),
        ("structured_outputs.regex", _regex(newer.regex)),
        ("structured_outputs.choice", _choice(newer.choice or None)),
        ("structured_outputs.json_object", OutputFormat("json_object") if newer.json_object else None),
    ]
    native = (
        read_grammar(fields.response_format, "response_format"),
        read_grammar(fields.grammar, "grammar"),
    )
    # Unlike TGI, vLLM leaves an object open to other keys.
    grammars = [*filter(None, native)] + [
        replace(grammar, closed=newer.disable_additional_properties)
        for field, spec in vllm_formats
        if (grammar := read_grammar(spec, field))
    ]
    if len(grammars) > 1:
        raise ValidationError(f"`{grammars[0].field}` and `{grammars[1].field}` cannot both be set")
    return grammars[0] if grammars else None


def _read_structured_outputs(spec: dict[str, Any]) -> _StructuredOutputs:
    wanted = {
        name: value
        for name, value in spec.items()
        if value is not None and value is not False and name not in _WITHOUT_EFFECT
    }
    try:
        return msgspec.convert(wanted, _StructuredOutputs)
    except msgspec.ValidationError as error:
        raise ValidationError(
            f"`structured_outputs` takes `json`, `regex`, `choice` or `json_object`: {error!s:.200}"
        ) from None


def _json(schema: dict[str, Any] | str | None) -> OutputFormat | None:
    return None if schema is None else OutputFormat("json", schema)


def _regex(pattern: str | None) -> OutputFormat | None:
    return None if pattern is None else OutputFormat("regex", pattern)


def _choice(texts: list[str] | None) -> OutputFormat | None:
    if texts is None:
        return None
    return _regex("|".join(_PUNCTUATION.sub(lambda match: f"\\x{ord(match[0]):02x}", text) for text in texts))
