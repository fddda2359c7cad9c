"""Builds a chat's messages from the items of a Responses request or the blocks of a Messages request."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct

from tgi_server.frontend.chat.template import Message
from tgi_server.protocol.errors import ValidationError


class ImageLink(NamedTuple):
    url: str


Content = str | ImageLink


class _Turn(Struct):
    role: str
    content: list[Content] = []
    thinking: list[str] = []
    calls: list[dict[str, Any]] = []
    call_id: str | None = None  # of the call that a tool's result answers


class Turns:
    """Collects a conversation in the form that most chat templates require.

    That form has at most one system message, at the start, and no two user or assistant messages in a row.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add(self, role: str, content: Iterable[Content]) -> None:
        self._turn(role).content += content

    def add_system(self, content: Iterable[Content]) -> None:
        """Adds instructions. Later ones join the turn before them: at the start they would void its cache."""
        role = self._turns[-1].role if self._turns else "system"
        self.add("user" if role == "assistant" else role, content)

    def add_thinking(self, text: str) -> None:
        if text:
            self._turn("assistant").thinking.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments or {}}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, content: Iterable[Content]) -> None:
        self._turns.append(_Turn("tool", list(content), call_id=call_id))

    def messages(self) -> list[Message]:
        return [_message(turn) for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def unsupported_type(field: str, kind: str | None, supported: str) -> ValidationError:
    return ValidationError(f"`{field}` of type `{kind!s:.60}` is not supported here: send {supported}")


def _message(turn: _Turn) -> Message:
    parts = _parts(turn)
    content: str | list[dict[str, Any]] | None = parts
    if all(part["type"] == "text" for part in parts):
        content = parts[0]["text"] if parts else (None if turn.calls else "")
    return {
        "role": turn.role,
        "content": content,
        "reasoning_content": "\n\n".join(turn.thinking) or None,
        "tool_calls": turn.calls or None,
        "tool_call_id": turn.call_id,
    }


def _parts(turn: _Turn) -> list[dict[str, Any]]:
    # The model wrote its own pieces of text as one.
    separator = "" if turn.role == "assistant" else "\n\n"
    parts: list[dict[str, Any]] = []
    for _, run in groupby(filter(None, turn.content), type):
        content = list(run)
        if texts := [each for each in content if isinstance(each, str)]:
            parts.append({"type": "text", "text": separator.join(texts)})
        images = (each for each in content if isinstance(each, ImageLink))
        parts += ({"type": "image_url", "image_url": {"url": image.url}} for image in images)
    return parts
