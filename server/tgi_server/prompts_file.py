"""A user's file of prompts: one to a line, as JSON lines, or as a JSON list."""

import codecs
import json
from pathlib import Path
from typing import Any

from tgi_protocol.errors import ConfigError

# Text, or a conversation for the chat template.
Prompt = str | list[dict[str, Any]]

_TEXT_KEYS = ("inputs", "prompt", "text")


def read_prompts(path: Path) -> list[Prompt]:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        prompts = _parse(content.decode("utf-16" if is_utf16 else "utf-8-sig"), path.suffix.lower())
    except OSError as error:
        raise ConfigError(f"--prompts {path} cannot be read ({error.strerror}): correct the path.") from None
    except UnicodeError:
        raise ConfigError(f"--prompts {path} is not text in UTF-8: save it so.") from None
    except ValueError as error:
        raise ConfigError(f"--prompts {path} cannot be used: {error}.") from None
    if not (prompts := [prompt for prompt in prompts if not isinstance(prompt, str) or prompt.strip()]):
        raise ConfigError(f"--prompts {path} is empty: give one prompt on each line.")
    return prompts


def _parse(text: str, suffix: str) -> list[Prompt]:
    if suffix == ".json":
        entries = _decode(text, "it")
        if not isinstance(entries, list):
            raise ValueError("a .json file must hold a list of prompts")
        return [_prompt(entry, f"entry {number}") for number, entry in enumerate(entries, 1)]
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if suffix not in (".jsonl", ".ndjson"):
        return list(lines)
    named = ((line, f"line {number}") for number, line in enumerate(lines, 1) if line.strip())
    return [_prompt(_decode(line, where), where) for line, where in named]


def _decode(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON ({error})") from None


def _prompt(entry: Any, where: str) -> Prompt:
    if isinstance(entry, str):
        return entry
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    messages = fields.get("messages")
    if messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        return messages
    for key in _TEXT_KEYS:
        if isinstance(text := fields.get(key), str):
            return text
    raise ValueError(f'{where} must be a string, or have "inputs", "prompt", "text" or "messages"')
