"""Reads the lines of a batch's input: each one's prompt, its settings, and the fields that are copied."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tgi_server.entrypoints.batch.line_settings import SETTING_NAMES
from tgi_server.entrypoints.llm.prompts import read_messages, read_text_or_ids
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.data_files.files import read_file
from tgi_server.frontend.data_files.prompt import (
    INPUT_FIELDS,
    read_prompt,
    read_template_kwargs,
    record_fields,
    require_prompt,
)
from tgi_server.frontend.data_files.record import Record, decode_if_json, field_name, is_empty
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ConfigError, ValidationError

_IDS = "prompt_token_ids"
# Where the requests of OpenAI's batch files, TGI, vLLM and OpenAI's client keep their fields.
_WRAPPERS = ("body", "parameters", "sampling_params", "extra_body")
# Text in any other setting may stand for a number, a boolean or JSON.
_TEXT_SETTINGS = (
    *("stop", "regex", "guided_regex", "guideline", "tool_prompt"),
    *("adapter_id", "model", "cache_salt"),
)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


class BatchLine(NamedTuple):
    prompt: Prompt
    settings: dict[str, Any]
    used: frozenset[str]  # the fields that made the prompt


def read_input(path: Path) -> dict[int, Record]:
    """Returns the records by the line where each starts, or by their position in a JSON list."""
    records: dict[int, Record] = {}
    for record in read_file(path, "--input"):
        if (earlier := records.setdefault(number := record.entry or record.line, record)) is not record:
            error = "it holds more than one JSON value: give each a line of its own"
            records[number] = earlier._replace(value=None, error=error)
    if not records:
        raise ConfigError(f"--input {path} is empty: give one prompt on each line.")
    return records


def read_line(record: Record) -> BatchLine:
    fields = record_fields(_flatten(record.checked_value()))
    found = read_prompt(fields)
    settings = _settings(fields, found.tools)
    if not is_empty(fields.get(_IDS)):
        # vLLM writes the text beside its ids.
        if beside := sorted((found.used or fields.keys() & INPUT_FIELDS) - {"prompt"}):
            raise ValidationError(f'it has both "{_IDS}" and "{beside[0]}": remove or rename one')
        ids = decode_if_json(fields[_IDS], _IDS)
        return BatchLine(
            read_text_or_ids(list(map(_int_if_whole, ids)) if isinstance(ids, list) else ids),
            settings,
            frozenset({_IDS}),
        )
    if found.text:
        return BatchLine(found.text, settings, found.used)
    require_prompt(fields, found)
    return BatchLine(Chat(read_messages(found.messages)), settings, found.used)


def other_fields(record: Record, used: frozenset[str]) -> dict[str, Any]:
    """Returns the fields that are neither settings nor among those `used` for the prompt."""
    fields = _flatten(record.value, strict=False) if isinstance(record.value, dict) else {}
    known = used | SETTING_NAMES | {"enable_thinking"}
    others = {
        name: value
        for name, value in fields.items()
        if field_name(name) not in known
        and not (is_empty(value) and field_name(name) in (*INPUT_FIELDS, _IDS))
    }
    # pandas writes NaN, which no JSON reader need accept.
    return json.loads(json.dumps(others), parse_constant=lambda _: None)


def _flatten(value: Any, *, strict: bool = True) -> Any:
    if not isinstance(value, dict):
        return value
    flat: dict[str, Any] = {}
    for name, item in value.items():
        is_wrapper = field_name(name) in _WRAPPERS and isinstance(item, dict)
        for key, each in _flatten(item, strict=strict).items() if is_wrapper else [(name, item)]:
            if flat.get(key) is None:
                flat[key] = each
            elif strict and each is not None and each != flat[key]:
                raise ValidationError(f'it has "{key:.60}" twice, with different values: keep one')
    return flat


def _settings(fields: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    typed = {
        name: _parse_setting(name, fields[name])
        for name in fields
        if name in SETTING_NAMES or name == "model"
    }
    typed["chat_template_kwargs"] = read_template_kwargs(fields) or None
    typed |= {"tools": tools or None, "functions": None}
    return {name: value for name, value in typed.items() if value is not None}


def _parse_setting(name: str, value: Any) -> Any:
    """Returns a setting in its own type: a CSV file has only text, and an export may write 5 as 5.0."""
    if not isinstance(value, str):
        return _int_if_whole(value)
    if not value:
        return None
    text = value.strip()
    if name in _TEXT_SETTINGS and not (name == "stop" and text.startswith('["')):
        return value
    if _THOUSANDS.fullmatch(text) and name.endswith("tokens"):
        raise ValidationError(f'"{name}" is {text}: write it without a thousands separator')
    if text.lower() in ("true", "false"):
        text = text.lower()
    try:
        return _int_if_whole(json.loads(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text))
    except (ValueError, RecursionError):
        return text  # if it is not meant as text, the setting's own check names it


def _int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
