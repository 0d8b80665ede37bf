"""Reads a row of a profiler's kernel_details or op_summary as a call of one of `npuloop.ops`.

A profile has no attributes, so they are read from the shapes. Where those allow several readings,
the commonest is taken: the last axis, and no transposition.
"""

import itertools
import re
from typing import Any

from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError
from ...device.layout import Shape
from ...kernels.definitions.spec import Spec
from .call import Call

_ALIASES = {
    "mat_mul": "matmul", "batch_mat_mul": "batch_matmul", "real_div": "div", "muls": "mul",
    "adds": "add", "axpy": "add", "tensor_move": "copy", "zeros_like": "fill", "ones_like": "fill",
    "fast_gelu": "gelu", "swi_glu": "swiglu", "swish": "silu", "select": "where",
    "arg_max": "argmax", "quant_batch_matmul": "quant_matmul",
    "inplace_add_rms_norm": "add_rms_norm",
}  # fmt: skip
_TENSOR_INPUTS = {
    "gather": 2,
    "reduce_sum": 1,
    "reduce_mean": 1,
    "reduce_max": 1,
    "transpose": 1,
    "argmax": 1,
}
"""How many inputs are operands. The vendor passes the axes as a further input."""
_DTYPES = {"bf16": "bfloat16", "float": "float32", "double": "float64"}


Kernel = tuple[str, str, str, str]
"""A kernel's type, and then its shapes, data types and formats, each as "inputs -> outputs"."""


def parse(kernel: Kernel) -> Call:
    """Return the call that a kernel stands for, or raise ArgumentError if it has no shapes."""
    op = _operator_name(kernel[0])
    inputs, outputs = _tensors(kernel, 0), _tensors(kernel, 2)
    if not outputs or not (
        inputs := outputs[:1] if op == "fill" else inputs[: _TENSOR_INPUTS.get(op)]
    ):
        raise ArgumentError(f"{kernel[0]} has no shapes")
    shapes = [spec.shape for spec in inputs]
    out = outputs[0].shape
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
    return Call(op, inputs, attributes)


def _operator_name(vendor_type: str) -> str:
    """Translate the vendor's type of operator, such as "MatMulV2", into a name in `npuloop.ops`."""
    unversioned = re.sub(r"(?<=[a-z])(V\d|D|V\dD)$", "", vendor_type)
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unversioned).lower()
    aliases = {alias.replace("_", ""): name for alias, name in _ALIASES.items()}
    return aliases.get(re.sub(r"_|v\d$", "", snake_case), snake_case)


def _tensors(kernel: Kernel, side: int) -> list[Spec]:
    """Describe a kernel's inputs if `side` is 0, and its outputs if it is 2."""
    shapes, dtypes, formats = (text.partition(" -> ")[side].split(";") for text in kernel[1:])
    specs = []
    for shape, dtype, format in zip(shapes, dtypes, formats + [""] * len(shapes), strict=False):
        name = dtype.strip().lower().removeprefix("dt_")
        if name in ("", "n/a", "undefined"):  # an optional input that was left out
            continue
        if not re.fullmatch(r"(\d{1,12}(,\d{1,12}){0,31})?", shape := shape.strip()):
            raise ArgumentError(f"expected a shape such as 4,1024, found {shape!r}")
        sizes = tuple(int(size) for size in shape.split(",") if size)
        if is_nz := "NZ" in format.upper() and len(sizes) >= 4:
            *batch, columns, rows, height, width = sizes
            sizes = (*batch, rows * height, columns * width)
        is_nz = is_nz and "mul" in kernel[0].lower()[3:]
        specs.append(
            Spec(
                sizes,
                DataType(_DTYPES.get(name, name)),
                None,
                Format.FRACTAL_NZ if is_nz else Format.ND,
            )
        )
    return specs


def _missing_axes(shape: Shape, out: Shape) -> tuple[int, ...]:
    """Return the axes that a reduction from `shape` to `out` has reduced."""
    if len(out) == len(shape):
        return tuple(at for at, (a, b) in enumerate(zip(shape, out, strict=True)) if a != b)
    kept = list(out)
    axes = []
    for at, size in enumerate(shape):
        if kept[:1] == [size]:
            kept.pop(0)
        else:
            axes.append(at)
    return tuple(axes)


def _permutation(shape: Shape, out: Shape) -> tuple[int, ...] | None:
    """Return an order of axes that turns `shape` into `out`, or None if the shapes do not tell."""
    if sorted(shape) != sorted(out) or shape == out:
        return None
    left = list(range(len(shape)))
    return tuple(left.pop([shape[at] for at in left].index(size)) for size in out)
