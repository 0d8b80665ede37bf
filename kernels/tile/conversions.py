"""What a copy may do to elements on their way out of L0C, or into the bias table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from ...device.chip import Chip
from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code, whole_number
from ...device.memory import View
from ...scheduler.api.copies import to_element
from .instructions import cast

_F16, _BF16, _F32, _I32 = DataType.FLOAT16, DataType.BF16, DataType.FLOAT, DataType.INT32
_BYTES = (DataType.INT8, DataType.UINT8)
# For each dtype in L0C: the dtypes that fixpipe can scale it to, and those that a chip with
# `cube_has_more_conversions` adds.
_SCALED = {_I32: (_F16, *_BYTES), _F32: _BYTES}
_MORE_SCALED = {_I32: (_BF16,), _F32: (_F16, _BF16, _F32)}

# The fields of the vendor's 64-bit quantization parameter, each as (lowest bit, width).
_SCALE = 13, 19  # a float32 without its last 13 bits
_SHIFT = 32, 4  # one less than the bits to shift by
_SHIFTS = 36, 1
_OFFSET = 37, 9  # in two's complement
_IS_SIGNED = 46, 1
_LEAST_OFFSET, _MOST_OFFSET = -256, 255


class Conversion(Struct, frozen=True):
    """A function of a copy's elements, with the further memory that it reads and its extra time."""

    function: Callable[[Array], Array]
    reads: tuple[View, ...] = ()
    ns: float = 0


def conversion_in_copy(
    chip: Chip, dst: DataType, src: DataType, target: str, relu: bool = False
) -> Conversion:
    """The conversion, with no scale, of a copy from L0C or to the bias table."""
    if target == "bt":
        floats = (_F16, _BF16, _F32) if chip.cube_has_more_conversions else (_F16, _F32)
        if not (dst is src is _I32 or (dst is _F32 and src in floats)):
            raise ArgumentError(
                f"copy: the bias table expects int32 from int32, or float32 from {_listed(floats)};"
                f" found {dst} from {src}",
                Code.UNSUPPORTED_DATA_TYPE,
            )
    elif dst is not src and not (src is _F32 and dst in (_F16, _BF16)):
        hint = " without a scale" if dst in _scaled_dtypes(chip, src) else ""
        why = f"fixpipe cannot convert {src} to {dst}{hint}"
        raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
    return Conversion(_relu if relu else np.asarray)


def scale_by_number(
    chip: Chip, dst: DataType, src: DataType, relu: bool, scale: Any, offset: Any
) -> Conversion:
    """Fixpipe's scalar modes, such as `DEQF16` and `REQ8`."""
    _check_scaled(chip, dst, src)
    factor = to_element(scale, _F32.stored, "fixpipe scale")
    if not np.isfinite(factor) or 0 < abs(factor) < np.finfo(np.float32).tiny:
        raise ArgumentError(f"fixpipe scale: expected 0 or a normal float32, found {scale!r}")
    offset = whole_number(offset, "fixpipe offset", _LEAST_OFFSET, _MOST_OFFSET)
    if offset and dst not in _BYTES:
        raise ArgumentError(f"fixpipe: an offset expects a result of int8 or uint8, found {dst}")
    parameter = int(factor.view(np.uint32))
    parameter |= (offset % 2 ** _OFFSET[1]) << _OFFSET[0]
    parameter |= (dst is DataType.INT8) << _IS_SIGNED[0]
    parameters = np.array([parameter], np.uint64)
    return Conversion(lambda values: _scale(chip, values, parameters, dst, relu))


def scale_by_column(
    chip: Chip, dst: DataType, src: DataType, relu: bool, table: View
) -> Conversion:
    """Fixpipe's vector modes, such as `VDEQF16`. It first loads `table` from L1."""
    _check_scaled(chip, dst, src)
    ns = table.nbytes / chip.table_bytes_a_cycle * 1000 / chip.clock_mhz
    return Conversion(lambda values: _scale(chip, values, table.array(), dst, relu), (table,), ns)


def _scale(chip: Chip, values: Array, parameters: Array, dst: DataType, relu: bool) -> Array:
    """Apply one quantization parameter to all columns, or one to each."""

    def field(lowest: int, width: int) -> Array:
        found: Array = (parameters >> lowest) % 2**width
        return found.astype(np.int64)

    if relu:
        values = _relu(values)
    if values.dtype == np.int32 and not chip.cube_has_more_conversions and field(*_SHIFTS).any():
        shifted = cast(values >> (field(*_SHIFT) + 1), np.dtype(np.int16), "none")
        values = np.where(field(*_SHIFTS), shifted, values)
    factors = (field(*_SCALE) << _SCALE[0]).astype(np.uint32).view(np.float32)
    scaled: Array = values.astype(np.float32) * factors
    if dst not in _BYTES:
        return scaled
    offsets = (field(*_OFFSET) ^ -_LEAST_OFFSET) + _LEAST_OFFSET  # which extends the sign
    whole = np.clip(np.rint(np.nan_to_num(scaled)), _LEAST_OFFSET, _MOST_OFFSET) + offsets
    least = -128 * field(*_IS_SIGNED)
    in_range: Array = np.clip(whole, least, least + 255)
    return in_range.astype(np.int16).astype(dst.stored)


def _relu(values: Array) -> Array:
    positive: Array = np.maximum(values, 0)
    return positive


def _scaled_dtypes(chip: Chip, src: DataType) -> tuple[DataType, ...]:
    more = _MORE_SCALED.get(src, ()) if chip.cube_has_more_conversions else ()
    return (*_SCALED.get(src, ()), *more)


def _check_scaled(chip: Chip, dst: DataType, src: DataType) -> None:
    if dst not in (expected := _scaled_dtypes(chip, src)):
        why = f"fixpipe: {chip.name} scales {src} to {_listed(expected) or 'nothing'}; found {dst}"
        raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)


def _listed(dtypes: tuple[DataType, ...]) -> str:
    return " or ".join(map(str, dtypes))
