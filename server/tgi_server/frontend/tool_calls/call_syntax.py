"""The syntax of tool calls, which the grammar and the tool call parser share."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from msgspec import Struct

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar, lark_json
from tgi_server.frontend.tool_calls.special_tokens import Phrase, SpecialTokens
from tgi_server.frontend.tool_calls.tool_set import ToolError, ToolSet
from tgi_server.protocol.errors import ValidationError


class ToolCallFormat(Struct, frozen=True):
    """A model's tool call format: `opening NAME middle ARGS (separator NAME middle ARGS)* closing`."""

    opening: str
    middle: str
    separator: str | None  # None if a message holds only one call
    closing: str

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text of the calls, each given as its name and its JSON arguments."""
        separator = self.separator or f"{self.closing}\n{self.opening}"
        written = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + separator.join(written) + self.closing


# This is the fallback for a model whose chat template has no usable format.
FALLBACK_FORMAT = ToolCallFormat(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>"
)


_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class ToolCallSyntax:
    """The syntax of one request's tool calls.

    The output is plain text until one of `triggers`, and consists of tool calls from there to its end.
    """

    def __init__(self, tool_set: ToolSet, call_format: ToolCallFormat, special_tokens: SpecialTokens) -> None:
        self.special_tokens = special_tokens
        self.required = tool_set.required
        self._schemas = tool_set.schemas
        self._closing = special_tokens.split(call_format.closing)
        separator = call_format.separator if tool_set.parallel else None
        self._separator = None if separator is None else special_tokens.split(separator)
        opening, middle = special_tokens.split(call_format.opening), special_tokens.split(call_format.middle)
        # A header is the text of a call before its arguments. Unless a call is required, the first header
        # starts after the trigger.
        self.first_headers = {name: _merge_text((*opening, name, *middle)) for name in tool_set.schemas}
        self.later_headers = {
            name: _merge_text((*(self._separator or ()), name, *middle)) for name in tool_set.schemas
        }
        self.triggers: dict[str | int, list[str]] = {}  # each maps to the tools whose call it may begin
        for name, header in self.first_headers.items():
            trigger, rest = _split_trigger(opening, name, header)
            self.triggers.setdefault(trigger, []).append(name)
            if not tool_set.required:
                self.first_headers[name] = rest

    def grammar(self) -> Grammar:
        """Returns a Lark grammar that allows only valid calls, after any text unless a call is required."""
        for name, schema in self._schemas.items():
            _validate_schema(name, schema)
        rule_by_name = {name: f"arguments_{index}" for index, name in enumerate(self._schemas)}

        def calls(headers: dict[str, Phrase], names: Iterable[str]) -> str:
            return "(" + " | ".join(f"{_to_lark(headers[name])} {rule_by_name[name]}" for name in names) + ")"

        rules = [f"{rule_by_name[name]}: {lark_json(schema)}" for name, schema in self._schemas.items()]
        later_calls = "" if self._separator is None else f"{calls(self.later_headers, rule_by_name)}*"
        rest = f"{later_calls} {_to_lark(self._closing)}"
        if self.required:
            rules.append(f"start: {calls(self.first_headers, rule_by_name)} {rest}")
            return Grammar("lark", "\n".join(rules), "tools")
        starts = []
        for index, (trigger, names) in enumerate(self.triggers.items()):
            # A lazy rule ends at its first match, so the plain text cannot contain a trigger.
            rules.append(
                f"trigger_{index}: TEXT? {_to_lark((trigger,))}"
                if isinstance(trigger, int)
                else f"trigger_{index}[lazy]: TEXT {_to_lark((trigger,))}"
            )
            starts.append(f"trigger_{index} {calls(self.first_headers, names)}")
        # Plain text must allow every token: special tokens, and any byte but llguidance's marker for them.
        other_ids = self.special_tokens.text_by_id.keys() - self.triggers.keys() - self.special_tokens.eos_ids
        leading_text = f"(TEXT? {_lark_token_ranges(other_ids)})*" if other_ids else ""
        rules += [
            r"TEXT: /(?-u:[\x00-\xFE])*/",
            f"start: {leading_text} (TEXT? | ({' | '.join(starts)}) {rest})",
        ]
        return Grammar("lark", "\n".join(['%llguidance {"allow_invalid_utf8": true}', *rules]), "tools")


def _split_trigger(opening: Phrase, name: str, header: Phrase) -> tuple[str | int, Phrase]:
    """Returns the shortest token or text that shows that a call has begun, and the rest of the header."""
    for index, part in enumerate(opening):
        if isinstance(part, int):
            return part, header[index + 1 :]
    prefix, text = "".join(map(str, opening)), str(header[0])
    if tag := _TAG.match(prefix, len(prefix) - len(prefix.lstrip())):
        start, end = tag.span()
    else:
        # Plain text may hold JSON that starts just like a call, so here the tool's whole name must follow.
        start, end = len(prefix) - len(prefix.lstrip()), len(prefix) + len(name) + 1
    return text[start:end], _merge_text((text[end:], *header[1:]))


def _validate_schema(name: str, schema: dict[str, object]) -> None:
    """Compiles one tool's schema separately, so that an error can name the tool."""
    try:
        compile_grammar(Grammar("json", json.dumps(schema), "tools"))
    except ValidationError as error:
        raise ToolError(f"{error} (in the parameters of {name!r})") from None
    except RecursionError:
        raise ToolError(f"`tools` is nested too deeply (in the parameters of {name!r})") from None


def _merge_text(phrase: Phrase) -> Phrase:
    """Joins adjacent strings, and drops empty ones."""
    parts: list[str | int] = []
    for is_text, group in groupby(phrase, lambda part: isinstance(part, str)):
        run = list(group)
        parts += ["".join(map(str, run))] if is_text else run
    return tuple(part for part in parts if part != "")


def _to_lark(phrase: Phrase) -> str:
    return " ".join(
        json.dumps(part, ensure_ascii=False) if isinstance(part, str) else f"<[{part}]>" for part in phrase
    )


def _lark_token_ranges(token_ids: Collection[int]) -> str:
    runs = groupby(enumerate(sorted(token_ids)), lambda pair: pair[1] - pair[0])
    ranges = ([token_id for _, token_id in run] for _, run in runs)
    return "<[" + ",".join(f"{ids[0]}-{ids[-1]}" for ids in ranges) + "]>"
