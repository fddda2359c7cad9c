"""Reads the forms in which a program gives its prompts, conversations and images."""

import io
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.pixels import to_upright_rgb


def listed_prompts(value: Any) -> list[Any]:
    """Returns a list of prompts, from either one prompt or several."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        return [value]
    entries = value.tolist() if hasattr(value, "tolist") else list(value)
    return [entries] if entries and isinstance(entries[0], numbers.Integral) else entries


def read_prompt(value: Any) -> Prompt:
    if isinstance(value, Mapping) and set(value) in ({"prompt"}, {"prompt_token_ids"}):
        [value] = value.values()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and all(isinstance(each, numbers.Integral) for each in value):
        return [int(each) for each in value]
    raise ValidationError("a prompt must be text or a list of token ids; messages go to `chat`")


def listed_chats(value: Any) -> list[Any]:
    """Returns a list of conversations, from either one conversation or several."""
    entries = [value] if isinstance(value, str | Mapping) else list(value)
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
    return {"type": "image_url", "image_url": {"url": _image_source(part)}}


def _image_source(part: Mapping[str, Any]) -> str | bytes:
    """Returns the URL or the file of a chat's image part.

    Text is a URL, and guarded as one, since it may come from a data set. A Path is the program's own.
    """
    source = next((part[key] for key in (part["type"], "url", "path") if key in part), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    try:
        if isinstance(source, PIL.Image.Image):
            # Its `info` could make the reader turn it again.
            (image := to_upright_rgb(source)).info.clear()
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        if isinstance(source, os.PathLike):
            return Path(source).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise ValidationError(f"an image cannot be read: {error}") from None
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        return source
    raise ValidationError("an image must be a URL, a Path, a file's bytes or a PIL image")
