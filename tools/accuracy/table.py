"""Tables of operators, as CSV: one call on each row."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ... import ops
from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError
from ...device.layout import Layout
from ...kernels.definitions.problem import definition_of
from ...kernels.definitions.spec import Spec
from ...kernels.operators.operator import Operator
from ...scheduler.io.csvs import key, read_csv
from ...scheduler.io.files import read_unzipped
from ..traces.imports.opening import TABLES, choose_files
from ..traces.imports.tables import cell
from . import profiled

_REQUIRED_COLUMNS = ("op", "input_shapes", "input_dtypes")
_AXIS_LIST_ATTRIBUTES = ("dims", "perm")
_MAX_ELEMENTS = 2**63
_MIN_US, _MAX_US = 1e-6, 1e15  # so that a ratio of two durations stays finite


@dataclass
class Row:
    """One call of an operator, as a table describes it."""

    where: str
    """The file and line, for messages."""
    cells: list[str]
    """The row's cells, as they were written."""
    chip: str
    op: str = ""
    inputs: list[Spec] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    duration_us: float | None = None
    unreadable: str = ""
    """Why a profiler's row cannot be read as a call. Empty if it can."""

    def call(self) -> tuple[Operator[Any], list[Any], dict[str, Any], list[str]]:
        """Return the operator, its inputs, its keyword arguments, and the attributes it ignores.

        Raises ArgumentError if the row is not a call of one of `npuloop.ops`.
        """
        if self.unreadable:
            raise ArgumentError(self.unreadable)
        for spec in self.inputs:
            if math.prod(filter(None, spec.shape)) > _MAX_ELEMENTS:
                raise ArgumentError(f"expected at most {_MAX_ELEMENTS} elements, found {spec}")
        named = dict(self.attributes)
        inputs: list[Any] = list(self.inputs)
        name = "scaled_exp" if named.pop("fused_affine", 0) and self.op == "exp" else self.op
        if not isinstance(operator := getattr(ops, name, None), Operator):
            raise ArgumentError(f"there is no operator {self.op!r}")
        for at, flag in enumerate(("trans_a", "trans_b")):
            if named.pop(flag, 0) and at < len(inputs) and (rank := len(inputs[at].shape)) > 1:
                layout = Layout.dense(inputs[at].shape).transpose([*range(rank - 2), -1, -2])
                inputs[at] = Spec(layout.shape, inputs[at].dtype, layout.strides, inputs[at].format)
        # "extra" names the last inputs, such as "weight+bias", which are then passed by keyword.
        extras = [each for each in str(named.pop("extra", "")).split("+") if each]
        named |= dict(zip(extras[::-1], inputs[::-1], strict=False))
        inputs = inputs[: len(inputs) - len(extras)]
        if named.pop("scalar_operand", 0):
            inputs.append(1.5)  # a table does not give the number
        parameters = definition_of(operator).signature.parameters
        out = named.pop("out", self.inputs[0].dtype)
        if "dtype" in parameters:
            named.setdefault("dtype", out)
        for each, parameter in parameters.items():
            if parameter.annotation is bool and each in named:
                named[each] = bool(named[each])
        if named.get("base") == "e":
            del named["base"]
        unused = [key for key in named if key not in parameters]
        named = {key: value for key, value in named.items() if key in parameters}
        return operator, [inputs] if name == "concat" else inputs, named, unused


@dataclass
class Table:
    columns: list[str]
    rows: list[Row]


def read_table(path: Path) -> Table:
    """Read npuloop's own table, or a profiler's kernel_details or op_summary, or their folder."""
    [path] = choose_files(path, TABLES)
    try:
        columns, records = read_csv(read_unzipped(path, "a table"))
        keys = set(map(key, columns))
        is_profile = "op" not in keys and bool(keys & {"type", "optype"})
        if missing := [
            name for name in _REQUIRED_COLUMNS if key(name) not in keys and not is_profile
        ]:
            found = ", ".join(columns)[:200] or "nothing"
            raise ValueError(f"expected a column {missing[0]!r}, found {found}")
        if not records:
            raise ValueError("expected rows below the header, found none")
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from None
    rows = []
    for record in records:
        row = Row(f"{path}, line {record.line}", record.cells, record.fields.get("chip", ""))
        try:
            text = (
                cell(record, "duration") if is_profile else record.fields.get("durationus")
            ) or ""
            row.duration_us = None if text.upper() in ("", "N/A") else _duration(text, is_profile)
            if record.fields.get("npuloopbasis", "measured") != "measured":
                row.duration_us = None  # npuloop exported this row, so it is no measurement
            row.op, row.inputs, row.attributes = (
                profiled.parse(record) if is_profile else _parse(record.fields)
            )
        except ValueError as error:
            if not (is_profile and isinstance(error, ArgumentError)):
                raise ArgumentError(f"{row.where}: {error}") from None
            row.unreadable = str(error)
        rows.append(row)
    return Table(columns, rows)


def _parse(fields: dict[str, str]) -> tuple[str, list[Spec], dict[str, Any]]:
    """Return the operator, inputs and attributes of a row in npuloop's format."""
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
    return op, inputs, attributes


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
