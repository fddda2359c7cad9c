"""Builds the prompt from a record's fields. Each field that affects it is used, or refused by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tgi_server.frontend.chat.template import SYSTEM_ROLES, message_text
from tgi_server.frontend.data_files.messages import Message, non_text_part_types, read_messages
from tgi_server.frontend.data_files.record import (
    as_bool,
    as_text,
    decode_if_json,
    is_empty,
    list_alternatives,
    read_fields,
)
from tgi_server.frontend.data_files.tools import read_tools
from tgi_server.protocol.errors import ValidationError

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_FULL_PROMPT_FIELDS = ("prompt", "inputs")
# These are joined, in this order.
QUESTION_FIELDS = ("instruction", "question", "query", "problem", "input")
_CONTEXT_FIELDS = ("context", "contexts", "article", "passage")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_TOOL_FIELDS = ("tools", "functions")
_MEDIA_FIELDS = ("image", "images", "image_url", "video", "videos", "audio", "audios", "multi_modal_data")
# There is no standard way to put these into a prompt.
_UNSUPPORTED_FIELDS = ("choices", "options", "documents", "instructions")

PROMPT_FIELDS = (*_FULL_PROMPT_FIELDS, "text", *QUESTION_FIELDS, *_CHAT_FIELDS)
# These are all the fields that make a prompt or change it.
INPUT_FIELDS = (
    *(*PROMPT_FIELDS, *_CONTEXT_FIELDS, *_SYSTEM_FIELDS, *_TOOL_FIELDS),
    *("history", *_MEDIA_FIELDS, "documents"),
)


class RecordPrompt(NamedTuple):
    """The prompt of one record, as messages and, where possible, as plain text."""

    messages: list[Message]  # empty if the record has no prompt
    tools: list[dict[str, Any]]
    text: str | None  # None if the record has a conversation, a system prompt, a history or tools
    field: str  # the field that held the conversation or the question
    used: frozenset[str]  # all the fields that went into it

    @property
    def is_conversation(self) -> bool:
        """Returns whether the record held a list of messages, rather than a question and any history."""
        return self.field in _CHAT_FIELDS

    @property
    def is_empty(self) -> bool:
        has_text = any(message_text(each).strip() or each.get("tool_calls") for each in self.messages)
        return not (has_text or non_text_part_types(self.messages))


def record_fields(value: Any) -> dict[str, Any]:
    """Returns a record's fields. A bare string is its "text", and a bare list is its "messages"."""
    if isinstance(value, dict):
        return read_fields(value)
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    raise ValidationError("a record must be an object, a string or a list of messages")


def read_prompt(fields: Mapping[str, Any]) -> RecordPrompt:
    try:
        return _read_prompt({name: value for name, value in fields.items() if not is_empty(value)})
    except RecursionError:
        raise ValidationError("it is nested too deeply") from None


def _read_prompt(fields: dict[str, Any]) -> RecordPrompt:
    tool_fields = [name for name in _TOOL_FIELDS if name in fields]
    tools = [
        tool for name in tool_fields for tool in read_tools(decode_if_json(fields[name], name) or [], name)
    ]
    sources = _source_fields(fields)
    if not sources:
        return RecordPrompt([], tools, "", "", frozenset())
    field, text = sources[0], None
    if field in _CHAT_FIELDS or isinstance(fields[field], list):
        messages = read_messages(fields[field], field, tools)
    else:
        text = "\n\n".join(dict.fromkeys(_read_text(fields[name], name) for name in sources))
        messages = [{"role": "user", "content": text}]
    history = read_messages(fields["history"], "history", tools) if "history" in fields else []
    system_fields = [name for name in _SYSTEM_FIELDS if name in fields]
    messages = history + messages
    for name in system_fields:
        messages = _with_system(messages, as_text(fields[name], name), name)
    used = frozenset((*sources, *system_fields, *tool_fields, *fields.keys() & {"history"}))
    prompt = RecordPrompt(messages, tools, None if tools or len(messages) > 1 else text, field, used)
    _refuse_unused(fields, prompt)
    return prompt


def _source_fields(fields: Mapping[str, Any]) -> list[str]:
    """Returns the one field that holds the conversation or the prompt, or the fields to join."""
    lists = [name for name in PROMPT_FIELDS if name in fields and _is_messages(fields[name], name)]
    whole = [name for name in _FULL_PROMPT_FIELDS if name in fields]
    parts = [name for name in QUESTION_FIELDS if name in fields]
    if lists:
        return [next((name for name in lists if name in _CHAT_FIELDS), lists[0])]
    if parts and not whole:
        return [*parts, *(name for name in _CONTEXT_FIELDS if name in fields)]
    return whole[:1] or ["text"] * ("text" in fields)


def _is_messages(value: Any, name: str) -> bool:
    return name in _CHAT_FIELDS or (isinstance(value, list) and isinstance(value[0], dict))


def _read_text(value: Any, name: str) -> str:
    if name in _CONTEXT_FIELDS and isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    return as_text(value, name, allow_json=name in ("input", *_CONTEXT_FIELDS))


def _with_system(messages: list[Message], system: str, name: str) -> list[Message]:
    if not messages or messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": system}, *messages]
    if message_text(messages[0]).strip() != system.strip():
        raise ValidationError(f'it has "{name}" and another system prompt: keep one')
    return messages


def _refuse_unused(fields: Mapping[str, Any], prompt: RecordPrompt) -> None:
    """Refuses any input field that the prompt left out, unless it only repeats the prompt's content."""
    texts = list(filter(None, (message_text(message).strip() for message in prompt.messages)))
    is_question = prompt.field in QUESTION_FIELDS
    for name in (name for name in fields if name not in prompt.used):
        if name in _MEDIA_FIELDS:
            if not non_text_part_types(prompt.messages) and fields[name] != "[]":
                raise ValidationError(f'"{name}" is not supported as a field of a record: remove it')
        elif name in _UNSUPPORTED_FIELDS:
            if (is_question or name not in ("choices", "options")) and not _is_redundant(fields, name, texts):
                raise ValidationError(f'"{name}" is not supported: write it into "{prompt.field}"')
        elif name in (*PROMPT_FIELDS, *_CONTEXT_FIELDS) and not _is_redundant(fields, name, texts):
            raise ValidationError(
                f'it has both "{prompt.field}" and "{name}": remove or rename one. '
                'To have two texts joined, name them "instruction" and "input"'
            )


def _is_redundant(fields: Mapping[str, Any], name: str, texts: list[str]) -> bool:
    """Returns whether the field repeats the prompt's `texts` in another form, as datasets often do."""
    value = fields[name]
    if name in PROMPT_FIELDS and _is_messages(value, name):
        return set(texts) >= {message_text(each).strip() for each in read_messages(value, name, [])} - {""}
    whole = "\n".join(texts)
    pieces = value if isinstance(value, list) else [value]
    if all(as_text(each, name, allow_json=True).strip() in whole for each in pieces):
        return True
    # A prompt that some template has rendered holds each paragraph, but with other text between them.
    is_rendered = name in (*_FULL_PROMPT_FIELDS, "text") and isinstance(value, str)
    return is_rendered and all(part.strip() in value for text in texts for part in text.split("\n\n"))


def require_prompt(fields: Mapping[str, Any], prompt: RecordPrompt) -> None:
    if prompt.is_empty:
        if name := prompt.field or next((name for name in PROMPT_FIELDS if name in fields), None):
            raise ValidationError(f'its "{name}" is empty')
        raise ValidationError(f"its prompt is empty or missing: give {list_alternatives(PROMPT_FIELDS)}")


def read_template_kwargs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record's "chat_template_kwargs", including its "enable_thinking"."""
    variables = decode_if_json(fields.get("chat_template_kwargs") or None, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise ValidationError('"chat_template_kwargs" must be an object')
    if not is_empty(thinking := fields.get("enable_thinking")):
        if as_bool(thinking) is None:
            raise ValidationError('"enable_thinking" must be true or false')
        variables = {"enable_thinking": as_bool(thinking)} | variables
    return {name: value for name, value in variables.items() if value is not None}
