"""Converts conversations from the formats that datasets use to OpenAI's messages."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from tgi_server.frontend.chat.template import SYSTEM_ROLES
from tgi_server.frontend.data_files.record import (
    as_text,
    decode_if_json,
    is_empty,
    read_fields,
    read_objects,
    without_nulls,
)
from tgi_server.frontend.data_files.tools import assign_call_ids, drop_null_arguments, read_calls
from tgi_server.protocol.errors import ValidationError

Message = dict[str, Any]

# With these fields, OpenAI, ms-swift, axolotl and LLaMA-Factory say whether a turn is trained on.
WEIGHT_FIELDS = ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "loss_mask")

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_KNOWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
# LLaMA-Factory and ms-swift write a call as a turn of its own, with JSON as its content.
_CALL_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(raw: Any, name: str, tools: list[dict[str, Any]]) -> list[Message]:
    """Returns the messages in the field `name`. Their unknown keys are kept for the chat template."""
    turns = list(_read_turns(raw, name))
    messages: list[Message] = []
    for turn in turns:
        message, is_call_turn = _read_message(read_fields(turn))
        if is_call_turn and messages and messages[-1]["role"] == "assistant":
            _merge_call_turn(messages[-1], message)
        else:
            messages.append(message)
    assign_call_ids(messages)
    # Only an export that gives all messages the same keys writes this on a turn that is not the assistant's.
    if any(turn.get("tool_calls", ()) is None and turn.get("role") == "user" for turn in turns):
        drop_null_arguments(messages, tools)
    return messages


def non_text_part_types(messages: list[Message]) -> list[str]:
    """Returns the types of the parts that are not text, such as `image_url`."""
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [str(part.get("type")) for content in contents for part in content if part.get("type") != "text"]


def require_known_roles(messages: list[Message]) -> None:
    for role in (message["role"] for message in messages):
        if role not in _KNOWN_ROLES:
            raise ValidationError(f'a "role" must be one of {", ".join(_KNOWN_ROLES)}. Given: {role!r:.40}')


def _read_turns(raw: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yields each turn. A pair of texts, or an object with a key for each role, gives several turns."""
    entries = decode_if_json(raw, name)
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, list) and len(entry) == 2:
            yield {"role": "user", "content": entry[0]}
            yield {"role": "assistant", "content": entry[1]}
            continue
        if not (isinstance(entry, dict) or (isinstance(entry, str) and entry.lstrip().startswith("{"))):
            raise ValidationError(f'"{name}" must be a list of messages, or of [question, answer] pairs')
        for turn in read_objects(entry, name):
            fields = read_fields(turn)
            by_role = {_ROLE_ALIASES.get(key, key): value for key, value in fields.items()}
            if len(by_role) == len(fields) and by_role and by_role.keys() <= {"system", "user", "assistant"}:
                order = (role for role in ("system", "user", "assistant") if role in by_role)
                yield from ({"role": role, "content": by_role[role]} for role in order)
            else:
                yield turn


def _read_message(fields: dict[str, Any]) -> tuple[Message, bool]:
    """Returns the message, and whether it is a bare call that belongs to a preceding assistant message."""
    role, content = _pop_aliases(fields, _ROLE_KEYS), _pop_aliases(fields, _CONTENT_KEYS)
    if not isinstance(role, str):
        raise ValidationError('each message needs a "role" (or "from")')
    role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
    content = fields.pop("text", None) if content is None else content
    calls = [
        call
        for key in ("tool_calls", "function_call")
        if not is_empty(raw := fields.pop(key, None))
        for call in read_calls(raw, key)
    ]
    if is_call_turn := role in _CALL_ROLES:
        calls += read_calls(content, role) if content or not calls else []
        role, content = "assistant", None
    role = _ROLE_ALIASES.get(role, role)
    if calls and role != "assistant":
        raise ValidationError('only a message of the assistant can have "tool_calls"')
    if content is not None or not calls:
        content = _read_content(content, role)
    message = {"role": role, "content": content, **fields}
    return (message | {"tool_calls": calls} if calls else message), is_call_turn


def _pop_aliases(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the keys, which are aliases of one field, and returns that field's value."""
    values = {key: fields.pop(key) for key in keys if key in fields}
    first, *others = [key for key, value in values.items() if not is_empty(value)] or [next(iter(values), "")]
    if differing := next((key for key in others if values[key] != values[first]), None):
        raise ValidationError(f'a message has both "{first}" and "{differing}": keep one')
    return values.get(first)


def _read_content(content: Any, role: str) -> str | list[dict[str, Any]]:
    is_objects = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_objects and (role != "tool" or (content and all(map(_is_text_part, content)))):
        return [_read_part(without_nulls(part)) for part in content]
    return as_text(content, "content", allow_json=role == "tool" or isinstance(content, dict))


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _TEXT_PARTS


def _read_part(part: dict[str, Any]) -> dict[str, Any]:
    if _is_text_part(part) or part.keys() == {"text"}:
        return {"type": "text", "text": as_text(part.get("text", part.get("value")), "text")}
    return {key: value for key, value in part.items() if key != "text"}


def _merge_call_turn(message: Message, call_turn: Message) -> None:
    for key in WEIGHT_FIELDS:
        if message.get(key, True) != call_turn.get(key, True):
            raise ValidationError(f'a call and the turn before it are one turn, and need the same "{key}"')
    calls = message.get("tool_calls", [])
    calls += call_turn["tool_calls"]
    message.update(call_turn | message, tool_calls=calls)
