"""A user's file of prompts: one to a line, JSON Lines, a JSON list such as ShareGPT's, or CSV."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tgi_protocol.errors import ConfigError

# Text, or a conversation for the chat template.
Prompt = str | list[dict[str, Any]]

_TEXT_KEYS = ("inputs", "prompt", "text", "question", "instruction", "input")
PROMPT_KEYS = (*_TEXT_KEYS, "messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}
_ROWS_BEFORE_HEADER = 10


def read_text(path: Path, flag: str) -> str:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read ({error.strerror}): correct the path.") from None
    except UnicodeError:
        raise ConfigError(f"{flag} {path} is not text in UTF-8: save it so.") from None


def read_prompts(path: Path) -> list[Prompt]:
    try:
        prompts = _parse(read_text(path, "--prompts"), path.suffix.lower())
    except ValueError as error:
        raise ConfigError(f"--prompts {path} cannot be used: {error}.") from None
    if not (prompts := [prompt for prompt in prompts if not isinstance(prompt, str) or prompt.strip()]):
        raise ConfigError(f"--prompts {path} is empty: give one prompt on each line.")
    return prompts


def _parse(text: str, suffix: str) -> list[Prompt]:
    if suffix in (".csv", ".tsv"):
        return list(_column(text))
    # JSON Lines is often saved as .json, and a list as .jsonl.
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if is_json and (text.lstrip().startswith("[") or (suffix == ".json" and "}\n{" not in text)):
        entries = _decode(text, "it")
        if not isinstance(entries, list):
            raise ValueError("a .json file must hold a list of prompts")
        return [find_prompt(entry, f"entry {number}") for number, entry in enumerate(entries, 1)]
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    lines = text.split("\n")
    if not is_json:
        return list(lines)
    named = ((line, f"line {number}") for number, line in enumerate(lines, 1) if line.strip())
    return [find_prompt(_decode(line, where), where) for line, where in named]


def _column(text: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in ",;\t|":
        if header := _find_header(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)):
            break
    else:
        raise ValueError(f"it needs a header row, with a column named {_either(_TEXT_KEYS)}")
    index = next(header.index(key) for key in _TEXT_KEYS if key in header)
    # In a lone column, a comma and the space after it are the prompt's own.
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=len(header) > 1, strict=True)
    _find_header(rows)
    try:
        for row in rows:
            if len(header) == 1:  # so no delimiter can have been meant as one
                row = [delimiter.join(row)]
            if any(row[len(header) :]):
                raise csv.Error("it has more cells than the header")
            yield "".join(row[index : index + 1])
    except csv.Error as error:
        raise ValueError(f"line {rows.line_num} is not valid CSV ({error}); check its quotes") from None


def _find_header(rows: Iterator[list[str]]) -> list[str] | None:
    try:
        headers = ([cell.strip().lower() for cell in row] for row in islice(rows, _ROWS_BEFORE_HEADER))
        return next((header for header in headers if set(header) & set(_TEXT_KEYS)), None)
    except csv.Error:
        return None


def _either(names: tuple[str, ...]) -> str:
    return ", ".join(map(json.dumps, names[:-1])) + f' or "{names[-1]}"'


def _decode(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON ({error})") from None


def find_prompt(entry: Any, where: str) -> Prompt:
    prompt = _unchecked_prompt(entry, where)
    # Python reads both, and no server does.
    try:
        json.dumps(prompt, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError(f"{where} has a lone surrogate, NaN or infinity in its prompt") from None
    return prompt


def _unchecked_prompt(entry: Any, where: str) -> Prompt:
    if isinstance(entry, str):
        return entry
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    messages = fields.get("messages", fields.get("conversations"))
    if isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        return list(map(_message, messages)) or ""
    for key in _TEXT_KEYS:
        if isinstance(text := fields.get(key), str):
            return text
    raise ValueError(f"{where} must be a string, or have {_either(PROMPT_KEYS)}")


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" not in turn:
        return turn
    role = str(turn["from"]).lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": turn.get("value")}
