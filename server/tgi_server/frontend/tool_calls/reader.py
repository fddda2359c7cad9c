"""Parting an answer into prose and calls, token by token. It trusts the grammar to keep calls well formed."""

import secrets
import string
from collections.abc import Iterable, Mapping

from msgspec import Struct

from tgi_server.frontend.stops import StopMatcher
from tgi_server.frontend.tool_calls.call_syntax import CallSyntax
from tgi_server.frontend.tool_calls.marks import Phrase

# Mistral's templates refuse a history whose ids have any other form.
_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class Call(Struct):
    id: str
    name: str
    arguments: str = ""  # JSON, unless the length limit cut it off


class CallDelta(Struct, frozen=True):
    index: int
    call: Call
    is_first: bool
    arguments: str  # what is new of them


class CallReader:
    def __init__(self, syntax: CallSyntax) -> None:
        self.calls: list[Call] = []
        self.calling = syntax.required  # the prose is over
        self._syntax = syntax
        self._text_triggers = [trigger for trigger in syntax.triggers if isinstance(trigger, str)]
        self._matcher = StopMatcher(self._text_triggers)
        self._held = ""  # by the matcher
        self._blank: str | None = ""  # space at the very start, which is dropped if a call follows
        self._head = ""
        self._names_by_head = self._spelled(syntax.first_heads, syntax.first_heads)
        self._arguments: _JsonObject | None = None

    def push(self, token_id: int, text: str, *, is_last: bool) -> tuple[str, list[CallDelta]]:
        """The prose that is now certain, and the news of calls."""
        if self.calling:
            return "", self._read_calls(self._syntax.marks.spellings.get(token_id, text))
        prose, rest = self._read_prose(token_id, text)
        if is_last:
            prose += self._matcher.flush()
        return self._unless_blank(prose, is_last), self._read_calls(rest) if rest else []

    def _read_prose(self, token_id: int, text: str) -> tuple[str, str]:
        """The prose, and what follows a trigger."""
        if token_id in self._syntax.marks.spellings:
            # As in the grammar, a trigger cannot span a mark or be spelled by one.
            prose, self._held = self._matcher.flush(), ""
            if token_id not in self._syntax.triggers:
                return prose + text, ""
            self._begin_calls(token_id)
            return prose, ""
        prose = self._matcher.push(text)
        self._held = (self._held + text)[len(prose) :]
        if not self._matcher.matched:
            return prose, ""
        trigger = min(filter(self._held.startswith, self._text_triggers), key=len)
        self._begin_calls(trigger)
        return prose, self._held[len(trigger) :]

    def _begin_calls(self, trigger: str | int) -> None:
        self.calling = True
        self._names_by_head = self._spelled(self._syntax.first_heads, self._syntax.triggers[trigger])

    def _unless_blank(self, prose: str, is_last: bool) -> str:
        if self._blank is None:
            return prose
        prose = self._blank + prose
        if prose.strip() or (is_last and not self.calling):
            self._blank = None
            return prose
        self._blank = prose
        return ""

    def _read_calls(self, text: str) -> list[CallDelta]:
        deltas = []
        while text:
            is_first = self._arguments is None
            if self._arguments is None:
                if not (text := self._read_head(text)):
                    break
                self._arguments = _JsonObject()
            length, call = self._arguments.read(text), self.calls[-1]
            call.arguments += text[:length]
            deltas.append(CallDelta(len(self.calls) - 1, call, is_first, text[:length]))
            text = text[length:]
            if self._arguments.is_closed:
                self._arguments = None
                self._names_by_head = self._spelled(self._syntax.later_heads, self._syntax.later_heads)
        return deltas

    def _read_head(self, text: str) -> str:
        """Once a head is whole, begins its call and returns the text from the opening brace on."""
        # A character that the prose left unfinished shows only after a special token.
        self._head = (self._head + text).lstrip("\ufffd")
        if "{" not in text:
            return ""
        for head, name in self._names_by_head.items():
            if self._head.startswith(head + "{"):
                self.calls.append(Call("".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH)), name))
                rest, self._head = self._head[len(head) :], ""
                return rest
        return ""

    def _spelled(self, heads: Mapping[str, Phrase], names: Iterable[str]) -> dict[str, str]:
        return {self._syntax.marks.spell(heads[name]): name for name in names}


class _JsonObject:
    """Finds where one ends."""

    def __init__(self) -> None:
        self.is_closed = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> int:
        """How much of `text` belongs to the object."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.is_closed = True
                    return index + 1
        return len(text)
