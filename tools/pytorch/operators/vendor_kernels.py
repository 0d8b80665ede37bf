"""The ATen operators that torch_npu runs as several kernels, as its profiles show them."""

import math
from typing import Any, NamedTuple

from ....device.dtypes import DataType
from ....device.layout import Layout
from ....device.units import ceil_div, round_up
from ....kernels.definitions.spec import HALVES, Spec
from ...prices.call import Call

MAIN = ""
"""The name of the step that is the operator itself."""
_BLOCK_BYTES = 32


class Step(NamedTuple):
    """One kernel, under the vendor's name for it."""

    name: str
    call: Call


def _step(name: str, kind: str, inputs: list[Spec], *outputs: Spec, **attributes: Any) -> Step:
    return Step(name, Call(kind, inputs, attributes, outputs))


def dense(spec: Spec) -> Spec:
    return Spec(spec.shape, spec.dtype)


def order_in_memory(spec: Spec) -> list[int] | None:
    """Return the axes from the outermost to the innermost, if the tensor has no gaps or repeats."""
    layout = spec.layout
    order = sorted(range(len(spec.shape)), key=lambda axis: -layout.strides[axis])
    return order if not order or layout.transpose(order).contiguous else None


def made_contiguous(spec: Spec) -> Step:
    """The vendor's operators take dense inputs, so a view is first copied."""
    if order := order_in_memory(spec):
        stored = Spec(tuple(spec.shape[axis] for axis in order), spec.dtype)
        perm = tuple(map(order.index, range(len(order))))
        return _step("Transpose", "transpose", [stored], dense(spec), perm=perm)
    if 0 in spec.layout.strides:
        return _step("BroadcastTo", "fill", [dense(spec)], dense(spec))
    return _step("Slice", "slice", [dense(spec)], dense(spec))


def written_to_view(spec: Spec) -> Step:
    return _step("ViewCopy", "copy", [spec], dense(spec))


def cast(spec: Spec, dtype: DataType) -> Step:
    return _step("Cast", "cast", [dense(spec)], Spec(spec.shape, dtype), out=dtype)


def mixes_without_cast(name: str, dtype: DataType, result: DataType) -> bool:
    return name in ("add", "mul") and dtype in HALVES and result is DataType.FLOAT


def _in_blocks(image: Spec) -> Spec:
    """Return an image in the format NC1HWC0, whose channels are padded to whole blocks."""
    batch, channels, *places = image.shape
    block = _BLOCK_BYTES // image.dtype.stored_bytes
    return Spec((batch, ceil_div(channels, block), *places, block), image.dtype)


def _to_blocks(image: Spec) -> Step:
    return _step("TransData", "format_conversion", [dense(image)], _in_blocks(image))


def _from_blocks(image: Spec) -> Step:
    return _step("TransData", "format_conversion", [_in_blocks(image)], dense(image))


def _converted_filters(weight: Spec) -> Step:
    return _step("TransData", "format_conversion", [dense(weight)], dense(weight), of_filters=True)


def _multiplied(name: str, a: dict[str, Any], result: Spec, *tensors: Spec) -> Step:
    """`result` is that of the forward pass. `tensors` are this kernel's inputs and its output."""
    weight = a["weight"]
    places = a["input"] if a["transposed"] else result
    depth = round_up(weight.shape[1], _BLOCK_BYTES // weight.dtype.stored_bytes)
    sizes = {
        "batch": places.shape[0],
        "positions": places.shape[0] * math.prod(places.shape[2:]),
        "depth": depth * math.prod(weight.shape[2:]),
        "filters": weight.shape[0],
    }
    *inputs, output = (dense(each) if each is weight else _in_blocks(each) for each in tensors)
    return _step(name, "convolution", inputs, output, **sizes)


def convolution(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    x, weight, y = a["input"], a["weight"], outputs[0]
    main = _multiplied(MAIN, a, y, x, weight, y)
    return [_to_blocks(x), _converted_filters(weight), main, _from_blocks(y)]


def convolution_backward(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    dy, x, weight = a["grad_output"], a["input"], a["weight"]
    wants_input, wants_weight, wants_bias = a["output_mask"]
    steps: list[Step] = []
    if wants_input:
        name = "Conv2DBackpropInput" if wants_weight else MAIN
        product = _multiplied(name, a, dy, weight, dy, x)
        steps += _to_blocks(dy), _converted_filters(weight), product, _from_blocks(x)
    if wants_weight:
        cleared = _step("MemSet", "fill", [dense(weight)], dense(weight))
        product = _multiplied(MAIN, a, dy, x, dy, weight)
        steps += _to_blocks(x), _to_blocks(dy), cleared, product, _converted_filters(weight)
    if wants_bias:
        rows = Spec((*dy.shape[:2], math.prod(dy.shape[2:])), dy.dtype)
        name = "ReduceSum" if steps else MAIN
        steps.append(_step(name, "reduce_sum", [rows], Spec(dy.shape[1:2], dy.dtype), dims=(0, 2)))
    return steps


def pool(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    """Two-dimensional pooling, or its gradient."""
    inputs, y = [a[name] for name in ("self", "grad_output") if name in a], outputs[0]
    if len(y.shape) != 4:
        return []
    window = a["kernel_size"][0] * a["kernel_size"][-1]
    width = min(each.shape[-1] for each in (*inputs, y))
    main = _step(
        MAIN, "pool", [*map(_in_blocks, inputs)], _in_blocks(y), window=window, width=width
    )
    return [*map(_to_blocks, inputs), main, _from_blocks(y)]


def adaptive_pool(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    """Adaptive pooling and its gradient work on images whose channels are the last axis."""
    x, y = dense(a.get("grad_output", a["self"])), dense(outputs[0])
    if len(x.shape) != 4:
        return []
    x_last, y_last = (Spec((s.shape[0], *s.shape[2:], s.shape[1]), s.dtype) for s in (x, y))
    return [
        _step("Transpose", "transpose", [x], x_last, perm=(0, 2, 3, 1)),
        _step(MAIN, "estimate", [x_last], y_last),
        _step("Transpose", "transpose", [y_last], y, perm=(0, 3, 1, 2)),
    ]


def dropout(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    """The mask has a bit for each element."""
    mask = Spec((ceil_div(outputs[0].size, 8),), DataType.UINT8)
    main = _step(MAIN, "elementwise", [dense(a["input"]), mask], dense(outputs[0]))
    return [_step("GenBitMask", "fill", [mask], mask), main]


def embedding_backward(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    table = dense(outputs[0])
    main = _step(MAIN, "scatter", [dense(a["grad_output"])], table)
    return [_step("MemSet", "fill", [table], table), main]


def attention_backward(a: dict[str, Any], outputs: list[Spec]) -> list[Step]:
    """The tensors have the axes BNSD."""
    inputs = [dense(a[name]) for name in ("query", "key", "value", "grad_out", "out")]
    (batch, heads, queries, width), (_, groups, keys, value_width) = (
        inputs[0].shape,
        inputs[2].shape,
    )
    sizes = {"sequences": ((queries, keys),) * batch, "heads": heads, "groups": groups}
    causal = a["is_causal"] and queries <= keys
    return [attention_gradient(inputs, outputs, (width, value_width), causal, **sizes)]


def attention_gradient(
    inputs: list[Spec], outputs: list[Spec], widths: tuple[int, int], causal: bool, **sizes: Any
) -> Step:
    return _step(MAIN, "attention_grad", inputs, *outputs, widths=widths, causal=causal, **sizes)


def is_matrix(spec: Spec) -> bool:
    """The cube reads a matrix as it is, even if it is transposed."""
    rank = len(spec.shape)
    swapped: Layout | None = spec.layout.transpose([*range(rank - 2), -1, -2]) if rank > 1 else None
    return bool(swapped and swapped.contiguous) or 0 in spec.layout.strides[:-2]
