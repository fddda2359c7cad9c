"""What a record gives the model to read. Each field that bears on it is used, or refused by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tgi_server.frontend.data_files.messages import Message, other_parts, read_messages, text_of
from tgi_server.frontend.data_files.record import as_flag, as_text, decoded, either, is_empty, read_fields
from tgi_server.frontend.data_files.tools import read_tools
from tgi_server.protocol.errors import ValidationError

_CHAT_FIELDS = ("messages", "conversations", "conversation")
# Each of these is a whole prompt.
_WHOLE_FIELDS = ("prompt", "inputs")
# These are joined, in this order.
QUESTION_FIELDS = ("instruction", "question", "query", "problem", "input")
_CONTEXT_FIELDS = ("context", "contexts", "article", "passage")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_TOOL_FIELDS = ("tools", "functions")
_MEDIA_FIELDS = ("image", "images", "image_url", "video", "videos", "audio", "audios", "multi_modal_data")
# No one way to show these to a model is the usual one.
_UNPLACED_FIELDS = ("choices", "options", "documents", "instructions")

PROMPT_FIELDS = (*_WHOLE_FIELDS, "text", *QUESTION_FIELDS, *_CHAT_FIELDS)
# Those that make a prompt or change it.
INPUT_FIELDS = (
    *(*PROMPT_FIELDS, *_CONTEXT_FIELDS, *_SYSTEM_FIELDS, *_TOOL_FIELDS),
    *("history", *_MEDIA_FIELDS, "documents"),
)


class RecordPrompt(NamedTuple):
    messages: list[Message]  # empty if the record's prompt is
    tools: list[dict[str, Any]]
    text: str | None  # if the record has no conversation, system prompt, history or tools
    field: str  # where the conversation or the question came from
    used: frozenset[str]  # all the fields that went into it

    @property
    def is_conversation(self) -> bool:
        """Tells a list of messages from a question, with or without a history."""
        return self.field in _CHAT_FIELDS

    @property
    def is_empty(self) -> bool:
        has_text = any(text_of(each).strip() or each.get("tool_calls") for each in self.messages)
        return not (has_text or other_parts(self.messages))


def fields_of(value: Any) -> dict[str, Any]:
    """A bare string is a record's text, and a bare list is its messages."""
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
    tools = [tool for name in tool_fields for tool in read_tools(decoded(fields[name], name) or [], name)]
    sources = _sources(fields)
    if not sources:
        return RecordPrompt([], tools, "", "", frozenset())
    field, text = sources[0], None
    if field in _CHAT_FIELDS or isinstance(fields[field], list):
        messages = read_messages(fields[field], field, tools)
    else:
        text = "\n\n".join(dict.fromkeys(_text(fields[name], name) for name in sources))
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


def _sources(fields: Mapping[str, Any]) -> list[str]:
    """Returns the one field that holds the conversation or the prompt, or the fields to join."""
    lists = [name for name in PROMPT_FIELDS if name in fields and _is_messages(fields[name], name)]
    whole = [name for name in _WHOLE_FIELDS if name in fields]
    parts = [name for name in QUESTION_FIELDS if name in fields]
    if lists:
        return [next((name for name in lists if name in _CHAT_FIELDS), lists[0])]
    if parts and not whole:
        return [*parts, *(name for name in _CONTEXT_FIELDS if name in fields)]
    return whole[:1] or ["text"] * ("text" in fields)


def _is_messages(value: Any, name: str) -> bool:
    return name in _CHAT_FIELDS or (isinstance(value, list) and isinstance(value[0], dict))


def _text(value: Any, name: str) -> str:
    if name in _CONTEXT_FIELDS and isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    return as_text(value, name, allow_json=name in ("input", *_CONTEXT_FIELDS))


def _with_system(messages: list[Message], system: str, name: str) -> list[Message]:
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if text_of(messages[0]).strip() != system.strip():
        raise ValidationError(f'it has "{name}" and another system prompt: keep one')
    return messages


def _refuse_unused(fields: Mapping[str, Any], prompt: RecordPrompt) -> None:
    """Datasets often repeat a prompt in a second form. Such a field adds nothing, and may be left out."""
    texts = list(filter(None, (text_of(message).strip() for message in prompt.messages)))
    is_question = prompt.field in QUESTION_FIELDS
    for name in (name for name in fields if name not in prompt.used):
        if name in _MEDIA_FIELDS:
            if not other_parts(prompt.messages) and fields[name] != "[]":
                raise ValidationError(f'"{name}" is not supported as a field of a record: remove it')
        elif name in _UNPLACED_FIELDS:
            if (is_question or name not in ("choices", "options")) and not _repeats(fields, name, texts):
                raise ValidationError(f'"{name}" is not supported: write it into "{prompt.field}"')
        elif name in (*PROMPT_FIELDS, *_CONTEXT_FIELDS) and not _repeats(fields, name, texts):
            raise ValidationError(
                f'it has both "{prompt.field}" and "{name}": remove or rename one. '
                'To have two texts joined, name them "instruction" and "input"'
            )


def _repeats(fields: Mapping[str, Any], name: str, texts: list[str]) -> bool:
    value = fields[name]
    if name in PROMPT_FIELDS and _is_messages(value, name):
        return set(texts) >= {text_of(each).strip() for each in read_messages(value, name, [])} - {""}
    whole = "\n".join(texts)
    pieces = value if isinstance(value, list) else [value]
    if all(as_text(each, name, allow_json=True).strip() in whole for each in pieces):
        return True
    # A prompt that was written out under some template holds each paragraph, but not their joints.
    is_written_out = name in (*_WHOLE_FIELDS, "text") and isinstance(value, str)
    return is_written_out and all(part.strip() in value for text in texts for part in text.split("\n\n"))


def require_prompt(fields: Mapping[str, Any], prompt: RecordPrompt) -> None:
    if prompt.is_empty:
        if name := prompt.field or next((name for name in PROMPT_FIELDS if name in fields), None):
            raise ValidationError(f'its "{name}" is empty')
        raise ValidationError(f"its prompt is empty or missing: give {either(PROMPT_FIELDS)}")


def template_variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    variables = decoded(fields.get("chat_template_kwargs") or None, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise ValidationError('"chat_template_kwargs" must be an object')
    if not is_empty(thinking := fields.get("enable_thinking")):
        if as_flag(thinking) is None:
            raise ValidationError('"enable_thinking" must be true or false')
        variables = {"enable_thinking": as_flag(thinking)} | variables
    return {name: value for name, value in variables.items() if value is not None}
