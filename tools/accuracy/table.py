"""Tables of operators, as CSV: one call on each row."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError, TraceError
from ...device.l2 import L2State
from ...kernels.definitions.spec import Spec
from ...scheduler.io.csvs import Record, key, read_csv
from ...scheduler.io.files import read_unzipped
from ..prices import profiled
from ..prices.call import Call
from ..traces.imports.folders import KERNEL_TABLES, Profile, files_in, several_profiles
from ..traces.imports.tables import cell

_REQUIRED_COLUMNS = ("op", "input_shapes", "input_dtypes")
_AXIS_LIST_ATTRIBUTES = ("dims", "perm")
_MIN_US, _MAX_US = 1e-6, 1e15  # so that a ratio of two durations stays finite


@dataclass
class Row:
    """One call of an operator, as a table describes it."""

    where: str
    """The file and line, for messages."""
    cells: list[str]
    """The row's cells, as they were written."""
    chip: str
    call: Call | None = None
    duration_us: float | None = None
    kernel: profiled.Kernel | None = None
    """A profiler's own description of the row. Such rows ran one after another."""
    step: str = ""
    """The profile that the row is from, if it is a profiler's."""
    is_collective: bool = False
    l2: L2State | None = None
    """What the call found in L2, if the table says."""
    count: int = 1
    """How many calls the row stands for."""
    unreadable: str = ""
    """Why a profiler's row cannot be read as a call. Empty if it can."""

    @property
    def op(self) -> str:
        return self.call.op if self.call else ""


@dataclass
class Table:
    columns: list[str]
    rows: list[Row]


def read_table(path: Path) -> Table:
    """Read npuloop's own table, or a profiler's kernel_details or op_summary, or their folder."""
    if path.is_dir():
        if not (found := Profile(path, files_in(path)).find(*KERNEL_TABLES)):
            raise TraceError(f"cannot read {path}: expected kernel_details.csv or op_summary*.csv")
        if len(found) > 1:
            raise several_profiles(path, found)
        path = found[0]
    try:
        columns, records = read_csv(read_unzipped(path, "a table"))
        keys = set(map(key, columns))
        is_profile = "op" not in keys and bool(keys & {"type", "optype"})
        if missing := [
            name for name in _REQUIRED_COLUMNS if key(name) not in keys and not is_profile
        ]:
            names = ", ".join(columns)[:200] or "nothing"
            raise ValueError(f"expected a column {missing[0]!r}, found {names}")
        if not records:
            raise ValueError("expected rows below the header, found none")
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from None
    rows = []
    for record, following in zip(records, [*records[1:], None], strict=True):
        row = Row(f"{path}, line {record.line}", record.cells, record.fields.get("chip", ""))
        try:
            text = (
                cell(record, "duration") if is_profile else record.fields.get("durationus")
            ) or ""
            row.duration_us = None if text.upper() in ("", "N/A") else _duration(text, is_profile)
            if record.fields.get("npuloopbasis", "measured") != "measured":
                row.duration_us = None  # npuloop exported this row, so it is no measurement
            if is_profile:
                row.kernel = _kernel(record)
                if following:
                    row.kernel = profiled.with_what_it_clears(row.kernel, _kernel(following))
                row.step = record.fields.get("capture") or str(path)
                row.is_collective = row.kernel[0].lower().startswith("hcom")
                _read_conditions(row, record.fields)
            row.call = profiled.parse(row.kernel) if row.kernel else _parse(record.fields)
        except ValueError as error:
            if not (is_profile and isinstance(error, ArgumentError)):
                raise ArgumentError(f"{row.where}: {error}") from None
            row.unreadable = str(error)
        rows.append(row)
    return Table(columns, rows)


def _kernel(record: Record) -> profiled.Kernel:
    shapes, dtypes, formats = (
        " -> ".join(record.fields.get(side + column, "").strip('"') for side in ("input", "output"))
        for column in ("shapes", "datatypes", "formats")
    )
    return cell(record, "type") or "", shapes, dtypes, formats


def _read_conditions(row: Row, fields: dict[str, str]) -> None:
    """Read the columns that a table has if it sums up a profile, as measurements/steps.csv does."""
    if fields.get("l2cached"):
        shares = (float(fields.get(name) or 0) for name in ("l2cached", "l2writtenback"))
        row.l2 = L2State(*(min(max(0.0, share), 1) for share in shares))
        row.count = max(int(fields.get("count") or 1), 1)


def _parse(fields: dict[str, str]) -> Call:
    """Read a row in npuloop's format."""
    shapes, dtypes = (fields[key(name)].lower().split(";") for name in _REQUIRED_COLUMNS[1:])
    if len(shapes) != len(dtypes):
        raise ValueError(f"expected a dtype for each of {len(shapes)} shapes, found {len(dtypes)}")
    op = fields["op"].lower()
    formats = [*fields.get("formats", "").upper().split(";"), *[""] * len(shapes)]
    inputs = [
        Spec(
            _shape(shape),
            DataType(dtype.strip()),
            None,
            Format.FRACTAL_NZ if "NZ" in format and "matmul" in op else Format.ND,
        )
        for shape, dtype, format in zip(shapes, dtypes, formats, strict=False)
    ]
    pairs = (each.partition("=") for each in fields.get("attrs", "").split(";") if each.strip())
    attributes = {
        key.strip().lower(): _attribute(key.strip().lower(), text.strip()) for key, _, text in pairs
    }
    return Call(op, inputs, attributes)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,12}( *x *[0-9]{1,12}){0,31}", text.strip()):
        raise ValueError(f"expected a shape such as 4x1024, found {text!r}")
    return tuple(map(int, text.split("x")))


def _attribute(name: str, text: str) -> Any:
    if name in _AXIS_LIST_ATTRIBUTES:  # such as 0-2-1, or -1
        if not re.fullmatch(r"-?\d+(--?\d+)*", text):
            raise ValueError(f"expected {name} such as 0-2-1, found {text!r}")
        return tuple(map(int, re.split(r"(?<=\d)-", text)))
    try:
        return msgspec.json.decode(text.lower(), type=bool | int | float)
    except msgspec.DecodeError:
        return text.upper() if name == "layout" else text.lower()


def _duration(text: str, may_be_zero: bool) -> float | None:
    try:
        if may_be_zero and not float(text):
            return None
        if _MIN_US <= (us := float(text)) <= _MAX_US:
            return us
    except ValueError:
        pass
    hint = "; write it with a decimal point and no separators" if "," in text else ""
    raise ValueError(
        f"expected duration_us to be a number above 0, from {_MIN_US:g} to {_MAX_US:g}, "
        f"found {text!r}{hint}"
    )
