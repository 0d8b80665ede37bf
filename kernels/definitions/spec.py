"""The description of a tensor, and the rules by which shapes and dtypes combine."""

import math

import numpy as np
from msgspec import Struct

from ...device.dtypes import Array, DataType, Format
from ...device.layout import Layout, Shape

HALVES = (DataType.FLOAT16, DataType.BF16)
FLOATS = (DataType.FLOAT, *HALVES)
INDICES = (DataType.INT32, DataType.INT64)


class Spec(Struct, frozen=True):
    """The description of a tensor, without its memory or its values.

    Attributes:
        shape: The size of each axis.
        dtype: The type of the elements.
        strides: The step along each axis, in elements. None means that the tensor is dense.
        format: The memory format.
    """

    shape: Shape
    dtype: DataType
    strides: tuple[int, ...] | None = None
    format: Format = Format.ND

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes. An element of a sub-byte type counts as one byte."""
        return self.size * self.dtype.stored_bytes

    @property
    def layout(self) -> Layout:
        """The shape with its strides, which are those of a dense tensor if none were given."""
        return Layout(self.shape, self.strides) if self.strides else Layout.dense(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to, or raise ValueError."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        found = " and ".join(map(str, shapes))
        raise ValueError(f"expected shapes that broadcast together, found {found}") from None


def is_inexact(dtype: DataType) -> bool:
    return "float" in str(dtype) or "complex" in str(dtype)


def promoted_type(*specs: Spec) -> DataType:
    """Return the common dtype. A float wins over any integer; float16 and bfloat16 give float32."""
    dtypes = {spec.dtype for spec in specs}
    dtypes = set(filter(is_inexact, dtypes)) or dtypes
    if len(dtypes) == 1:
        return dtypes.pop()
    try:
        return DataType(np.result_type(*(compute_type(dtype).stored for dtype in dtypes)))
    except TypeError:
        raise ValueError(f"expected dtypes that mix, found {', '.join(map(str, specs))}") from None


def compute_type(dtype: DataType) -> DataType:
    """Return the dtype in which `dtype` is computed.

    Half precision goes through float32, as on the chip. numpy's float16 is also far slower.
    """
    return DataType.FLOAT if dtype in HALVES else dtype


def widened(array: Array) -> Array:
    """Return half precision as float32, and any other array as it is."""
    return array.astype(np.float32) if DataType(array.dtype) in HALVES else array


def require_floats(*specs: Spec | None) -> DataType:
    """Return the common dtype of the tensors, or raise ValueError if one is not a float."""
    given = [spec for spec in specs if spec]
    if not all("float" in str(spec.dtype) for spec in given):
        raise ValueError(f"expected floats, found {', '.join(map(str, given))}; use ops.cast")
    return promoted_type(*given)
