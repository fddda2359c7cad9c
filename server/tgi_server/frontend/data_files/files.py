"""Detects a data file's encoding and format, and splits it into records."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from tgi_server.frontend.data_files.record import Record
from tgi_server.frontend.data_files.tables import read_table, starts_with_tab_header
from tgi_server.protocol.errors import ConfigError, ValidationError

logger = logging.getLogger(__name__)

# These are tried in order, because statistical detection misreads short Western text.
_ENCODINGS_WITHOUT_BOM = ["utf-8", "windows-1252"]
# Western text has neither UTF-8's sequences for accents and quotes nor whole words of accented letters.
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|[\xc0-\xff](?:[\xc0-\xff]{4}|[\x80-\xff]{5})")
# Workbooks, Parquet, Arrow and compressed files all have such a byte in their signatures.
_BINARY_START = re.compile(r".{0,9}[\x00-\x08]")
_CODE_FENCE = re.compile(r"\s*```\w*\n")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_OBJECT_START = re.compile(r'[\s\[]*\{\s*"')
_JSON_DOCUMENT_START = re.compile(r'\s*[\[{][ \t]*\n\s*["{]')
_JSON_STRING = re.compile(r'"([^"\\]|\\.)*"')
_LIST_ON_EACH_LINE = re.compile(r"\s*\[.*\][ \t]*\n\s*\[")
_INDENTED_VALUE = re.compile(r"[\[{][ \t]*\n[ \t]+\S")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_file(path: Path, flag: str) -> list[Record]:
    """Reads the file that a command's `flag` names."""
    try:
        return list(read_records(path.expanduser().read_bytes(), path.name))
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read ({error.strerror}): correct the path.") from None
    except ValidationError as error:
        raise ConfigError(f"{flag} {path} cannot be used: {error}.") from None


def read_records(content: bytes, name: str | None = None) -> Iterator[Record]:
    """Yields each record, a bad one with its error. It raises only if the whole file is unusable.

    Only the file's `name` can distinguish plain text from a table, so a nameless file is never plain text.
    """
    text, suffix = _decode(content, name), Path(name or "").suffix.lower()
    if not text.strip():
        return iter(())
    if name is not None and suffix not in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        if _is_mostly_json(text):
            return _read_json(text)
        return read_table(text) if starts_with_tab_header(text) else _read_plain(text)
    text = _without_code_fence(text)
    is_json = _JSON_OBJECT_START.match(text) if name else text.lstrip().startswith(("{", "[", "//"))
    return _read_json(text) if is_json or suffix in _JSON_SUFFIXES else read_table(text)


def _is_mostly_json(text: str) -> bool:
    """Tells JSON from plain text, which may have some quoted lines just as JSON Lines may have bad ones."""
    lines = [line.strip() for _, line in _numbered_lines(text)]
    strings = sum(bool(_JSON_STRING.fullmatch(line)) for line in lines)
    objects = sum(bool(_JSON_OBJECT_START.match(line)) for line in lines)
    is_json_lines = strings == len(lines) or (objects > 0 and 2 * (strings + objects) > len(lines))
    return is_json_lines or bool(_JSON_DOCUMENT_START.match(text))


def _decode(content: bytes, name: str | None) -> str:
    if not content:
        return ""
    result = UnicodeDammit(content, user_encodings=_ENCODINGS_WITHOUT_BOM)
    text = result.unicode_markup or ""
    allowed = [bom_encoding] if (bom_encoding := result.detector.sniffed_encoding) else _ENCODINGS_WITHOUT_BOM
    is_damaged = result.contains_replacement_characters or result.original_encoding not in allowed
    if text and (is_damaged or _BINARY_START.match(text)):
        raise ValidationError(
            "it is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV or JSON Lines, in UTF-8"
        )
    if result.original_encoding == "windows-1252":
        if found := _NOT_WESTERN.search(content):
            line = content.count(b"\n", 0, found.start()) + 1
            raise ValidationError(
                f"it is not valid UTF-8, and line {line} is not Windows-1252 either; it may mix encodings or "
                "have another code page: save it as UTF-8"
            )
        logger.warning("%s is not UTF-8, and is read as Windows-1252.", name or "A data file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_code_fence(text: str) -> str:
    """Removes the fence around a file that was copied from Markdown. The lines keep their numbers."""
    if (start := _CODE_FENCE.match(text)) and text.rstrip().endswith("\n```"):
        return "\n" * start[0].count("\n") + text.rstrip()[start.end() : -3]
    return text


def _numbered_lines(text: str, first: int = 1) -> Iterator[tuple[int, str]]:
    # `splitlines` would also break at characters that a JSON string may hold.
    return ((number, line) for number, line in enumerate(text.split("\n"), first) if line.strip())


def _read_plain(text: str) -> Iterator[Record]:
    """Yields each line without its trailing spaces, which are invisible and would change its tokens."""
    return (Record(number, line.rstrip(" \t"), line.strip()) for number, line in _numbered_lines(text))


def _read_json(text: str) -> Iterator[Record]:
    """Yields consecutive JSON values, one on each line or indented, or else the entries of one list."""
    position, end = 0, len(text.rstrip())
    is_list = text.lstrip().startswith("[") and not _LIST_ON_EACH_LINE.match(text)
    if is_list:
        if text[end - 1] != "]":
            raise ValidationError("it starts a JSON list and does not end with `]`; it may be cut short")
        position, end = text.index("[") + 1, end - 1
    decoder, line, counted_to, entry = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and (start := gap.end()) < end:
        line, counted_to, entry = line + text.count("\n", counted_to, start), start, entry + 1
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Only in JSON Lines is it known where the next record starts.
            if is_list or _INDENTED_VALUE.match(text, start):
                raise ValidationError(
                    f"line {getattr(error, 'lineno', line)}: {_json_error(error)}"
                ) from None
            yield from (_read_json_line(*numbered) for numbered in _numbered_lines(text[start:], line))
            return
        if is_list and position > end:
            raise ValidationError("it starts a JSON list and does not end it; it may be cut short")
        yield Record(line, value, text[start:position], entry if is_list else None)


def _read_json_line(number: int, line: str) -> Record:
    source = line.strip().removesuffix(",")
    try:
        return Record(number, json.loads(source), source)
    except (ValueError, RecursionError) as error:
        return Record(number, None, source, error=_json_error(error))


def _json_error(error: Exception) -> str:
    return f"it is not valid JSON ({getattr(error, 'msg', 'too large')})"
