"""The one reader of data files: from bytes to records."""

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

# For a file without a byte-order mark, in this order. Statistical detection misreads short Western text.
_UNMARKED_ENCODINGS = ["utf-8", "windows-1252"]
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
    """Yields each record, a bad one with its error. Only a fault of the whole file is raised.

    Plain text can be told from a table only by the file's `name`, so a file without one is never plain text.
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
    """Plain text may have some lines in quotes or braces, and JSON Lines may have some bad lines."""
    lines = [line.strip() for _, line in _lines(text)]
    strings = sum(bool(_JSON_STRING.fullmatch(line)) for line in lines)
    objects = sum(bool(_JSON_OBJECT_START.match(line)) for line in lines)
    is_most = strings == len(lines) or (objects > 0 and 2 * (strings + objects) > len(lines))
    return is_most or bool(_JSON_DOCUMENT_START.match(text))


def _decode(content: bytes, name: str | None) -> str:
    if not content:
        return ""
    result = UnicodeDammit(content, user_encodings=_UNMARKED_ENCODINGS)
    text = result.unicode_markup or ""
    allowed = [marked] if (marked := result.detector.sniffed_encoding) else _UNMARKED_ENCODINGS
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


def _lines(text: str, first: int = 1) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    return ((number, line) for number, line in enumerate(text.split("\n"), first) if line.strip())


def _read_plain(text: str) -> Iterator[Record]:
    """Spaces at the end of a line are invisible to its author, and would change its tokens."""
    return (Record(number, line.rstrip(" \t"), line.strip()) for number, line in _lines(text))


def _read_json(text: str) -> Iterator[Record]:
    """Reads values that follow one another, on a line each or indented, or the entries of one list."""
    at, end = 0, len(text.rstrip())
    is_list = text.lstrip().startswith("[") and not _LIST_ON_EACH_LINE.match(text)
    if is_list:
        if text[end - 1] != "]":
            raise ValidationError("it starts a JSON list and does not end with `]`; it may be cut short")
        at, end = text.index("[") + 1, end - 1
    decoder, line, counted, entry = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and (start := gap.end()) < end:
        line, counted, entry = line + text.count("\n", counted, start), start, entry + 1
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Only in JSON Lines is it known where the next record starts.
            if is_list or _INDENTED_VALUE.match(text, start):
                raise ValidationError(f"line {getattr(error, 'lineno', line)}: {_not_json(error)}") from None
            yield from (_read_json_line(*each) for each in _lines(text[start:], line))
            return
        if is_list and at > end:
            raise ValidationError("it starts a JSON list and does not end it; it may be cut short")
        yield Record(line, value, text[start:at], entry if is_list else None)


def _read_json_line(number: int, line: str) -> Record:
    source = line.strip().removesuffix(",")
    try:
        return Record(number, json.loads(source), source)
    except (ValueError, RecursionError) as error:
        return Record(number, None, source, error=_not_json(error))


def _not_json(error: Exception) -> str:
    return f"it is not valid JSON ({getattr(error, 'msg', 'too large')})"
