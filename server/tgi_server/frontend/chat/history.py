"""Rewrites the earlier calls, results and thinking of a conversation in the form that a template renders."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from tgi_server.frontend.answers.formats import arguments_object
from tgi_server.frontend.answers.parser import PORTABLE_CALL_ID
from tgi_server.frontend.chat.template import NULL, Message, message_text

# Clients and templates differ in the name under which they keep an answer's thinking.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# What the `content` of a message with calls must be: any, present even if empty, or always null.
CallContent = Literal["any", "text", "null"]


class HistoryStyle(Struct, frozen=True, kw_only=True):
    """The form in which a template expects an earlier assistant message."""

    renders_calls: bool = True
    text_arguments: bool = False  # the arguments are a JSON string rather than an object
    needs_object: bool = False  # it fails on arguments that are no object
    call_content: CallContent = "any"
    portable_ids: bool = False  # it refuses a call id other than nine letters or digits
    single_calls: bool = False  # it refuses or drops a message's second call
    needs_reasoning: bool = False  # it refuses an answer without a field for thinking, even an empty one
    reasoning_as_part: bool = False  # thinking is a part of `content` rather than a field
    reasoning_excludes_text: bool = False  # it refuses a message with calls that has both

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        return list(map(self.adapt_message, _with_single_calls(messages) if self.single_calls else messages))

    def adapt_message(self, message: Message) -> Message:
        if self.portable_ids and "tool_call_id" in message:
            message = {**message, "tool_call_id": _portable_id(message["tool_call_id"])}
        if message.get("tool_calls") and self.renders_calls:
            message = {**message, "tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
            if self.call_content == "null":
                message = {**message, "content": NULL}
            elif self.call_content == "text" and not message.get("content"):
                message = {**message, "content": ""}
        return self._with_reasoning(message) if message["role"] == "assistant" else message

    def _adapt_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.text_arguments:
            arguments = arguments_text(arguments)
        elif self.needs_object:
            arguments = arguments_object(arguments)
        elif isinstance(arguments, str):
            # Clients also send back a truncated call, with the tool's error. Its arguments stay text.
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        call_id = {"id": _portable_id(call.get("id"))} if self.portable_ids else {}
        return {**call, **call_id, "function": {**call["function"], "arguments": arguments}}

    def _with_reasoning(self, message: Message) -> Message:
        if not (reasoning := message_reasoning(message)) and not self.needs_reasoning:
            return message
        if self.reasoning_as_part:
            parts = [
                {"type": "thinking", "thinking": reasoning},
                {"type": "text", "text": message_text(message)},
            ]
            return {**message, "content": parts}
        if self.reasoning_excludes_text and message.get("tool_calls") and message.get("content"):
            message, reasoning = {**message, "content": ""}, f"{reasoning}\n\n{message_text(message)}"
        return {**message, **dict.fromkeys(REASONING_FIELDS, reasoning)}


def message_reasoning(message: Message) -> str:
    return next(
        (text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text), ""
    )


def arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _portable_id(call_id: object) -> str:
    """Returns the id itself if it is portable, or else one that is derived from it."""
    text = str(call_id)
    return text if PORTABLE_CALL_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _with_single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, which its result follows."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        calls = message.get("tool_calls") or ()
        results = messages[position : position + len(calls)]
        if len(calls) < 2 or [each["role"] for each in results] != ["tool"] * len(calls):
            yield message
            continue
        position += len(calls)
        places = {call.get("id"): index for index, call in enumerate(calls)}
        results = sorted(results, key=lambda result: places.get(result.get("tool_call_id"), 0))
        for index, (call, result) in enumerate(zip(calls, results, strict=True)):
            yield {**({"role": "assistant"} if index else message), "tool_calls": [call]}
            yield result
