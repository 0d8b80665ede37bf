"""Reads CSV tables as spreadsheets save them, and writes them so that no cell is a formula."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FORMULA = re.compile(r"\s*[=+\-@](?![\d.]+$)")
_MAX_MISSING_CELLS = 2**20
"""A limit on the padding of short rows, which a very wide header could make grow without bound."""


class Record(NamedTuple):
    """One row of a table."""

    line: int
    """The number of the line in the file on which the row ends."""
    cells: list[str]
    """The cells as they were written, padded or cut to the width of the header."""
    fields: dict[str, str]
    """The cells by the `key` of their columns, unescaped and without surrounding spaces."""


def key(column: str) -> str:
    """Normalise a column's name for look-up: lower case, with no spaces or underscores."""
    return re.sub(r"[\s_]+", "", column.lower())


def read_csv(data: bytes) -> tuple[list[str], list[Record]]:
    """Return the header and the rows that are not empty. Raises ValueError for a bad table."""
    try:
        rows = _rows(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"expected UTF-8 text; save a table as CSV UTF-8 ({error})") from None
    _, columns = next(rows, (0, []))
    keys = list(map(key, columns))
    counts = Counter(keys)
    if twice := [name for name in columns if key(name) and counts[key(name)] > 1]:
        raise ValueError(f"the column {twice[0]!r} is there twice")
    records: list[Record] = []
    missing = 0
    for line, cells in rows:
        missing += max(len(keys) - len(cells), 0)
        if any(cells[len(keys) :]) or missing > _MAX_MISSING_CELLS:
            hint = "" if records else "; the first line has to name the columns"
            raise ValueError(
                f"line {line}: expected {len(keys)} cells, as in the first line, "
                f"found {len(cells)}{hint}"
            )
        cells = (cells + [""] * len(keys))[: len(keys)]
        records.append(Record(line, cells, dict(zip(keys, map(_unguarded, cells), strict=True))))
    return columns, records


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its line. The first line decides the delimiter."""
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return a table as UTF-8, with its text cells guarded."""
    text = io.StringIO()
    cells = ([guarded(each) if isinstance(each, str) else each for each in row] for row in rows)
    csv.writer(text).writerows(cells)
    return text.getvalue().encode(errors="backslashreplace")


def guarded(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would otherwise take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    """Undo `guarded`, and strip the spaces around the cell."""
    return (cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell).strip()
