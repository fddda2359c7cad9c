"""Reads the arguments of a tool call in the model's own syntax, and streams them as JSON."""

import json
import re
from contextlib import suppress

import msgspec
from msgspec import Struct

from tgi_server.frontend.answers.formats import Notation, PairFormat, ToolCallFormat, json_type
from tgi_server.frontend.answers.patterns import END, KEY, after_space, compiled, to_regex
from tgi_server.frontend.answers.stream import Emit, Reading, TextStream
from tgi_server.frontend.tool_calls.argument_grammar import is_valid_argument
from tgi_server.frontend.tool_calls.parameters import Parameters

_JSON_BY_PYTHON = {"True": "true", "False": "false", "None": "null"}
_QUOTE = compiled("[\"']")
_CDATA = compiled(re.escape("<![CDATA["))
_COLON = compiled(":")
_BARE_KEY = compiled(r"""\s*(?=[^\s"'}])""")
_ELEMENT = r"""(?P<word>[\w.+-]+(?=[^\w.+-]))|(?P<quote>["'])|[][{}:,]|\s+"""
_STRING_PARTS = {quote: compiled(rf"(?:[^\\{quote}{END}]|\\[^{END}])+|{quote}") for quote in "\"'"}
_ESCAPE_OR_UNESCAPED = re.compile(r'\\.|["\x00-\x1f]', re.DOTALL)


class Call(Struct):
    """One tool call, whose arguments grow as they are generated."""

    id: str
    name: str
    arguments: str = ""  # JSON, unless the length limit cut it off


class CallDelta(Struct, frozen=True):
    """What one token adds to a tool call."""

    index: int
    call: Call
    is_first: bool  # this is the call's first delta
    arguments: str  # the text that this delta appends to the call's arguments


def read_arguments(
    stream: TextStream, calls: ToolCallFormat, parameters: Parameters, emit: Emit
) -> Reading[bool]:
    """Reads what follows a call's header, and emits a JSON object. Returns whether the footer came."""
    footer = after_space(calls.footer)
    if (pairs := calls.pairs) is None:
        yield from _read_literal(stream, Notation(), emit)
        return (yield from stream.match(footer)) is not None
    emit("{")
    separator, before_key = "", pairs.first
    while not (yield from stream.match(footer)):
        yield from stream.match(after_space(before_key))
        key, stated_types = yield from _read_key(stream, pairs, parameters)
        emit(f"{separator}{_quoted(key)}: ")
        types = parameters.types_of(key) & stated_types
        if pairs.value_end:
            yield from _read_raw_value(stream, pairs, parameters, key, types, emit)
        else:
            yield from stream.skip_space()
            # Some templates put every value in quotes, and their models may follow them.
            is_quoted = "string" not in types and (yield from stream.match(_QUOTE))
            yield from _read_literal(stream, pairs.notation, emit)
            if is_quoted:
                yield from stream.match(_QUOTE)
        separator, before_key = ", ", pairs.next
    emit("}")
    return True


def _read_key(stream: TextStream, pairs: PairFormat, parameters: Parameters) -> Reading[tuple[str, set[str]]]:
    """Returns an argument's key, and the types that the text after it allows its value."""
    ends = {kind: to_regex(end).replace(KEY, ".+?") for kind, end in pairs.key_ends.items()}
    any_end, key = compiled(rf"\s*(?:{'|'.join(dict.fromkeys(ends.values()))})"), ""
    yield from stream.skip_space()
    while True:
        parts: list[str] = []
        end = (yield from stream.read_until(any_end, parts.append))[0]
        key += "".join(parts)
        # A key such as `xml:lang` may contain the text that ends a key.
        if key in parameters.keys or not any(each.startswith(key + end) for each in parameters.keys):
            return key, {kind for kind, each in ends.items() if compiled(each).fullmatch(end.strip())}
        key += end


def _read_raw_value(
    stream: TextStream, pairs: PairFormat, parameters: Parameters, key: str, types: set[str], emit: Emit
) -> Reading[None]:
    padding, marker = (
        f"(?:{re.escape(pairs.padding)})?",
        to_regex(pairs.value_end).replace(KEY, re.escape(key)),
    )
    end = compiled(padding + marker)
    if "string" not in types:
        yield from _read_literal(stream, pairs.notation, emit)
        yield from stream.read_until(end)
        return
    if pairs.padding:
        yield from stream.match(compiled(re.escape(pairs.padding)))
    if pairs.has_cdata and (yield from stream.match(_CDATA)):
        end, types = compiled(rf"(?:\]\]>)?{padding}{marker}"), {"string"}
    constants = "|".join((*_JSON_BY_PYTHON, *_JSON_BY_PYTHON.values()))
    other_type = compiled(rf"(?=[\[{{0-9-]|(?:{constants}){padding}{marker})")
    if len(types) == 1 or not (yield from stream.match(other_type)):
        emit('"')
        yield from stream.read_until(end, lambda text: emit(_quoted(text)[1:-1]))
        emit('"')
        return
    # Only the whole text tells whether this is a string, so it cannot be streamed.
    parts: list[str] = []
    yield from stream.read_until(end, parts.append)
    text = "".join(parts)
    literal = _as_json(text, pairs.notation)
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        if json_type(msgspec.json.decode(literal)) != "string" and is_valid_argument(
            parameters, key, literal
        ):
            emit(literal)
            return
    emit(_quoted(text))


def _as_json(text: str, notation: Notation) -> str:
    """Returns a whole literal as JSON. For any other text, the result is no valid JSON."""
    stream, parts = TextStream(text + END), list[str]()
    next(_read_literal(stream, notation, parts.append), None)
    return "".join(parts) if stream.text == END else ""


def _read_literal(stream: TextStream, notation: Notation, emit: Emit) -> Reading[None]:
    """Reads one value. JSON is emitted as it was written."""
    delimiter = to_regex(notation.delimiter) or "(?!)"
    element = compiled(f"(?P<delimiter>{delimiter})|{_ELEMENT}")
    delimited_key = compiled(rf"\s*(?={delimiter})")  # a negative lookahead would not wait for all of it
    brackets: list[str] = []
    yield from stream.skip_space()
    while match := (yield from stream.match(element)):
        text = match[0]
        if match["delimiter"]:
            emit('"')
            yield from stream.read_until(compiled(delimiter), lambda raw: emit(_quoted(raw)[1:-1]))
            emit('"')
        elif match["quote"]:
            yield from _read_string(stream, text, emit)
        else:
            emit(_JSON_BY_PYTHON.get(text, text))
            if text in ("{", "["):
                brackets.append(text)
            elif text in ("}", "]"):
                del brackets[-1:]
        if not brackets:
            return
        if (
            notation.delimiter
            and text in ("{", ",")
            and brackets[-1] == "{"
            and not (yield from stream.match(delimited_key))
            and (yield from stream.match(_BARE_KEY))
        ):
            key: list[str] = []
            yield from stream.read_until(_COLON, key.append)
            emit(_quoted("".join(key)) + ":")


def _read_string(stream: TextStream, quote: str, emit: Emit) -> Reading[None]:
    emit('"')
    while match := (yield from stream.match(_STRING_PARTS[quote])):
        if match[0] == quote:
            emit('"')
            return
        emit(_ESCAPE_OR_UNESCAPED.sub(_json_escape, match[0]))


def _json_escape(match: re.Match[str]) -> str:
    if match[0].startswith("\\"):
        return "'" if match[0] == "\\'" else match[0]
    return _quoted(match[0])[1:-1]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
