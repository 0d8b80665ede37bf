"""Tells the total rows at the foot of a table from its data.

A row is left out only if its numbers are the sums of those above it and it lacks something that
they all have. A label alone is never enough, because a kernel can be called Sum.
"""

import re
from decimal import Decimal

Row = tuple[int, list[str]]
"""The number of a row's line, and its cells."""

_FOOT_ROWS = 4
_BLANKS = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "/", "N/A", "n/a")
_NUMBER = re.compile(r"[-+]?\d{1,30}(\.\d{0,30})?([eE][-+]?\d{1,2})?")
# Averages are listed too, so that such a row is refused and does not pass for data.
_LABEL = re.compile(
    r"\W*((grand |sub-? ?)?totals?|sum(me)?|overall|gesamt(summe|ergebnis)?|итого|всего|Σ|합계"
    r"|[合总總小共累][计計]|[总總][和数]|汇总|求和|average|avg|mean|平均值?)(\W.*)?",
    re.IGNORECASE,
)


def without_totals(rows: list[Row]) -> list[Row]:
    """Leave out the total rows at the foot. Raises ValueError for a row that could be either."""
    start = max(len(rows) - _FOOT_ROWS, 1)
    kept = rows[:start]
    for at, row in enumerate(rows[start:], start):
        below = (cell.strip() for _, cells in rows[at + 1 :] for cell in cells)
        if not _is_total(row, kept, is_last=not any(map(_NUMBER.fullmatch, below))):
            kept.append(row)
    return kept


def _is_total(row: Row, above: list[Row], is_last: bool) -> bool:
    """Say whether a row is the total of those above. Only notes follow a row that `is_last`."""
    line, cells = row[0], [cell.strip() for cell in row[1]]
    texts = [at for at, cell in enumerate(cells) if _is_text(cell)]
    labels = [at for at in texts if _LABEL.fullmatch(cells[at])]
    has_other_text = texts != labels
    if (has_other_text and len(texts) > 1) or not (labels or is_last):
        return False
    columns = [[each[at].strip() for _, each in above] for at in range(len(cells))]
    # Text in a column that has text in other rows too may be the name of a kernel or an operator.
    has_name = any(_is_text(cell) for at in texts for cell in columns[at])
    if has_name and has_other_text:
        return False

    pairs = list(zip(cells, columns, strict=True))
    gaps = [each for cell, each in pairs if cell in _BLANKS and set(each).isdisjoint(_BLANKS)]
    # Zero is the sum of a column of zeros in any row, so it shows nothing.
    sums = [
        _is_sum(cell, each)
        for cell, each in pairs
        if _NUMBER.fullmatch(cell) and any(_numbers([cell, *each]))
    ]
    all_sums = bool(sums) and all(sums)
    # The sum of one row is that row again, which proves little: steps often look alike.
    has_several = len(above) > 1
    mostly_sums = has_several and 2 * sum(sums) > len(sums)

    if not labels:
        lacks_names = sum(_is_text(each[0]) for each in gaps) > 1
        if all_sums and gaps and not texts and (has_several or lacks_names):
            return True
        is_doubtful = all_sums or (mostly_sums and bool(gaps or texts))
    elif has_name:
        if all_sums and gaps:
            return True
        is_doubtful = all_sums or bool(gaps) or (has_several and any(sums))
    else:
        if all_sums or mostly_sums:
            return True
        is_doubtful = True
    if is_doubtful:
        label = f"it is labelled {cells[texts[0]][:40]!r}" if texts else "it has no label"
        extent = "all" if all_sums else "only some" if any(sums) else "none"
        raise ValueError(
            f"line {line}: cannot tell a total from a row of data: {label}, and {extent} of its "
            "numbers are the sums of those above; delete it if it is a total, or else fill its "
            "empty cells or move it to the top"
        )
    return False


def _is_text(cell: str) -> bool:
    return cell not in _BLANKS and not _NUMBER.fullmatch(cell)


def _numbers(cells: list[str]) -> list[Decimal]:
    return [Decimal(cell) for cell in cells if _NUMBER.fullmatch(cell)]


def _is_sum(cell: str, column: list[str]) -> bool:
    """Say whether a number is the sum of a column, but for a spreadsheet's rounding of either."""
    total, terms = Decimal(cell), _numbers(column)
    last_digit = Decimal(10) ** int(total.as_tuple().exponent)
    slack = abs(total) / 10**4 if len(terms) > 1 else 0
    return abs(total - sum(terms)) <= last_digit / 2 + slack
