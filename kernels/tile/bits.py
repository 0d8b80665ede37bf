"""Views by bits: one dtype reinterpreted as another, and int4, which has two elements in a byte.

A core's own memories hold int4 as the chip does, with the first of two elements in the low half of
their byte. Such a view is "packed": its layout counts elements, but its buffer holds bytes. So use
`read` and `write` here for its values, and `stored` for the bytes that an instruction touches.
An int4 tensor that the host allocated is not packed: the simulator gives each element a byte.
"""

from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout
from ...device.memory import View

INT4 = DataType.INT4


def kernel_dtype(dtype: Any) -> DataType:
    """Find a `DataType`, and refuse one that kernels do not model."""
    found = DataType(dtype)
    if found.numpy is None or (found.bits < 8 and found is not INT4):
        raise ArgumentError(f"kernels do not model {found}", Code.UNSUPPORTED_DATA_TYPE)
    return found


def reinterpret(view: View, dtype: DataType) -> View:
    """View the same bytes as `dtype`. If its width differs, so does the size of the last axis."""
    layout = view.layout
    old, new = view.dtype.bits, dtype.bits
    if view.buffer.dtype.bits < 8 and dtype is not view.dtype:
        raise ArgumentError(
            f"reinterpret: expected a tensor allocated in whole bytes, found one of {view.dtype}; "
            "allocate it as int8, or reinterpret a copy in the core's own memory",
            Code.UNSUPPORTED_DATA_TYPE,
        )
    if old == new:  # `View.array` takes the buffer's own `Layout` object to mean its own dtype
        return View(view.buffer, dtype, Layout(layout.shape, layout.strides, layout.offset))
    *outer, (length, step) = list(zip(layout.shape, layout.strides, strict=True)) or [(1, 1)]
    if length > 1 and step != 1:
        why = f"reinterpret: expected a last axis of stride 1, found the strides {layout.strides}"
        raise ArgumentError(why)
    counts = {"rows": [length], "a start": [layout.offset]}
    counts["a row pitch"] = [stride for size, stride in outer if size > 1]
    for what, each in counts.items():
        if partial := [count for count in each if count * old % new]:
            raise ArgumentError(
                f"reinterpret: expected {what} of whole {dtype} elements, "
                f"found {partial[0]} {view.dtype} elements",
                Code.MISALIGNED,
            )
    shape = (*(size for size, _ in outer), length * old // new)
    strides = (*(stride * old // new for _, stride in outer), 1)
    return View(view.buffer, dtype, Layout(shape, strides, layout.offset * old // new))


def byte_layout(layout: Layout) -> tuple[Layout, int]:
    """The layout of the bytes of an int4 view, and the axis along which its elements pair up."""
    if not layout.size:
        return layout, -1
    axes = list(zip(layout.shape, layout.strides, strict=True))
    odd = [axis for axis, (size, stride) in enumerate(axes) if size > 1 and stride % 2]
    if len(odd) != 1 or axes[odd[0]][0] % 2 or axes[odd[0]][1] != 1 or layout.offset % 2:
        raise ArgumentError(
            "int4: expected rows that start and end on whole bytes, found the shape "
            f"{layout.shape} with the strides {layout.strides} from element {layout.offset}",
            Code.MISALIGNED,
        )
    [paired] = odd
    axes = [(size, stride // 2) for size, stride in axes]
    axes[paired] = layout.shape[paired] // 2, 1
    shape, strides = zip(*axes, strict=True)
    return Layout(shape, strides, layout.offset // 2), paired


def stored(view: View) -> View:
    """The view that the checks judge: the bytes of a packed view, or else the view itself."""
    if not _is_packed(view):
        return view
    return View(view.buffer, DataType.INT8, byte_layout(view.layout)[0])


def read(view: View) -> Array:
    """The elements of a view. Those of int4 are a copy, as int8."""
    if view.dtype is not INT4:
        return view.array()
    if not _is_packed(view):
        return view.array().astype(np.int8)
    values = np.empty(view.layout.shape, np.int8)
    pairs, low, high = _halves(view, values)
    low[...] = (pairs << 4) >> 4  # the shift to the right extends the sign
    high[...] = pairs >> 4
    return values


def write(view: View, values: Array) -> None:
    """Set all the elements of a view. For int4, `values` are int8 from -8 to 7."""
    if _is_packed(view):
        pairs, low, high = _halves(view, values)
        pairs[...] = (low & 15) | (high << 4)
    else:
        view.array(overwrite=True)[...] = values


def _is_packed(view: View) -> bool:
    return view.dtype is INT4 and view.buffer.dtype is not INT4


def _halves(view: View, values: Array) -> tuple[Array, Array, Array]:
    """The bytes of a packed view, and the parts of `values` that go in their low and high bits."""
    layout, axis = byte_layout(view.layout)
    pairs = View(view.buffer, DataType.INT8, layout).array().swapaxes(axis, 0)
    if not values.size:
        return pairs, pairs, pairs
    values = values.swapaxes(axis, 0)
    return pairs, values[0::2], values[1::2]
