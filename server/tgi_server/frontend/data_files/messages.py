"""Conversations, from the forms that datasets use to OpenAI's messages."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from tgi_server.frontend.data_files.record import (
    as_text,
    decoded,
    is_empty,
    objects_in,
    read_fields,
    without_nulls,
)
from tgi_server.frontend.data_files.tools import drop_filled_arguments, link_results, read_calls
from tgi_server.protocol.errors import ValidationError

Message = dict[str, Any]

# OpenAI's, ms-swift's, axolotl's and LLaMA-Factory's names for whether a turn is learned.
WEIGHT_FIELDS = ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "loss_mask")

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
# LLaMA-Factory and ms-swift write a call as a turn of its own, with JSON as its content.
_CALL_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(given: Any, name: str, tools: list[dict[str, Any]]) -> list[Message]:
    """Fields of a message that are not known here are kept, for the chat template."""
    turns = list(_turns(given, name))
    messages: list[Message] = []
    for turn in turns:
        message, is_call_turn = _message(read_fields(turn))
        if is_call_turn and messages and messages[-1]["role"] == "assistant":
            _add_calls(messages[-1], message)
        else:
            messages.append(message)
    link_results(messages)
    # Only an export that gives all messages the same keys writes this on a turn that is not the assistant's.
    if any(turn.get("tool_calls", ()) is None and turn.get("role") == "user" for turn in turns):
        drop_filled_arguments(messages, tools)
    return messages


def text_of(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def other_parts(messages: list[Message]) -> list[str]:
    """Returns the types of the parts that are not text, such as `image_url`."""
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [str(part.get("type")) for content in contents for part in content if part.get("type") != "text"]


def require_known_roles(messages: list[Message]) -> None:
    for role in (message["role"] for message in messages):
        if role not in _KNOWN_ROLES:
            raise ValidationError(f'a "role" must be one of {", ".join(_KNOWN_ROLES)}. Given: {role!r:.40}')


def _turns(given: Any, name: str) -> Iterator[dict[str, Any]]:
    """An exchange may be a pair of texts, as in "history", or an object with a key for each role."""
    entries = decoded(given, name)
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, list) and len(entry) == 2:
            yield {"role": "user", "content": entry[0]}
            yield {"role": "assistant", "content": entry[1]}
            continue
        if not (isinstance(entry, dict) or (isinstance(entry, str) and entry.lstrip().startswith("{"))):
            raise ValidationError(f'"{name}" must be a list of messages, or of [question, answer] pairs')
        for turn in objects_in(entry, name):
            fields = read_fields(turn)
            by_role = {_ROLES.get(key, key): value for key, value in fields.items()}
            if len(by_role) == len(fields) and by_role and by_role.keys() <= {"system", "user", "assistant"}:
                order = (role for role in ("system", "user", "assistant") if role in by_role)
                yield from ({"role": role, "content": by_role[role]} for role in order)
            else:
                yield turn


def _message(fields: dict[str, Any]) -> tuple[Message, bool]:
    """Also tells whether the turn was a call alone, which belongs to an assistant's turn just before it."""
    role, content = _take(fields, _ROLE_KEYS), _take(fields, _CONTENT_KEYS)
    if not isinstance(role, str):
        raise ValidationError('each message needs a "role" (or "from")')
    role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
    content = fields.pop("text", None) if content is None else content
    calls = [
        call
        for key in ("tool_calls", "function_call")
        if not is_empty(given := fields.pop(key, None))
        for call in read_calls(given, key)
    ]
    if is_call_turn := role in _CALL_ROLES:
        calls += read_calls(content, role) if content or not calls else []
        role, content = "assistant", None
    role = _ROLES.get(role, role)
    if calls and role != "assistant":
        raise ValidationError('only a message of the assistant can have "tool_calls"')
    if content is not None or not calls:
        content = _content(content, role)
    message = {"role": role, "content": content, **fields}
    return (message | {"tool_calls": calls} if calls else message), is_call_turn


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the keys, which are names for one thing, and returns its value."""
    given = {key: fields.pop(key) for key in keys if key in fields}
    first, *others = [key for key, value in given.items() if not is_empty(value)] or [next(iter(given), "")]
    if differing := next((key for key in others if given[key] != given[first]), None):
        raise ValidationError(f'a message has both "{first}" and "{differing}": keep one')
    return given.get(first)


def _content(content: Any, role: str) -> str | list[dict[str, Any]]:
    is_objects = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_objects and (role != "tool" or (content and all(map(_is_text_part, content)))):
        return [_part(without_nulls(part)) for part in content]
    return as_text(content, "content", allow_json=role == "tool" or isinstance(content, dict))


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _TEXT_PARTS


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if _is_text_part(part) or part.keys() == {"text"}:
        return {"type": "text", "text": as_text(part.get("text", part.get("value")), "text")}
    return {key: value for key, value in part.items() if key != "text"}


def _add_calls(message: Message, call_turn: Message) -> None:
    for key in WEIGHT_FIELDS:
        if message.get(key, True) != call_turn.get(key, True):
            raise ValidationError(f'a call and the turn before it are one turn, and need the same "{key}"')
    calls = message.get("tool_calls", [])
    calls += call_turn["tool_calls"]
    message.update(call_turn | message, tool_calls=calls)
