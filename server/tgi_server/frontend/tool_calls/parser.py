"""The streaming tool call parser."""

import secrets
import string
from collections.abc import Iterable, Mapping

from msgspec import Struct

from tgi_server.frontend.detokenizer import StopMatcher
from tgi_server.frontend.tool_calls.call_syntax import ToolCallSyntax
from tgi_server.frontend.tool_calls.special_tokens import Phrase

# Mistral's templates refuse a history whose ids have any other form.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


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


class ToolCallParser:
    """Splits the output into content and tool calls, token by token.

    It validates nothing, since the grammar keeps the calls well formed.
    """

    def __init__(self, syntax: ToolCallSyntax) -> None:
        self.calls: list[Call] = []
        self.calling = syntax.required  # the plain text has ended, and only calls follow
        self._syntax = syntax
        self._text_triggers = [trigger for trigger in syntax.triggers if isinstance(trigger, str)]
        self._matcher = StopMatcher(self._text_triggers)
        self._held = ""  # the text that the matcher is holding back
        self._leading_space: str | None = ""  # dropped if a call follows; None once content has begun
        self._header = ""
        self._names_by_header = self._index_headers(syntax.first_headers, syntax.first_headers)
        self._scanner: _JsonObjectScanner | None = None

    def push(self, token_id: int, text: str, *, is_last: bool) -> tuple[str, list[CallDelta]]:
        """Takes a token and its text, and returns the content that is now final and the calls' deltas."""
        if self.calling:
            return "", self._parse_calls(self._syntax.special_tokens.text_by_id.get(token_id, text))
        content, rest = self._parse_content(token_id, text)
        if is_last:
            content += self._matcher.flush()
        return self._hold_leading_space(content, is_last), self._parse_calls(rest) if rest else []

    def _parse_content(self, token_id: int, text: str) -> tuple[str, str]:
        """Returns the content before any trigger, and the text after the trigger."""
        if token_id in self._syntax.special_tokens.text_by_id:
            # As in the grammar, a trigger cannot span a special token or lie in the text of one.
            content, self._held = self._matcher.flush(), ""
            if token_id not in self._syntax.triggers:
                return content + text, ""
            self._begin_calls(token_id)
            return content, ""
        content = self._matcher.push(text)
        self._held = (self._held + text)[len(content) :]
        if not self._matcher.matched:
            return content, ""
        trigger = min(filter(self._held.startswith, self._text_triggers), key=len)
        self._begin_calls(trigger)
        return content, self._held[len(trigger) :]

    def _begin_calls(self, trigger: str | int) -> None:
        self.calling = True
        self._names_by_header = self._index_headers(
            self._syntax.first_headers, self._syntax.triggers[trigger]
        )

    def _hold_leading_space(self, content: str, is_last: bool) -> str:
        """Holds back whitespace at the start of the output until it is known not to precede a call."""
        if self._leading_space is None:
            return content
        content = self._leading_space + content
        if content.strip() or (is_last and not self.calling):
            self._leading_space = None
            return content
        self._leading_space = content
        return ""

    def _parse_calls(self, text: str) -> list[CallDelta]:
        deltas = []
        while text:
            is_first = self._scanner is None
            if self._scanner is None:
                if not (text := self._parse_header(text)):
                    break
                self._scanner = _JsonObjectScanner()
            length, call = self._scanner.read(text), self.calls[-1]
            call.arguments += text[:length]
            deltas.append(CallDelta(len(self.calls) - 1, call, is_first, text[:length]))
            text = text[length:]
            if self._scanner.is_closed:
                self._scanner = None
                self._names_by_header = self._index_headers(
                    self._syntax.later_headers, self._syntax.later_headers
                )
        return deltas

    def _parse_header(self, text: str) -> str:
        """Once a header is complete, starts its call and returns the text from the opening brace on."""
        # An incomplete character at the end of the content appears only after a special token.
        self._header = (self._header + text).lstrip("\ufffd")
        if "{" not in text:
            return ""
        for header, name in self._names_by_header.items():
            if self._header.startswith(header + "{"):
                self.calls.append(
                    Call("".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH)), name)
                )
                rest, self._header = self._header[len(header) :], ""
                return rest
        return ""

    def _index_headers(self, headers: Mapping[str, Phrase], names: Iterable[str]) -> dict[str, str]:
        return {self._syntax.special_tokens.join(headers[name]): name for name in names}


class _JsonObjectScanner:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.is_closed = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> int:
        """Returns how many characters of `text` belong to the object."""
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
