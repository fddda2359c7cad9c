"""Validates regular expressions, JSON schemas and Lark grammars, and translates them for llguidance."""

import json
import re
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output import json_schema
from tgi_server.frontend.structured_output.regex_ambiguity import byte_vocabulary, find_too_ambiguous
from tgi_server.protocol.errors import ValidationError, require_unicode
from tgi_server.protocol.grammar import explain

MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_CHARACTERS = 1_000_000
# llguidance recurses through these two with no limit of its own, and a stack overflow ends the process.
MAX_PROPERTIES = 5000
MAX_REFERENCED_LEVELS = 800
# llguidance reaches its limits only during generation, when it is too late to refuse the request. So a
# grammar is checked beforehand under these limits, and the engine's grammar matcher has far higher ones.
_COMPILE_LIMITS = LLParserLimits(
    initial_lexer_fuel=4_000_000, step_lexer_fuel=4_000_000, max_items_in_row=50_000, verbose_errors=False
)

# With flexible whitespace, a model can get stuck generating blanks until the length limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise a model that has begun to write é as \u00e9 is forced into a control character.
_JSON_OPTIONS["json_allow_general_unicode_escapes"] = True
# Rewriting a schema holds the GIL, so many large ones at once would slow every other thread.
_LARGE_SCHEMA_CHARACTERS = 2**15
_large_schema_lock = threading.Lock()


class _TokenizerFile(msgspec.Struct):
    decoder: Any = None


def compile_grammar(grammar: Grammar, subgrammars: Mapping[str, str] | None = None) -> str:
    """Returns the value for `Request.grammar`, or refuses a grammar that cannot be enforced.

    `subgrammars` are the compiled ones that a Lark grammar refers to, by name. This can take seconds, for
    most of which it releases the GIL.
    """
    field = f"`{grammar.field}`"
    compiled, expressions = _translate(grammar)
    if subgrammars:
        named = (_as_object(each) | {"name": name} for name, each in subgrammars.items())
        compiled = json.dumps({"grammars": [_as_object(compiled), *named]})
    if grammar.kind == "lark":
        # It may name the model's own tokens, so the byte vocabulary cannot check it.
        problem = LLMatcher.validate_grammar(compiled, limits=_COMPILE_LIMITS)
    else:
        problem = _check_with_byte_vocabulary(compiled)
    if problem:
        raise ValidationError(f"{field} cannot be enforced: {explain(problem)}")
    if pattern := find_too_ambiguous(expressions):
        quoted = " ".join(pattern[:100].splitlines())
        raise ValidationError(
            f"{field} cannot be enforced: the regular expression `{quoted}` matches one text in "
            r"too many ways. Lower its counts, or separate what it repeats, as in (\w+\s+){0,999}\w+"
        )
    return compiled


def translate_grammar(grammar: Grammar) -> str:
    """Returns the value for `Request.grammar` without compiling it, so the engine reports its errors."""
    return _translate(grammar)[0]


def supports_grammars(tokenizer_json: str) -> bool:
    """Returns whether llguidance can determine each token's bytes, which depends only on the decoder.

    The check uses a vocabulary of one token, as indexing the real one would take a second.
    """
    decoder = msgspec.json.decode(tokenizer_json, type=_TokenizerFile).decoder
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    try:
        LLTokenizer(json.dumps({"added_tokens": [], "decoder": decoder, "model": model}), slices=[])
    except ValueError:
        return False
    return True


def _translate(grammar: Grammar) -> tuple[str, dict[str, str]]:
    """Returns llguidance's form of the grammar, and that of each regular expression in it."""
    field = f"`{grammar.field}`"
    # A Lark grammar is the server's own, whose builder has bounded it.
    if grammar.kind != "lark" and len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
        raise ValidationError(
            f"{field} must have at most {MAX_GRAMMAR_CHARACTERS} characters. Given: {len(grammar.source)}"
        )
    require_unicode(grammar.source, field)
    if grammar.kind == "lark":
        return LLMatcher.grammar_from_lark(grammar.source), {}
    if grammar.kind == "regex":
        compiled = LLMatcher.grammar_from_regex(grammar.source)
        return compiled, {grammar.source: compiled}
    with _large_schema_lock if len(grammar.source) > _LARGE_SCHEMA_CHARACTERS else nullcontext():
        schema = prepare_schema(grammar.source, field, closed=grammar.closed)
        return LLMatcher.grammar_from_json_schema(json.dumps(schema)), {
            pattern: LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
            for pattern in sorted(json_schema.patterns(schema, field))
        }


def _as_object(compiled: str) -> dict[str, Any]:
    return json.loads(compiled)["grammars"][0] if compiled.startswith("{") else {"lark_grammar": compiled}


def _check_with_byte_vocabulary(compiled: str) -> str:
    """Returns llguidance's error, if any. Computing a first mask also finds an unsatisfiable grammar."""
    matcher = LLMatcher(byte_vocabulary(), compiled, log_level=0, limits=_COMPILE_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


def _parse_schema(source: str, field: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(source.removeprefix("\ufeff"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValidationError(f"{field} must be a JSON schema, as an object: {error}") from None
    except RecursionError:
        raise _too_deep(field) from None


def prepare_schema(source: str, field: str, *, closed: bool) -> dict[str, Any]:
    """Parses, checks and normalizes a JSON schema, and adds llguidance's options."""
    schema = _parse_schema(source, field)
    _check_size(schema, field)
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValidationError(f"`x-guidance` in {field} must be an object")
    for key in ("coerce_one_of", "lenient"):
        if options.get(key):
            raise ValidationError(
                f"`x-guidance.{key}` in {field} would leave keywords unenforced: leave it out"
            )
    json_schema.normalize(schema, field, closed=closed)
    return schema | {"x-guidance": _JSON_OPTIONS | options}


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
    # Below an `$id`, one reference can mean different subschemas in different places.
    has_no_ids = not any(isinstance(item.get(key), str) for item in objects[1:] for key in ("$id", "id"))
    total = 0
    for reference in set(references) if has_no_ids else references:
        target = _definition(schema, reference) if has_no_ids else None
        total += len(levels if target is None else _levels(target))
        if total > MAX_REFERENCED_LEVELS:
            raise ValidationError(
                f"the parts that `$ref` names in {field} must have at most {MAX_REFERENCED_LEVELS} levels "
                "in all: use fewer definitions"
            )


def _levels(value: Any) -> list[list[Any]]:
    """Returns the objects and arrays at each depth of a JSON value."""
    levels, level = [], [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        levels.append(level)
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return levels


def _definition(schema: dict[str, Any], reference: str) -> Any:
    """Returns the target of a `#/$defs/NAME` or `#/definitions/NAME` reference, and None for any other."""
    match = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference)
    definitions = match and schema.get(match[1])
    return definitions.get(match[2]) if match and isinstance(definitions, dict) else None


def _too_deep(field: str) -> ValidationError:
    return ValidationError(f"{field} must nest at most {MAX_SCHEMA_DEPTH} levels: use `$ref` for inner parts")
