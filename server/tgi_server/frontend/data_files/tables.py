"""CSV and its kin, as spreadsheets and exports write them."""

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
from tgi_server.frontend.data_files.record import Record, either, field_name
from tgi_server.protocol.errors import ValidationError

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so that every comma in it is text.
_NO_DELIMITER = "\x1f"
_ROWS_SEARCHED = 20
_CHARACTERS_SEARCHED = 2**20
_COMMENT_STARTS = ("#", "sep=")

Row = Sequence[str]


class _Header(NamedTuple):
    line: int
    names: Row
    delimiter: str
    is_alone: bool  # one filled cell above an empty row, as a title is


def starts_with_tab_header(text: str) -> bool:
    """Excel's "Unicode Text" is a table with the suffix of plain text."""
    first_line = text.partition("\n")[0]
    return "\t" in first_line and _names_prompt(first_line.split("\t"))


def read_table(text: str) -> Iterator[Record]:
    """Yields each row below the header as a dict, with None for an empty cell."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text[:_CHARACTERS_SEARCHED])
    names = [name.strip() or f"column {number}" for number, name in enumerate(header.names, 1)]
    counts = Counter(map(field_name, names))
    if repeated := next((name for name in PROMPT_FIELDS if counts[name] > 1), None):
        raise ValidationError(f'it has two columns named "{repeated}"; rename one')
    names = [
        name if name not in names[:index] else f"{name} ({index + 1})" for index, name in enumerate(names)
    ]
    # Spaces around a prompt are padding, except where a completion continues it and needs its space.
    is_exact = "completion" in counts
    trimmed = set() if is_exact else {name for name in names if field_name(name) in PROMPT_FIELDS}
    if is_exact and any(name.startswith(" ") for name in header.names[1:]):
        text = _without_padding(text, header.delimiter)
    rows = csv.reader(
        islice(io.StringIO(text), header.line - 1, None),
        delimiter=header.delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=len(names) > 1 and not is_exact,
        strict=True,
    )
    line = header.line
    try:
        header_row = next(rows)
        line = header.line + rows.line_num
        for row in rows:
            # Files that were joined repeat their header.
            if _filled(row) and (row != header_row or len(names) == 1):
                yield _record(line, names, row, trimmed)
            line = header.line + rows.line_num
    except csv.Error as error:
        raise ValidationError(f"line {line} is not valid CSV ({error}); check its quotes") from None


def _without_padding(text: str, delimiter: str) -> str:
    """Removes one space after each delimiter outside quotes, where `skipinitialspace` would remove all."""
    after_delimiter, quoted = f"(?<={re.escape(delimiter)})", '"[^"]*(?:""[^"]*)*"'
    return re.sub(f"(?m)(?:^|{after_delimiter} ?)({quoted})|{after_delimiter} ", r"\1", text)


def _record(line: int, names: Row, row: Row, trimmed: set[str]) -> Record:
    pairs = zip_longest(names, row[: len(names)], fillvalue="")
    cells = {name: (cell.strip(" ") if name in trimmed else cell) or None for name, cell in pairs}
    if _filled(row[len(names) :]):
        error = "it has more cells than the header; put quotes around a cell that holds the delimiter"
        return Record(line, None, json.dumps(row), error=error)
    filled = {field_name(name): cell for name, cell in cells.items() if cell}
    return Record(line, cells, json.dumps(filled, sort_keys=True))


def _find_header(start: str) -> _Header:
    """Takes the highest header under any delimiter, as a prompt further down may hold a column's name."""
    found = [header for delimiter in _DELIMITERS for header in _headers(start, delimiter)]
    if not found:
        raise ValidationError(
            f"it is not JSON, and as a table it needs a header row with a column {either(PROMPT_FIELDS)}"
        )
    tables = [header for header in found if not header.is_alone and len(header.names) > 1]
    if tables:
        found = [header for header in found if not header.is_alone]
    return min(found, key=lambda header: (header.line, -len(header.names)))


def _headers(start: str, delimiter: str) -> Iterator[_Header]:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter)
    rows: list[list[str]] = []
    lines = [1]
    with suppress(csv.Error):
        for row in islice(reader, _ROWS_SEARCHED):
            rows.append(row)
            lines.append(reader.line_num + 1)
    for index, row in enumerate(rows):
        if _names_prompt(row) and _can_be_header(row, rows[:index], rows[index + 1 :]):
            is_alone = _filled(row) == 1 and not any(map(_filled, rows[index + 1 : index + 2]))
            yield _Header(lines[index], row, delimiter, is_alone)


def _can_be_header(row: Row, above: Sequence[Row], below: Sequence[Row]) -> bool:
    """Below other rows, a header must be told from a row of data that happens to hold a column's name."""
    if row[0].startswith("# ") and ":" in row[0]:  # an export's comment
        return False
    if not any(map(_filled, above)):
        return True
    are_names = not any(cell.strip().isdecimal() or set(cell) & set(_DELIMITERS) for cell in row)
    first_data = next(filter(_filled, below), row)
    is_set_apart = not _filled(above[-1]) or all(
        _filled(each) < _filled(row) or each[0].startswith(_COMMENT_STARTS) for each in above
    )
    return are_names and is_set_apart and len(row) in (1, len(first_data))


def _names_prompt(row: Row) -> bool:
    return any(field_name(cell.strip(' "')) in PROMPT_FIELDS for cell in row)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)
