"""The format in which a model writes its answers. The texts in it are patterns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from tgi_server.frontend.answers.patterns import CALL_ID, INDEX, KEY, NAME, TAG, example, pieces
from tgi_server.frontend.answers.special_tokens import MARK, SpecialTokens

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Notation(Struct, frozen=True):
    """How a value is written. The default is JSON."""

    is_python: bool = False  # `True`, `None` and single quotes are allowed as well
    delimiter: str = ""  # if set, it encloses each string, which has no escapes, and keys have no quotes


PYTHON = Notation(is_python=True)


class PairFormat(Struct, frozen=True, kw_only=True):
    """Arguments that are written one by one: `first KEY key_end VALUE value_end (next KEY ...)*`."""

    first: str
    next: str
    key_ends: Mapping[str, str]  # by the value's JSON type, which some formats state
    # If set, a string is raw text up to this marker, and only the schema tells it from a number or a list.
    value_end: str = ""
    padding: str = ""  # the whitespace on both sides of a raw value
    has_cdata: bool = False  # a raw string may be enclosed as in XML, by `<![CDATA[` and `]]>`
    notation: Notation = PYTHON

    def write(self, arguments: Mapping[str, Any], tokens: SpecialTokens) -> str:
        text = ""
        for key, value in arguments.items():
            is_raw = isinstance(value, str) and (self.value_end or self.notation.delimiter)
            edge = self.padding + (self.notation.delimiter if is_raw else "")
            before = (self.next if text else self.first) + KEY + self.key_ends[json_type(value)] + edge
            text += tokens.unmark(before).replace(KEY, key)
            text += value if is_raw else json.dumps(value, ensure_ascii=False)
            text += tokens.unmark(edge + self.value_end).replace(KEY, key)
        return text


class ToolCallFormat(Struct, frozen=True, kw_only=True):
    """A model's tool calls: `first_header ARGUMENTS footer (later_header ARGUMENTS footer)* closing`."""

    first_headers: tuple[str, ...]  # the ways to write it; each has the tool's name
    later_headers: tuple[str, ...] = ()  # none if a message holds only one call
    footer: str = ""
    closing: str = ""
    pairs: PairFormat | None = None  # None if the arguments are a JSON object
    id_form: str = ""  # set if the model can match a result to its call only by an id of this form

    @property
    def is_delimited(self) -> bool:
        """Whether a tag or a token ends the calls, after which another can only begin as the first did."""
        last = "".join(pieces((self.footer + self.closing).strip())[-1:])
        is_repeated = {each.strip() for each in self.later_headers} <= {
            each.strip() for each in self.first_headers
        }
        return bool(MARK.fullmatch(last) or TAG.fullmatch(last)) and (
            is_repeated or bool(self.closing.strip())
        )

    def write(self, calls: Sequence[tuple[str, str]], tokens: SpecialTokens) -> str:
        """Returns the text of the calls, each given as its name and its JSON arguments."""
        first = self.first_headers[0]
        later = self.later_headers[0] if self.later_headers else f"{self.closing}\n{first}"
        text = ""
        for index, (name, arguments) in enumerate(calls):
            header = example(later if index else first).replace(CALL_ID, f"call{index:05}")
            text += tokens.unmark(header).replace(INDEX, str(index)).replace(NAME, name)
            text += self.pairs.write(arguments_object(arguments), tokens) if self.pairs else arguments
            text += tokens.unmark(example(self.footer))
        return text + tokens.unmark(self.closing)


class ReasoningFormat(Struct, frozen=True):
    """The markers around a model's thinking."""

    start: str
    end: str  # with any whitespace that the template puts before it


class AnswerFormat(Struct, frozen=True, kw_only=True):
    """A model's answer: `thinking? (content_start TEXT)? (content_end | content_gap CALLS)`."""

    calls: ToolCallFormat
    has_native_calls: bool = True  # or else the prompt has to teach the model `calls`
    reasoning: ReasoningFormat | None = None
    content_start: str = ""  # set if text has a header of its own, such as gpt-oss's final channel
    content_end: str = ""
    content_gap: str = ""  # between text and the calls after it


def json_type(value: object) -> str:
    types = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return types.get(type(value), "null")


def arguments_object(arguments: object) -> dict[str, Any]:
    """Returns a call's arguments as an object, which is empty if they are not one."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
