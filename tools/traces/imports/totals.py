"""Reads the totals of each step: step_trace_time.csv, a cluster's table, and their databases."""

import re
from collections.abc import Collection, Mapping

from ....scheduler.io.csvs import Record, key
from ....scheduler.trace.model import StepTotals
from .capture import Capture, step_number
from .chrome import count_or_zero
from .times import nanoseconds

SOURCE = "an Ascend step_trace_time table"
_REQUIRED = ("Computing", "Communication(Not Overlapped)", "Communication", "Free")
_OPTIONAL = (
    "Overlapped", "Stage", "Bubble", "Communication(Not Overlapped and Exclude Receive)",
    "Preparing",
)  # fmt: skip
_LONGEST_NS = 2**50
"""13 days, so that the sum over thousands of steps still fits in 64 bits."""


def has_totals(keys: Collection[str]) -> bool:
    return any(name.startswith(("computing", "communication")) for name in keys)


def read_totals(records: list[Record]) -> Capture:
    basis = records[0].fields.get(key("npuloop basis"), "measured")
    capture = Capture(SOURCE, is_simulated=basis != "measured")
    for record in records:
        try:
            add_step(capture, record.fields)
        except ValueError as error:
            raise ValueError(f"line {record.line}: {error}") from None
    if not capture.steps:
        raise ValueError("expected rows whose Type is rank, found none")
    return capture


def add_step(capture: Capture, row: Mapping[str, object]) -> None:
    """Add a row of a table or a database. A cluster's rows for whole stages repeat its ranks'."""
    cells = {_letters(name): value for name, value in row.items() if value not in ("", None)}
    if str(cells.get("type", "rank")).lower() != "rank":
        return
    step = step_number(cells.get("step"))
    if step is None and str(cells.get("step", "N/A")).upper() not in ("N/A", "STEP"):
        raise ValueError(f"expected a step's number, found {cells['step']!r}")
    totals = {}
    for name in (*_REQUIRED, *_OPTIONAL):
        if _letters(name) in cells:
            totals[name] = nanoseconds(cells[_letters(name)], name)
            if abs(totals[name]) > _LONGEST_NS:
                raise ValueError(f"expected totals of less than 13 days, found more in {name}")
    _derive_missing(totals)
    for name in (name for name in _REQUIRED if name not in totals):
        is_empty = _letters(name) in map(_letters, row)
        found = "an empty cell" if is_empty else f"only the columns {', '.join(row)[:200]}"
        raise ValueError(f"expected {name} in microseconds, found {found}")
    rank = count_or_zero(str(cells.get("index", cells.get("deviceid"))).removesuffix(".0"))
    capture.steps.append(StepTotals(rank % 2**20, step, totals))


def _derive_missing(totals: dict[str, int]) -> None:
    """Work out a missing total of communication, if the other columns determine it."""
    exposed = "Communication(Not Overlapped)"
    if totals.keys() >= {"Communication", "Overlapped"}:
        totals.setdefault(exposed, totals["Communication"] - totals["Overlapped"])
    if totals.keys() >= {"Stage", "Bubble", "Computing", "Free"}:
        whole_ns = totals["Stage"] + totals["Bubble"]
        totals.setdefault(exposed, max(whole_ns - totals["Computing"] - totals["Free"], 0))
    if totals.keys() >= {exposed, "Overlapped"}:
        totals.setdefault("Communication", totals[exposed] + totals["Overlapped"])


def _letters(column: str) -> str:
    """Return what a table's and a database's names for a column have in common."""
    return re.sub("[^a-z]", "", column.lower())
