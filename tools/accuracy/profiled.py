"""A row of a profiler's kernel_details or op_summary, as a call of one of our operators.

A profile has no attributes, so they are read from the shapes. Where those allow several readings,
the commonest is taken: the last axis, and no transposition.
"""

import itertools
import re
from typing import Any

from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError
from ...device.layout import Shape
from ...kernels.operators.problem import Spec
from ...scheduler.io.csvs import Record
from ..traces.imports.tables import cell

_ALIASES = {
    "mat_mul": "matmul", "batch_mat_mul": "batch_matmul", "real_div": "div", "muls": "mul",
    "adds": "add", "axpy": "add", "tensor_move": "copy", "zeros_like": "fill", "ones_like": "fill",
    "fast_gelu": "gelu", "swi_glu": "swiglu", "swish": "silu", "select": "where",
    "arg_max": "argmax", "quant_batch_matmul": "quant_matmul",
    "inplace_add_rms_norm": "add_rms_norm",
}  # fmt: skip
_TAKES = {
    "gather": 2,
    "reduce_sum": 1,
    "reduce_mean": 1,
    "reduce_max": 1,
    "transpose": 1,
    "argmax": 1,
}
_DTYPES = {"bf16": "bfloat16", "float": "float32", "double": "float64"}


def parse(record: Record) -> tuple[str, list[Spec], dict[str, Any]]:
    """Raises ArgumentError for a row that does not say enough."""
    words = re.sub(
        r"(?<=[a-z])(?=[A-Z])",
        "_",
        re.sub(r"(?<=[a-z])(V\d|D|V\dD)$", "", cell(record, "type") or ""),
    ).lower()
    op = {k.replace("_", ""): v for k, v in _ALIASES.items()}.get(
        re.sub(r"_|v\d$", "", words), words
    )
    inputs, outputs = _tensors(record, "input"), _tensors(record, "output")
    if not outputs or not (inputs := outputs[:1] if op == "fill" else inputs[: _TAKES.get(op)]):
        raise ArgumentError(f"{cell(record, 'type')} has no shapes")
    shapes, out = [spec.shape for spec in inputs], outputs[0].shape
    attributes: dict[str, Any] = {"out": str(outputs[0].dtype)}
    if op in ("add", "mul") and len(inputs) == 1:
        attributes["scalar_operand"] = 1
    elif "matmul" in op and len(shapes) > 1 and min(map(len, (*shapes[:2], out))) > 1:
        fits = (
            {"trans_a": a, "trans_b": b}
            for a, b in itertools.product((0, 1), repeat=2)
            if (shapes[0][a - 2], shapes[1][-1 - b]) == out[-2:]
            and shapes[0][-1 - a] == shapes[1][b - 2]
        )
        attributes |= next(fits, {})
    elif op.startswith("reduce"):
        attributes["dims"] = _missing_axes(shapes[0], out)
    elif op == "transpose":
        attributes["perm"] = _permutation(shapes[0], out)
    elif op in ("concat", "swiglu", "gather"):
        inputs = [spec for spec in inputs if op != "concat" or spec.shape] or inputs
        differs = (at for at, (a, b) in enumerate(zip(shapes[0], out, strict=False)) if a != b)
        attributes["dim"] = next(differs, 0)
    return op, inputs, attributes


def _tensors(record: Record, end: str) -> list[Spec]:
    shapes, dtypes, formats = (
        record.fields.get(end + column, "").strip('"').split(";")
        for column in ("shapes", "datatypes", "formats")
    )
    specs = []
    for shape, dtype, format in zip(shapes, dtypes, formats + [""] * len(shapes), strict=False):
        name = dtype.strip().lower().removeprefix("dt_")
        if name in ("", "n/a", "undefined"):  # an optional input that was left out
            continue
        if not re.fullmatch(r"(\d{1,12}(,\d{1,12}){0,31})?", shape := shape.strip()):
            raise ArgumentError(f"expected a shape such as 4,1024, found {shape!r}")
        sizes = tuple(int(size) for size in shape.split(",") if size)
        if blocked := "NZ" in format.upper() and len(sizes) >= 4:
            *batch, columns, rows, height, width = sizes
            sizes = (*batch, rows * height, columns * width)
        blocked = blocked and "mul" in (cell(record, "type") or "").lower()[3:]
        specs.append(
            Spec(
                sizes,
                DataType(_DTYPES.get(name, name)),
                None,
                Format.FRACTAL_NZ if blocked else Format.ND,
            )
        )
    return specs


def _missing_axes(shape: Shape, out: Shape) -> tuple[int, ...]:
    if len(out) == len(shape):
        return tuple(at for at, (a, b) in enumerate(zip(shape, out, strict=True)) if a != b)
    kept, axes = list(out), []
    for at, size in enumerate(shape):
        kept.pop(0) if kept[:1] == [size] else axes.append(at)
    return tuple(axes)


def _permutation(shape: Shape, out: Shape) -> tuple[int, ...] | None:
    if sorted(shape) != sorted(out) or shape == out:
        return None
    left = list(range(len(shape)))
    return tuple(left.pop([shape[at] for at in left].index(size)) for size in out)
