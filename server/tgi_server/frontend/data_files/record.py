"""One record of a data file, and the reading of its values."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tgi_server.protocol.errors import ValidationError

_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Record(NamedTuple):
    """A JSON value, a table's row as a dict, or a line of plain text."""

    line: int  # where it starts
    value: Any
    source: str  # its text, which tells whether it has changed
    entry: int | None = None  # its position, if the file is one JSON list
    error: str | None = None  # why it has no value

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.entry is None else f"entry {self.entry} (line {self.line})"

    def checked_value(self) -> Any:
        if self.error is not None:
            raise ValidationError(self.error)
        return self.value


def field_name(spelled: str) -> str:
    """Returns the one spelling of `Max Tokens`, `max-tokens` and `max_tokens`."""
    return re.sub(r"[\s-]+", "_", spelled.strip().lower())


def read_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that have a value, each under its `field_name`."""
    fields: dict[str, Any] = {}
    for spelled, value in given.items():
        if not is_null(value) and fields.setdefault(name := field_name(spelled), value) != value:
            raise ValidationError(f'it has "{name:.60}" twice, with different values: keep one')
    return fields


def is_null(value: Any) -> bool:
    """Exports fill the cells that a row lacks with null, and pandas fills them with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Unlike `not value`, this counts 0 and false as values."""
    return is_null(value) or value in ("", [], {})


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if not is_null(each)}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_text(value: Any, name: str, *, allow_json: bool = False) -> str:
    """A number or a boolean becomes its JSON text. With `allow_json`, so does an object or a list."""
    if isinstance(value, str):
        return value
    if is_null(value) or (isinstance(value, dict | list) and not allow_json):
        raise ValidationError(f'"{name}" must be text')
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ValidationError(f'"{name}" has NaN or infinity, and must be text') from None


def as_flag(value: Any) -> bool | None:
    """Reads 0, 1, false or true, however it is typed. Anything else gives None."""
    return _FLAGS.get(str(value).strip().lower())


def decoded(value: Any, name: str) -> Any:
    """Tables and Arrow exports store a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValidationError(f'"{name}" is text that is not valid JSON') from None


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    """Reads a list of objects, or a lone one. The list and each object may be JSON text."""
    value = decoded(value, name)
    entries = [decoded(each, name) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in entries):
        raise ValidationError(f'"{name}" must be a list of objects')
    return entries


def either(names: Iterable[str]) -> str:
    *others, last = (f'"{name}"' for name in names)
    return f"{', '.join(others)} or {last}" if others else last
