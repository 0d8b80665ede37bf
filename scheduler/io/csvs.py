"""Reading tables as people save them, and writing cells that stay text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_FORMULA = re.compile(r"\s*[=+\-@](?![\d.]+$)")
_MOST_MISSING_CELLS = 2**20
"""Short rows are filled up, which under a very wide header would take memory without bound."""


class Record(NamedTuple):
    line: int
    cells: list[str]
    """As they were written."""
    fields: dict[str, str]
    """By the `key` of their columns, and stripped."""


def key(column: str) -> str:
    """A column's name, without its letter case or what stands between its words."""
    return re.sub(r"[\s_]+", "", column.lower())


def read_csv(data: bytes) -> tuple[list[str], list[Record]]:
    """The header, and the rows that are not empty. Raises ValueError."""
    try:
        rows = _rows(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"expected UTF-8 text; save a table as CSV UTF-8 ({error})") from None
    _, columns = next(rows, (0, []))
    keys, records, missing = list(map(key, columns)), list[Record](), 0
    counts = Counter(keys)
    if twice := [name for name in columns if key(name) and counts[key(name)] > 1]:
        raise ValueError(f"the column {twice[0]!r} is there twice")
    for line, cells in rows:
        missing += max(len(keys) - len(cells), 0)
        if any(cells[len(keys) :]) or missing > _MOST_MISSING_CELLS:
            raise ValueError(
                f"line {line}: expected {len(keys)} cells, as in the first line, found {len(cells)}"
                + "; the first line has to name the columns" * (not records)
            )
        cells = (cells + [""] * len(keys))[: len(keys)]
        records.append(Record(line, cells, dict(zip(keys, map(_unguarded, cells), strict=True))))
    return columns, records


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def guarded(cell: str) -> str:
    """A spreadsheet would take it for a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    return (cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell).strip()
