"""Reads CSV tables as spreadsheets save them, and writes them so that no cell is a formula."""

import contextlib
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .total_rows import Row, without_totals

_FORMULA = re.compile(r"\s*[=+\-@](?![\d.]+$)")
_MAX_MISSING_CELLS = 2**20
"""A limit on the padding of short rows, which a very wide header could make grow without bound."""
_CODE_FENCE = "```"
"""The last line of a table that was copied from Markdown."""
_HEAD_LINES = 100
"""How many lines are searched for the header."""
_KNOWN_COLUMNS = {
    "op", "inputshapes", "inputdtypes", "name", "opname", "kernelname", "starttime(us)",
    "taskstarttime(us)", "taskstart(us)", "computing", "free", "input/output", "datatype",
}  # fmt: skip
"""Two keys or more from each kind of table. By form alone, a title with commas is a header too."""


class Record(NamedTuple):
    """One row of a table."""

    line: int
    """The number of the line in the file on which the row ends."""
    cells: list[str]
    """The cells as they were written, padded or cut to the width of the header."""
    fields: dict[str, str]
    """The cells by the `key` of their columns, unescaped and without surrounding spaces."""


def key(column: str) -> str:
    """Normalise a column's name for look-up: lower case, with no spaces or underscores.

    Full-width characters, such as the brackets that a Chinese keyboard types, become ASCII.
    """
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", column).lower())


def read_csv(data: bytes) -> tuple[list[str], list[Record]]:
    """Return the header and the rows of data, without titles, empty rows or totals at the foot.

    Raises ValueError for a bad table, and for a row that may or may not be data.
    """
    try:
        lines = io.StringIO(data.decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"expected UTF-8 text; save a table as CSV UTF-8 ({error})") from None
    delimiter, title_lines = _find_header(lines[:_HEAD_LINES])
    found = _rows(lines, delimiter, title_lines)
    header_line, columns = next(found, (0, []))
    keys = list(map(key, columns))
    counts = Counter(keys)
    if twice := [name for name in columns if key(name) and counts[key(name)] > 1]:
        raise ValueError(f"the column {twice[0]!r} is there twice")
    _check_titles(_rows(lines[:title_lines], delimiter, strict=False), len(columns))
    rows: list[Row] = []
    missing = 0
    for line, cells in found:
        missing += max(len(keys) - len(cells), 0)
        if any(cells[len(keys) :]) or missing > _MAX_MISSING_CELLS:
            header = "the first line" if header_line == 1 else f"line {header_line}"
            raise ValueError(
                f"line {line}: expected {len(keys)} cells, as in {header}, found {len(cells)}"
            )
        rows.append((line, (cells + [""] * len(keys))[: len(keys)]))
    rows = without_totals(rows)
    # A spreadsheet pads every row to the width of the widest, which may be a title or a total.
    while keys and not keys[-1] and not any(cells[len(keys) - 1] for _, cells in rows):
        keys.pop()
    return columns[: len(keys)], [
        Record(line, cells[: len(keys)], dict(zip(keys, map(_unguarded, cells), strict=False)))
        for line, cells in rows
    ]


def _find_header(lines: list[str]) -> tuple[str, int]:
    """Return the delimiter, and the number of lines above the header.

    The header is the first row with two known columns. If no row has them, it is the row with the
    most cells that begin with a letter. A `sep=` line is a title that offers one more delimiter.
    """
    declared = re.findall(r'(?im)^"?sep=([^\w\s"])', "".join(lines))[:1]
    candidates = [(0, 0, ",")]
    for delimiter in [*declared, *",;\t"]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        start = 0
        with contextlib.suppress(csv.Error):  # `_rows` reports it, if this is the delimiter
            for cells in reader:
                keys = set(map(key, cells))
                if len(keys & _KNOWN_COLUMNS) > 1:
                    return delimiter, start
                candidates.append((sum(each[:1].isalpha() for each in keys), start, delimiter))
                start = reader.line_num
    _, start, delimiter = max(candidates, key=lambda each: (each[0], -each[1]))
    return delimiter, start


def _rows(lines: list[str], delimiter: str, skip: int = 0, strict: bool = True) -> Iterator[Row]:
    """Yield each row that is not empty, with its line, after the first `skip` lines."""
    reader = csv.reader(lines[skip:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != [_CODE_FENCE]:
                yield skip + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {skip + reader.line_num}: {error}") from None


def _check_titles(titles: Iterable[Row], width: int) -> None:
    """Refuse a title that has the form of data, since sorting can move a header down its table."""
    for line, cells in titles:
        filled = [cell for cell in map(str.strip, cells) if cell]
        is_full = len(cells) == width and len(filled) > max(width // 2, min(width - 1, 2))
        if is_full and any(cell[0].isdigit() for cell in filled):
            raise ValueError(
                f"line {line}: expected a title above the header, found what looks like a row of "
                "data; move it below the header, or delete it"
            )


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return a table as UTF-8, with its text cells guarded."""
    text = io.StringIO()
    cells = ([_guarded(each) if isinstance(each, str) else each for each in row] for row in rows)
    csv.writer(text).writerows(cells)
    return text.getvalue().encode(errors="backslashreplace")


def _guarded(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would otherwise take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    """Undo `_guarded`, and strip the spaces around the cell."""
    return (cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell).strip()
