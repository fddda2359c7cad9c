"""The fields that constrain an answer's form: OpenAI's, TGI's, and vLLM's under its older and newer names."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.formats import OutputFormat, read_grammar
from tgi_server.protocol.errors import ValidationError

# Answers have no free whitespace, and there is no second backend to fall back on.
_ALWAYS_TRUE = ("disable_any_whitespace", "disable_fallback")
_PUNCTUATION = re.compile(r"[^0-9A-Za-z\x80-\U0010ffff]")


class StructuredOutputFields(Struct, kw_only=True):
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


def requested_grammar(fields: StructuredOutputFields) -> Grammar | None:
    newer = _read_structured_outputs(fields.structured_outputs or {})
    vllm_formats = [
        ("guided_json", _schema(fields.guided_json)),
        ("guided_regex", _regex(fields.guided_regex)),
        ("guided_choice", _choice(fields.guided_choice or None)),
        ("structured_outputs.json", _schema(newer.json)),
        ("structured_outputs.regex", _regex(newer.regex)),
        ("structured_outputs.choice", _choice(newer.choice or None)),
        ("structured_outputs.json_object", OutputFormat("json_object") if newer.json_object else None),
    ]
    own = (read_grammar(fields.response_format, "response_format"), read_grammar(fields.grammar, "grammar"))
    # Unlike TGI, vLLM leaves an object open to other keys.
    grammars = [*filter(None, own)] + [
        replace(grammar, closed=False)
        for field, given in vllm_formats
        if (grammar := read_grammar(given, field))
    ]
    if len(grammars) > 1:
        raise ValidationError(f"`{grammars[0].field}` and `{grammars[1].field}` cannot both be set")
    return grammars[0] if grammars else None


def _read_structured_outputs(given: dict[str, Any]) -> _StructuredOutputs:
    asked = {
        name: value
        for name, value in given.items()
        if value is not None and value is not False and name not in _ALWAYS_TRUE
    }
    try:
        return msgspec.convert(asked, _StructuredOutputs)
    except msgspec.ValidationError as error:
        raise ValidationError(
            f"`structured_outputs` takes `json`, `regex`, `choice` or `json_object`: {error!s:.200}"
        ) from None


def _schema(schema: dict[str, Any] | str | None) -> OutputFormat | None:
    return None if schema is None else OutputFormat("json", schema)


def _regex(pattern: str | None) -> OutputFormat | None:
    return None if pattern is None else OutputFormat("regex", pattern)


def _choice(texts: list[str] | None) -> OutputFormat | None:
    if texts is None:
        return None
    return _regex("|".join(_PUNCTUATION.sub(lambda match: f"\\x{ord(match[0]):02x}", text) for text in texts))
