"""Reads a row of a profiler's kernel_details or op_summary as a call that npuloop can time.

A profile has no attributes, so they are read from the shapes. Where those allow several readings,
the commonest is taken: the last axis, and no transposition.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from ...device.dtypes import DataType, Format
from ...device.errors import ArgumentError
from ...device.layout import Shape
from ...kernels.catalogue.timed import TIMED
from ...kernels.definitions.spec import FLOATS, Spec
from .call import Call

_OUR_NAMES = {
    "matmul": "MatMul|Gemm",
    "batch_matmul": "BatchMatMul|TransposeBatchMatMul",
    "quant_matmul": "QuantBatchMatmul",
    "add": "Adds|Axpy|AssignAdd",
    "mul": "Muls|Neg|Square",
    "div": "RealDiv|Reciprocal",
    "copy": "TensorMove|Identity|Assign",
    "fill": "ZerosLike|OnesLike|Fills|MemSet",
    "gelu": "FastGelu",
    "swiglu": "SwiGlu|GeGlu",
    "silu": "Swish",
    "where": "Select",
    "argmax": "ArgMax|ArgMaxWithValue",
    "reduce_sum": "LpNorm|LpNormReduce|SquareSum",
    "reduce_max": "ReduceMin",
    "softmax": "LogSoftmax|ScaledMaskedSoftmax",
    "concat": "Pack",
    "add_rms_norm": "InplaceAddRmsNorm",
    "rotary_embedding": "RotaryPositionEmbedding|RotaryMul",
    "attention": "FlashAttentionScore",
    # These have a time, but are not in `npuloop.ops`.
    "attention_grad": "FlashAttentionScoreGrad",
    "norm_grad": "(Add)?(Rms|Layer|Deep)Norm(Grad|XBackprop)",
    "softmax_grad": "(Log|ScaledMasked)?SoftmaxGrad",
    "activation_grad": "(FastGelu|Gelu|SwiGlu|GeGlu|Swish|Silu|Mish)Grad",
    "elementwise": (
        "(Relu|LeakyRelu|Sigmoid|Tanh|Threshold)Grad|DropOutDoMask|MaskedFill|Addcmul|Addcdiv|Lerp"
        "|(RotaryPositionEmbedding|RotaryMul)Grad"
    ),
    "foreach": "Foreach.*",
    "optimizer": "Apply(Adam|AdamW|Momentum|Lamb)|AdamApplyOne.*",
    "slice": "Slice|StridedSlice|AsStrided|Split|SplitV|Unpack|Index|GatherNd",
    "scatter": (
        "EmbeddingDenseGrad|(Inplace)?IndexAdd|IndexPut|Scatter(Nd)?(Add|Update|Elements)|ViewCopy"
    ),
    "format_conversion": "TransData",
    "pool": "(Max|Avg)Pool(3D)?(Grad)?(WithArgmax)?",
    "convolution": "Conv2D(BackpropInput|BackpropFilter)?",
}
"""The vendor's types of kernel for each of our names. Any other is tried under its own name."""
_IN_PLACE_INPUTS = {"optimizer": 3}
"""How many inputs a kernel writes, if the profile gives it no outputs."""
_TENSOR_INPUTS = {
    "gather": 2,
    "reduce_sum": 1,
    "reduce_mean": 1,
    "reduce_max": 1,
    "transpose": 1,
    "argmax": 1,
    "layer_norm": 3,
    "softmax": 1,
}
"""How many inputs are operands. The vendor passes the axes as a further input."""
_STATISTICS = 8
_DTYPES = {"bf16": "bfloat16", "float": "float32", "double": "float64"}


Kernel = tuple[str, str, str, str]
"""A kernel's type, and then its shapes, data types and formats, each as "inputs -> outputs"."""


def parse(kernel: Kernel) -> Call:
    """Return the call that a kernel stands for, or raise ArgumentError if it has no shapes."""
    op = _operator_name(kernel[0])
    inputs, outputs = tensors_of(kernel)
    if not outputs:
        raise ArgumentError(f"{kernel[0]} has no shapes")
    if op in _READERS:
        return _READERS[op](op, kernel, inputs, outputs) or Call(
            "estimate", inputs, {}, (*outputs,)
        )
    inputs = outputs[:1] if op == "fill" else inputs[: _TENSOR_INPUTS.get(op)]
    if op in TIMED or not inputs:
        return Call(op if inputs else "estimate", inputs, {}, (*outputs,))
    if kernel[0].startswith("Axpy"):
        inputs = inputs[:2]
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
    elif op == "gelu" and "fast" in kernel[0].lower():
        attributes["approximate"] = "sigmoid"
    elif op in ("concat", "swiglu", "gather"):
        inputs = [spec for spec in inputs if op != "concat" or spec.shape] or inputs
        differs = (at for at, (a, b) in enumerate(zip(shapes[0], out, strict=False)) if a != b)
        attributes["dim"] = next(differs, 0)
    return Call(op, inputs, attributes, (*outputs,))


def with_what_it_clears(kernel: Kernel, following: Kernel) -> Kernel:
    """A MemSet has no shapes. It clears the last output of the next kernel, which adds into it."""
    if kernel[0] != "MemSet" or re.search(r"\d", kernel[1]):
        return kernel
    shape, dtype, format = (text.partition(" -> ")[2].rpartition(";")[2] for text in following[1:])
    return kernel[0], f" -> {shape}", f" -> {dtype}", f" -> {format}"


def tensors_of(kernel: Kernel) -> tuple[list[Spec], list[Spec]]:
    """Return a kernel's inputs and outputs. One with no outputs works in place."""
    inputs = _tensors(kernel, 0)
    written = _IN_PLACE_INPUTS.get(_operator_name(kernel[0]), 1)
    return inputs, _tensors(kernel, 2) or inputs[:written]


def _attention(op: str, kernel: Kernel, inputs: list[Spec], outputs: list[Spec]) -> Call | None:
    """The softmax's statistics are [batch, heads, queries, 8] in any layout, and give the sizes.

    A kernel that has a mask is taken to be causal.
    """
    found = (s for s in (*outputs, *inputs[3:]) if s.dtype is DataType.FLOAT and len(s.shape) == 4)
    statistics = next((spec for spec in found if spec.shape[3] == _STATISTICS), None)
    if not statistics or len(inputs) < 3 or not all(s.size for s in (statistics, *inputs[:3])):
        return None
    q, k, v = inputs[:3]
    batch, heads, length, _ = statistics.shape
    width = max(q.size // (batch * heads * length), 1)
    if len(k.shape) == 4 and len(q.shape) == 4:
        groups = k.shape[1 if q.shape[1:3] == (heads, length) else 2]
    else:
        groups = max(math.prod(k.shape[-1:]) // width, 1)
    keys = max(k.size // (batch * groups * width), 1)
    value_width = max(v.size // (batch * groups * keys), 1)
    has_mask = any(spec.dtype is DataType.BOOL and spec.size > 1 for spec in inputs)
    causal = has_mask and length <= keys
    if op == "attention_grad":
        sizes = {"heads": heads, "groups": groups, "widths": (width, value_width)}
        sequences = ((length, keys),) * min(batch, 2**16)
        return Call(op, inputs, {"sequences": sequences, "causal": causal, **sizes}, (*outputs,))
    shapes = (length, heads, width), (keys, groups, width), (keys, groups, value_width)
    operands = [Spec((batch, *shape), q.dtype) for shape in shapes]
    return Call(op, operands, {"causal": causal}, (*outputs,))


def _convolution(op: str, kernel: Kernel, inputs: list[Spec], outputs: list[Spec]) -> Call | None:
    """Images are [batch, C1, height, width, C0], and filters [C1 * window, N1, 16, C0]."""
    tensors = [spec for spec in (*inputs, *outputs) if spec.dtype in FLOATS]
    images = [spec for spec in tensors if len(spec.shape) == 5]
    weights = next((spec.shape for spec in tensors if len(spec.shape) == 4), None)
    if len(images) < 2 or not weights:
        return None
    batch, _, height, width, _ = images[0 if "Input" in kernel[0] else 1].shape
    sizes = {"depth": weights[0] * weights[3], "filters": weights[1] * weights[2]}
    attributes = {"batch": batch, "positions": batch * height * width, **sizes}
    return Call(
        op, [spec for spec in inputs if spec.dtype in FLOATS] or inputs, attributes, (*outputs,)
    )


def _pool(op: str, kernel: Kernel, inputs: list[Spec], outputs: list[Spec]) -> Call | None:
    """The indices of the maxima have an axis for the places of the window. If not, it is 3 x 3."""
    images = [
        spec.shape for spec in (*inputs, *outputs) if len(spec.shape) == 5 and spec.dtype in FLOATS
    ]
    if not images or not inputs:
        return None
    indices = [spec.shape for spec in (*inputs, *outputs) if spec.dtype is DataType.UINT16]
    window = indices[0][2] if indices and len(indices[0]) > 2 else 9
    width = min(shape[3] for shape in images)
    floats = ([spec for spec in side if spec.dtype in FLOATS] or side for side in (inputs, outputs))
    return Call(op, next(floats), {"window": window, "width": width}, (*next(floats),))


def _conversion(op: str, kernel: Kernel, inputs: list[Spec], outputs: list[Spec]) -> Call:
    return Call(op, inputs, {"of_filters": "FRACTAL_Z" in kernel[3].upper()}, (*outputs,))


_READERS: dict[str, Callable[[str, Kernel, list[Spec], list[Spec]], Call | None]] = {
    "attention": _attention,
    "attention_grad": _attention,
    "convolution": _convolution,
    "pool": _pool,
    "format_conversion": _conversion,
}


@functools.lru_cache(1024)
def _operator_name(vendor_type: str) -> str:
    """Translate the vendor's type of kernel, such as "MatMulV2", into our name for it."""
    plain = re.sub(r"(?<=[a-z])(V\d|D|V\dD)$", "", vendor_type)
    for name, types in _OUR_NAMES.items():
        if re.fullmatch(f"({types})(V\\d)?D?", vendor_type, re.I):
            return name
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).lower()


def _tensors(kernel: Kernel, side: int) -> list[Spec]:
    """Describe a kernel's inputs if `side` is 0, and its outputs if it is 2."""
    shapes, dtypes, formats = (text.partition(" -> ")[side].split(";") for text in kernel[1:])
    specs = []
    for shape, dtype, format in zip(shapes, dtypes, formats + [""] * len(shapes), strict=False):
        name = dtype.strip().lower().removeprefix("dt_")
        if (
            name in ("", "n/a", "undefined") or format == "NULL"
        ):  # an optional input that was left out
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
