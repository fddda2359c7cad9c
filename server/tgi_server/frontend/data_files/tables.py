"""Reads CSV and other delimited tables, as spreadsheets and exports write them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS
from tgi_server.frontend.data_files.record import Record, field_name, list_alternatives
from tgi_server.protocol.errors import ValidationError

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so that every comma in it is text.
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_ROWS = 20
_HEADER_SEARCH_CHARACTERS = 2**20
_COMMENT_STARTS = ("#", "sep=")

Row = Sequence[str]


class _Header(NamedTuple):
    line: int
    names: Row
    delimiter: str
    is_title: bool  # it looks like a title: one filled cell above an empty row


def starts_with_tab_header(text: str) -> bool:
    """Detects Excel's "Unicode Text", which is a tab-separated table with the suffix of plain text."""
    first_line = text.partition("\n")[0]
    return "\t" in first_line and _has_prompt_column(first_line.split("\t"))


def read_table(text: str) -> Iterator[Record]:
    """Yields each row below the header as a dict, with None for an empty cell."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text[:_HEADER_SEARCH_CHARACTERS])
    names = [name.strip() or f"column {number}" for number, name in enumerate(header.names, 1)]
    counts = Counter(map(field_name, names))
    if repeated := next((name for name in PROMPT_FIELDS if counts[name] > 1), None):
        raise ValidationError(f'it has two columns named "{repeated}"; rename one')
    names = [
        name if name not in names[:index] else f"{name} ({index + 1})" for index, name in enumerate(names)
    ]
    # Spaces around a prompt are padding, except where a completion continues it and needs its space.
    keeps_spaces = "completion" in counts
    trimmed = set() if keeps_spaces else {name for name in names if field_name(name) in PROMPT_FIELDS}
    if keeps_spaces and any(name.startswith(" ") for name in header.names[1:]):
        text = _without_padding(text, header.delimiter)
    rows = csv.reader(
        islice(io.StringIO(text), header.line - 1, None),
        delimiter=header.delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=len(names) > 1 and not keeps_spaces,
        strict=True,
    )
    line = header.line
    try:
        header_row = next(rows)
        line = header.line + rows.line_num
        for row in rows:
            # Concatenated files repeat their header.
            if _count_filled(row) and (row != header_row or len(names) == 1):
                yield _row_record(line, names, row, trimmed)
            line = header.line + rows.line_num
    except csv.Error as error:
        raise ValidationError(f"line {line} is not valid CSV ({error}); check its quotes") from None


def _without_padding(text: str, delimiter: str) -> str:
    """Removes one space after each delimiter outside quotes, where `skipinitialspace` would remove all."""
    after_delimiter, quoted = f"(?<={re.escape(delimiter)})", '"[^"]*(?:""[^"]*)*"'
    return re.sub(f"(?m)(?:^|{after_delimiter} ?)({quoted})|{after_delimiter} ", r"\1", text)


def _row_record(line: int, names: Row, row: Row, trimmed: set[str]) -> Record:
    pairs = zip_longest(names, row[: len(names)], fillvalue="")
    cells = {name: (cell.strip(" ") if name in trimmed else cell) or None for name, cell in pairs}
    if _count_filled(row[len(names) :]):
        error = "it has more cells than the header; put quotes around a cell that holds the delimiter"
        return Record(line, None, json.dumps(row), error=error)
    filled = {field_name(name): cell for name, cell in cells.items() if cell}
    return Record(line, cells, json.dumps(filled, sort_keys=True))


def _find_header(start: str) -> _Header:
    """Returns the topmost header under any delimiter, as a prompt further down may hold a column's name."""
    found = [header for delimiter in _DELIMITERS for header in _header_candidates(start, delimiter)]
    if not found:
        raise ValidationError(
            "it is not JSON, and as a table it needs a header row with a column "
            + list_alternatives(PROMPT_FIELDS)
        )
    tables = [header for header in found if not header.is_title and len(header.names) > 1]
    if tables:
        found = [header for header in found if not header.is_title]
    return min(found, key=lambda header: (header.line, -len(header.names)))


def _header_candidates(start: str, delimiter: str) -> Iterator[_Header]:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter)
    rows: list[list[str]] = []
    lines = [1]
    with suppress(csv.Error):
        for row in islice(reader, _HEADER_SEARCH_ROWS):
            rows.append(row)
            lines.append(reader.line_num + 1)
    for index, row in enumerate(rows):
        if _has_prompt_column(row) and _can_be_header(row, rows[:index], rows[index + 1 :]):
            is_title = _count_filled(row) == 1 and not any(map(_count_filled, rows[index + 1 : index + 2]))
            yield _Header(lines[index], row, delimiter, is_title)


def _can_be_header(row: Row, above: Sequence[Row], below: Sequence[Row]) -> bool:
    """Returns whether the row is a header, rather than data that happens to hold a column's name."""
    if row[0].startswith("# ") and ":" in row[0]:  # an export's comment
        return False
    if not any(map(_count_filled, above)):
        return True
    are_names = not any(cell.strip().isdecimal() or set(cell) & set(_DELIMITERS) for cell in row)
    first_data = next(filter(_count_filled, below), row)
    is_separated = not _count_filled(above[-1]) or all(
        _count_filled(each) < _count_filled(row) or each[0].startswith(_COMMENT_STARTS) for each in above
    )
    return are_names and is_separated and len(row) in (1, len(first_data))


def _has_prompt_column(row: Row) -> bool:
    return any(field_name(cell.strip(' "')) in PROMPT_FIELDS for cell in row)


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)
