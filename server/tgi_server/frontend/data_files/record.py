"""One record of a data file, and helpers that read its values."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tgi_server.protocol.errors import ValidationError

_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Record(NamedTuple):
    """A JSON value, a table row as a dict, or a line of plain text, with its location in the file."""

    line: int  # the line on which it starts
    value: Any
    source: str  # its text, with which a resumed batch detects a changed record
    entry: int | None = None  # its position, if the file is one JSON list
    error: str | None = None  # why it could not be parsed

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.entry is None else f"entry {self.entry} (line {self.line})"

    def checked_value(self) -> Any:
        """Returns the value, or raises the record's parse error."""
        if self.error is not None:
            raise ValidationError(self.error)
        return self.value


def field_name(key: str) -> str:
    """Normalizes a key, so that `Max Tokens` and `max-tokens` both become `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def read_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that are not null, each under its `field_name`."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if not is_null(value) and fields.setdefault(name := field_name(key), value) != value:
            raise ValidationError(f'it has "{name:.60}" twice, with different values: keep one')
    return fields


def is_null(value: Any) -> bool:
    """Returns whether a value is missing: exports write null for that, and pandas writes NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Returns whether a value is null or an empty string, list or object. Zero and false are not empty."""
    return is_null(value) or value in ("", [], {})


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if not is_null(item)}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_text(value: Any, name: str, *, allow_json: bool = False) -> str:
    """Returns a string as it is, and a number or a boolean as JSON. Objects and lists need `allow_json`."""
    if isinstance(value, str):
        return value
    if is_null(value) or (isinstance(value, dict | list) and not allow_json):
        raise ValidationError(f'"{name}" must be text')
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ValidationError(f'"{name}" has NaN or infinity, and must be text') from None


def as_bool(value: Any) -> bool | None:
    """Reads 0, 1, false or true, as a number, a boolean or a string. Returns None for anything else."""
    return _BOOLEANS.get(str(value).strip().lower())


def decode_if_json(value: Any, name: str) -> Any:
    """Parses a string as JSON, which is how tables and Arrow exports store lists and objects."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValidationError(f'"{name}" is text that is not valid JSON') from None


def read_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Reads a list of objects, or a single one. The list and each object may be JSON text."""
    value = decode_if_json(value, name)
    entries = [decode_if_json(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in entries):
        raise ValidationError(f'"{name}" must be a list of objects')
    return entries


def list_alternatives(names: Iterable[str]) -> str:
    """Formats names for an error message, as in `"a", "b" or "c"`."""
    *others, last = (f'"{name}"' for name in names)
    return f"{', '.join(others)} or {last}" if others else last
