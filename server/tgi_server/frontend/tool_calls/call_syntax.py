"""One request's calls, as both its grammar and its reader see them."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar, lark_json
from tgi_server.frontend.tool_calls.call_format import CallFormat
from tgi_server.frontend.tool_calls.marks import Marks, Phrase
from tgi_server.frontend.tool_calls.offer import ToolError, ToolOffer
from tgi_server.protocol.errors import ValidationError

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class CallSyntax:
    """Text is prose until one of `triggers`. From there on it is calls, to the end of the answer."""

    def __init__(self, offer: ToolOffer, call_format: CallFormat, marks: Marks) -> None:
        self.marks = marks
        self.required = offer.required
        self._schemas = offer.schemas
        self._closing = marks.split(call_format.closing)
        separator = call_format.separator if offer.parallel else None
        self._separator = None if separator is None else marks.split(separator)
        opening, middle = marks.split(call_format.opening), marks.split(call_format.middle)
        # What lies between the start of a call and its arguments.
        self.first_heads = {name: _joined((*opening, name, *middle)) for name in offer.schemas}
        self.later_heads = {
            name: _joined((*(self._separator or ()), name, *middle)) for name in offer.schemas
        }
        self.triggers: dict[str | int, list[str]] = {}  # with the tools whose call each may begin
        for name, head in self.first_heads.items():
            trigger, rest = _split_trigger(opening, name, head)
            self.triggers.setdefault(trigger, []).append(name)
            if not offer.required:
                self.first_heads[name] = rest

    def grammar(self) -> Grammar:
        for name, schema in self._schemas.items():
            _check(name, schema)
        rule_of = {name: f"arguments_{index}" for index, name in enumerate(self._schemas)}

        def calls(heads: dict[str, Phrase], names: Iterable[str]) -> str:
            return "(" + " | ".join(f"{_lark(heads[name])} {rule_of[name]}" for name in names) + ")"

        rules = [f"{rule_of[name]}: {lark_json(schema)}" for name, schema in self._schemas.items()]
        more = "" if self._separator is None else f"{calls(self.later_heads, rule_of)}*"
        rest = f"{more} {_lark(self._closing)}"
        if self.required:
            rules.append(f"start: {calls(self.first_heads, rule_of)} {rest}")
            return Grammar("lark", "\n".join(rules), "tools")
        starts = []
        for index, (trigger, names) in enumerate(self.triggers.items()):
            # A lazy rule ends at its first match, so no prose can contain a trigger.
            rules.append(
                f"trigger_{index}: PROSE? {_lark((trigger,))}"
                if isinstance(trigger, int)
                else f"trigger_{index}[lazy]: PROSE {_lark((trigger,))}"
            )
            starts.append(f"trigger_{index} {calls(self.first_heads, names)}")
        # Prose must admit every token: any bytes but the one that llguidance begins marks with, and marks.
        others = self.marks.spellings.keys() - self.triggers.keys() - self.marks.end_ids
        marked = f"(PROSE? {_any_of(others)})*" if others else ""
        rules += [
            r"PROSE: /(?-u:[\x00-\xFE])*/",
            f"start: {marked} (PROSE? | ({' | '.join(starts)}) {rest})",
        ]
        return Grammar("lark", "\n".join(['%llguidance {"allow_invalid_utf8": true}', *rules]), "tools")


def _split_trigger(opening: Phrase, name: str, head: Phrase) -> tuple[str | int, Phrase]:
    """The least that shows a call has begun, and the rest of its head."""
    for index, part in enumerate(opening):
        if isinstance(part, int):
            return part, head[index + 1 :]
    lead, text = "".join(map(str, opening)), str(head[0])
    if tag := _TAG.match(lead, len(lead) - len(lead.lstrip())):
        start, end = tag.span()
    else:
        # Prose may hold JSON that starts just like a call, so here the tool's whole name must follow.
        start, end = len(lead) - len(lead.lstrip()), len(lead) + len(name) + 1
    return text[start:end], _joined((text[end:], *head[1:]))


def _check(name: str, schema: dict[str, object]) -> None:
    """Alone, a schema's fault can be told with the name of its tool."""
    try:
        compile_grammar(Grammar("json", json.dumps(schema), "tools"))
    except ValidationError as error:
        raise ToolError(f"{error} (in the parameters of {name!r})") from None
    except RecursionError:
        raise ToolError(f"`tools` is nested too deeply (in the parameters of {name!r})") from None


def _joined(phrase: Phrase) -> Phrase:
    parts: list[str | int] = []
    for is_text, group in groupby(phrase, lambda part: isinstance(part, str)):
        run = list(group)
        parts += ["".join(map(str, run))] if is_text else run
    return tuple(part for part in parts if part != "")


def _lark(phrase: Phrase) -> str:
    return " ".join(
        json.dumps(part, ensure_ascii=False) if isinstance(part, str) else f"<[{part}]>" for part in phrase
    )


def _any_of(token_ids: Collection[int]) -> str:
    runs = groupby(enumerate(sorted(token_ids)), lambda pair: pair[1] - pair[0])
    ranges = ([token_id for _, token_id in run] for _, run in runs)
    return "<[" + ",".join(f"{ids[0]}-{ids[-1]}" for ids in ranges) + "]>"
