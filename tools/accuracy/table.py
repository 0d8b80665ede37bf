"""Tables of operators, as CSV: one call on each row."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ... import ops
from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError
from ...device.layout import Layout
from ...kernels.operators.operator import Operator
from ...kernels.operators.problem import Spec

_NEEDED = ("op", "input_shapes", "input_dtypes")
_LISTS = ("dims", "perm")


@dataclass
class Row:
    where: str
    cells: list[str]
    """As they were written."""
    chip: str
    op: str
    inputs: list[Spec]
    attributes: dict[str, Any]
    duration_us: float | None

    def call(self) -> tuple[Operator[Any], dict[str, Any], list[str]]:
        """The operator, its arguments, and the attributes that it has no use for."""
        named, inputs = dict(self.attributes), list[Any](self.inputs)
        name = "scaled_exp" if named.pop("fused_affine", 0) and self.op == "exp" else self.op
        if not isinstance(operator := getattr(ops, name, None), Operator):
            raise ArgumentError(f"there is no operator {self.op!r}")
        for at, flag in enumerate(("trans_a", "trans_b")):
            if named.pop(flag, 0) and at < len(inputs) and (rank := len(inputs[at].shape)) > 1:
                layout = Layout.dense(inputs[at].shape).transpose([*range(rank - 2), -1, -2])
                inputs[at] = Spec(layout.shape, inputs[at].dtype, layout.strides, inputs[at].format)
        extras = [each for each in str(named.pop("extra", "")).split("+") if each]
        named |= dict(zip(extras[::-1], inputs[::-1], strict=False))
        inputs = inputs[: len(inputs) - len(extras)] + [1.5] * bool(named.pop("scalar_operand", 0))
        parameters = operator.__signature__.parameters
        out = named.pop("out", self.inputs[0].dtype)
        if "dtype" in parameters:
            named.setdefault("dtype", out)
        for key, parameter in parameters.items():
            if parameter.annotation is bool and key in named:
                named[key] = bool(named[key])
        if named.get("base") == "e":
            del named["base"]
        unused = [key for key in named if key not in parameters]
        named = {key: value for key, value in named.items() if key in parameters}
        return operator, operator.bind([inputs] if name == "concat" else inputs, named), unused


@dataclass
class Table:
    columns: list[str]
    rows: list[Row]


def read_table(path: Path) -> Table:
    records = list(read_csv(path))
    columns = records[0][1] if records else []
    keys = [column.strip().lower() for column in columns]
    if missing := [name for name in _NEEDED if name not in keys]:
        found = ", ".join(columns)[:200] or "nothing"
        raise ArgumentError(f"{path}: expected a column {missing[0]!r}, found {found}")
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise ArgumentError(f"{path}: the column {twice[0]!r} is there twice")
    rows = []
    for line, cells in records[1:]:
        where = f"{path}, line {line}"
        if any(cells[len(keys) :]):
            raise ArgumentError(f"{where}: expected {len(keys)} cells, found {len(cells)}")
        cells = (cells + [""] * len(keys))[: len(keys)]
        try:
            fields = {key: cell.strip() for key, cell in zip(keys, cells, strict=True)}
            rows.append(Row(where, cells, *_parse(fields)))
        except ValueError as error:
            raise ArgumentError(f"{where}: {error}") from None
    if not rows:
        raise ArgumentError(f"{path}: expected rows below the header, found none")
    return Table(columns, rows)


def read_csv(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line. The header shows which delimiter it has."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        header = text.lstrip().partition("\n")[0]
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=max(",;\t", key=header.count), strict=True
        )
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"{path}: expected UTF-8 text; save it as CSV UTF-8 ({error})"
        ) from None
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {reader.line_num}: {error}") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def _parse(fields: dict[str, str]) -> tuple[str, str, list[Spec], dict[str, Any], float | None]:
    shapes, dtypes = (fields[name].lower().split(";") for name in _NEEDED[1:])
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
    duration = (
        None if (text := fields.get("duration_us", "")).upper() in ("", "N/A") else _duration(text)
    )
    return fields.get("chip", ""), op, inputs, attributes, duration


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,12}( *x *[0-9]{1,12}){0,31}", text.strip()):
        raise ValueError(f"expected a shape such as 4x1024, found {text!r}")
    return tuple(map(int, text.split("x")))


def _attribute(key: str, text: str) -> Any:
    if key in _LISTS:  # such as 0-2-1, or -1
        if not re.fullmatch(r"-?\d+(--?\d+)*", text):
            raise ValueError(f"expected {key} such as 0-2-1, found {text!r}")
        return tuple(map(int, re.split(r"(?<=\d)-", text)))
    try:
        return msgspec.json.decode(text.lower(), type=bool | int | float)
    except msgspec.DecodeError:
        return text.upper() if key == "layout" else text.lower()


def _duration(text: str) -> float:
    try:
        if 0 < (us := float(text)) < math.inf:
            return us
    except ValueError:
        pass
    hint = "; write it with a decimal point and no separators" * ("," in text)
    raise ValueError(f"expected duration_us to be a number above 0, found {text!r}{hint}")
