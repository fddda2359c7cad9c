"""Regular expressions and JSON schemas, checked and put in the form that llguidance reads."""

import json
import re
from functools import cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tgi_protocol.errors import ValidationError
from tgi_text.options import Grammar
from tgi_text.tokenizer import require_unicode

MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_CHARACTERS = 1_000_000
# llguidance recurses through these two with no limit of its own, and a stack overflow ends the process.
MAX_PROPERTIES = 5000
MAX_REFERENCED_LEVELS = 800
PARSER_LIMITS = LLParserLimits(verbose_errors=False)

# With free whitespace, a model that has lost its way writes blanks until the length limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ENFORCED_FORMATS = frozenset(
    ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
)
_SCHEMAS_BY_NAME = ("$defs", "definitions", "patternProperties", "properties")
_PLAIN_DATA = ("const", "default", "enum", "examples")
_QUOTED_CHARACTERS = 300


def compile_grammar(grammar: Grammar) -> str:
    """What `Request.grammar` takes. Only its meeting with the vocabulary is left to the engine."""
    field = f"`{grammar.field}`"
    if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
        raise ValidationError(
            f"{field} must have at most {MAX_GRAMMAR_CHARACTERS} characters. Given: {len(grammar.source)}"
        )
    require_unicode(grammar.source, field)
    if grammar.kind == "lark":
        # It may name the model's own tokens, so it cannot be tried on bytes.
        compiled = LLMatcher.grammar_from_lark(grammar.source)
        problem = LLMatcher.validate_grammar(compiled, limits=PARSER_LIMITS)
    else:
        compiled = (
            LLMatcher.grammar_from_regex(grammar.source)
            if grammar.kind == "regex"
            else LLMatcher.grammar_from_json_schema(_schema_text(_parse(grammar.source, field), field))
        )
        problem = _try_on_bytes(compiled)
    if problem:
        raise ValidationError(f"{field} cannot be enforced: {explain(problem)}")
    return compiled


def lark_json(schema: dict[str, Any], field: str = "tools") -> str:
    """An expression for a Lark rule."""
    return f"%json {_schema_text(schema, f'`{field}`')}"


def explain(problem: str) -> str:
    """One line of llguidance's report, without the Lark that the user never wrote."""
    if problem.startswith("NoExtension"):
        return "no text can match it"
    if cause := re.search(r"^error: (.*)", problem, re.MULTILINE):
        return f"bad regular expression: {cause[1]}"
    if problem.startswith("oneOf"):
        return "the choices of a oneOf may overlap; write anyOf"
    return re.sub(r"^at \d+\(\d+\): ", "", problem).partition("\n")[0][:_QUOTED_CHARACTERS]


def _try_on_bytes(compiled: str) -> str:
    """Unlike validation alone, a first step also finds a grammar that nothing matches."""
    matcher = LLMatcher(_byte_vocabulary(), compiled, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


@cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


def _parse(source: str, field: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(source.removeprefix("\ufeff"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValidationError(f"{field} must be a JSON schema, as an object: {error}") from None
    except RecursionError:
        raise _too_deep(field) from None


def _schema_text(schema: dict[str, Any], field: str) -> str:
    _check_size(schema, field)
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValidationError(f"`x-guidance` in {field} must be an object")
    return json.dumps(_without_notes(schema) | {"x-guidance": _LAYOUT | options})


def _check_size(schema: dict[str, Any], field: str) -> None:
    levels = _levels(schema)
    if len(levels) > MAX_SCHEMA_DEPTH:
        raise _too_deep(field)
    objects = [item for level in levels for item in level if isinstance(item, dict)]
    for key in ("properties", "required"):
        count = sum(len(item[key]) for item in objects if isinstance(item.get(key), dict | list))
        if count > MAX_PROPERTIES:
            raise ValidationError(f"{field} must have at most {MAX_PROPERTIES} `{key}`. Given: {count}")
    references = [item["$ref"] for item in objects if isinstance(item.get("$ref"), str)]
    # Below an `$id`, one reference can mean different parts in different places.
    is_plain = not any(isinstance(item.get(key), str) for item in objects[1:] for key in ("$id", "id"))
    total = 0
    for reference in set(references) if is_plain else references:
        target = _definition(schema, reference) if is_plain else None
        total += len(levels if target is None else _levels(target))
        if total > MAX_REFERENCED_LEVELS:
            raise ValidationError(
                f"the parts that `$ref` names in {field} must have at most {MAX_REFERENCED_LEVELS} levels "
                "in all: use fewer definitions"
            )


def _levels(value: Any) -> list[list[Any]]:
    """The objects and arrays at each depth."""
    levels, level = [], [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        levels.append(level)
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return levels


def _definition(schema: dict[str, Any], reference: str) -> Any:
    """None for any but the usual form of reference."""
    match = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference)
    definitions = match and schema.get(match[1])
    return definitions.get(match[2]) if match and isinstance(definitions, dict) else None


def _too_deep(field: str) -> ValidationError:
    return ValidationError(f"{field} must nest at most {MAX_SCHEMA_DEPTH} levels: use `$ref` for inner parts")


def _without_notes(schema: Any) -> Any:
    """Drops what schema generators write and llguidance would refuse, though it constrains nothing."""
    if isinstance(schema, list):
        return [_without_notes(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _without_notes(part) for name, part in value.items()}
        elif not _is_note(key, value):
            kept[key] = value if key in _PLAIN_DATA else _without_notes(value)
    return kept


def _is_note(key: str, value: Any) -> bool:
    if key == "format":
        return isinstance(value, str) and value not in _ENFORCED_FORMATS
    return (key, value) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
