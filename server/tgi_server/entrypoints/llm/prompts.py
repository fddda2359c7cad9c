"""Reads the forms in which a program gives its prompts, conversations and images."""

import io
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import PIL.Image

from tgi_server.entrypoints.http.openai import conversation
from tgi_server.entrypoints.http.openai.schema import ChatRequest
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.data_files.tools import read_calls
from tgi_server.frontend.image_fetcher import MarkedPrompt
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.pixels import to_upright_rgb

_IMAGE_PARTS = ("image", "image_url", "image_pil")
# The last only names images for vLLM's cache. Here their content does that.
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids")


class TextPrompt(TypedDict, total=False):
    """A text, which has the model's image token in place of each of `multi_modal_data["image"]`."""

    prompt: str
    multi_modal_data: Mapping[str, Any] | None


class TokensPrompt(TypedDict):
    """A prompt that is already tokenized."""

    prompt_token_ids: list[int]


def listed_prompts(value: Any) -> list[Any]:
    """Returns a list of prompts, from either one prompt or several."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        return [value]
    entries = value.tolist() if hasattr(value, "tolist") else list(value)
    return [entries] if entries and isinstance(entries[0], numbers.Integral) else entries


def read_prompt(value: Any) -> Prompt | MarkedPrompt:
    if not isinstance(value, Mapping) or value.keys().isdisjoint(_PROMPT_KEYS):
        return read_text_or_ids(value)
    _refuse_other_keys(value, _PROMPT_KEYS, "a prompt")
    ids = value.get("prompt_token_ids")
    prompt = read_text_or_ids(value.get("prompt") if ids is None else ids)
    if not isinstance(media := value.get("multi_modal_data") or {}, Mapping):
        raise ValidationError('`multi_modal_data` must be a dict, as in {"image": image}')
    _refuse_other_keys(media, ("image",), "`multi_modal_data`")
    if _is_unset(images := media.get("image")):
        return prompt
    if not isinstance(prompt, str):
        raise ValidationError("`multi_modal_data` needs the text in `prompt`: leave out `prompt_token_ids`")
    listed = images if isinstance(images, list | tuple) else [images]
    return MarkedPrompt(prompt, list(map(_image_source, listed)))


def _refuse_other_keys(fields: Mapping[str, Any], known: tuple[str, ...], owner: str) -> None:
    for name, value in fields.items():
        if name not in known and not _is_unset(value):
            raise ValidationError(f"`{name}` is not supported in {owner}: leave it out")


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping | list | tuple) and not value)


def read_text_or_ids(value: Any) -> Prompt:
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


def read_messages(messages: Any) -> list[dict[str, Any]]:
    for message in messages:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValidationError("each message must be a dict with a `role` and a `content`")
    return list(map(_message, messages))


def read_chat_settings(fields: Mapping[str, Any]) -> Chat:
    """Returns a chat with no messages, for the fields of /v1/chat/completions that shape a prompt."""
    try:
        return conversation.read_chat(msgspec.convert({**fields, "messages": []}, ChatRequest))
    except msgspec.ValidationError as error:
        raise ValidationError(str(error).replace("`$.", "`")) from None


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = {"tool_calls": read_calls(raw, "tool_calls")} if (raw := message.get("tool_calls")) else {}
    return {**message, "content": _content(message), **calls}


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
    if kind not in _IMAGE_PARTS:
        raise ValidationError("a part must have the `type` text, image or image_url, and a key of that name")
    source = next((part[key] for key in (kind, "url", "path") if key in part), None)
    url = _image_source(source.get("url") if isinstance(source, Mapping) else source)
    return {"type": "image_url", "image_url": {"url": url}}


def _image_source(source: Any) -> str | bytes:
    """Returns an image's URL or its file.

    Text is a URL, and guarded as one, since it may come from a data set. A Path is the program's own.
    """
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
