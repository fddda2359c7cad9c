"""The forms in which a program gives its prompts."""

import numbers
from collections.abc import Mapping
from typing import Any

from tgi_server.entrypoints.llm.images import image_source
from tgi_server.frontend.chat.prompt import Chat
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError


def listed_prompts(given: Any) -> list[Any]:
    """One prompt, or several."""
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        return [given]
    entries = given.tolist() if hasattr(given, "tolist") else list(given)
    return [entries] if entries and isinstance(entries[0], numbers.Integral) else entries


def read_prompt(given: Any) -> Prompt:
    if isinstance(given, Mapping) and set(given) in ({"prompt"}, {"prompt_token_ids"}):
        [given] = given.values()
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return given
    if isinstance(given, list | tuple) and all(isinstance(each, numbers.Integral) for each in given):
        return [int(each) for each in given]
    raise ValidationError("a prompt must be text or a list of token ids; messages go to `chat`")


def listed_chats(given: Any) -> list[Any]:
    """One conversation, or several."""
    entries = [given] if isinstance(given, str | Mapping) else list(given)
    return entries if all(isinstance(each, list | tuple) for each in entries) else [entries]


def read_chat(messages: Any) -> Chat:
    for message in messages:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValidationError("each message must be a dict with a `role` and a `content`")
    return Chat([{**message, "content": _content(message)} for message in messages])


def _content(message: Mapping[str, Any]) -> Any:
    content = message.get("content")
    if isinstance(content, list | tuple):
        return list(map(_part, content))
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return content
    raise ValidationError("a message's `content` must be text, or a list of parts")


def _part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part
    if kind not in ("image", "image_url"):
        raise ValidationError("a part must have the `type` text, image or image_url, and a key of that name")
    return {"type": "image_url", "image_url": {"url": image_source(part)}}
