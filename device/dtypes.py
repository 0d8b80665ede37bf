"""The vendor's element types and memory formats."""

import functools
import importlib.util
from enum import Enum, IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentError, Code

Array = NDArray[Any]


class DataType(Enum):
    """An element type, the vendor's `aclDataType`. Its `value` is the vendor's number.

    `DataType(x)` finds one by number, by name or by numpy type, such as `1`, "FLOAT16" or
    `np.float16`. It raises `ArgumentError` if Ascend has no such type.
    """

    size: int
    """What the vendor's `aclDataTypeSize` gives, which overstates sub-byte types."""
    bits: int
    """The true width of an element."""
    stored_bytes: int
    """The bytes that an element takes in the simulator's own RAM, at least 1."""
    _label: str | None

    def __new__(cls, number: Any, size: int = 0, bits: int = 0, label: str | None = None) -> Self:
        member = object.__new__(cls)
        member._value_ = number
        member._label = label
        member.size = size
        member.bits = bits
        member.stored_bytes = max(bits // 8, 1)
        return member

    UNDEFINED = -1, 0, 0, None
    FLOAT = 0, 4, 32, "float32"
    FLOAT16 = 1, 2, 16, "float16"
    INT8 = 2, 1, 8, "int8"
    INT32 = 3, 4, 32, "int32"
    UINT8 = 4, 1, 8, "uint8"
    INT16 = 6, 2, 16, "int16"
    UINT16 = 7, 2, 16, "uint16"
    UINT32 = 8, 4, 32, "uint32"
    INT64 = 9, 8, 64, "int64"
    UINT64 = 10, 8, 64, "uint64"
    DOUBLE = 11, 8, 64, "float64"
    BOOL = 12, 1, 8, "bool"
    STRING = 13, 0, 0, None
    COMPLEX64 = 16, 8, 64, "complex64"
    COMPLEX128 = 17, 16, 128, "complex128"
    BF16 = 27, 2, 16, "bfloat16"
    INT4 = 29, 1, 4, "int4"
    UINT1 = 30, 1, 1, "uint1"
    COMPLEX32 = 33, 4, 32, "complex32"
    HIFLOAT8 = 34, 1, 8, "hifloat8"
    FLOAT8_E5M2 = 35, 1, 8, "float8_e5m2"
    FLOAT8_E4M3FN = 36, 1, 8, "float8_e4m3fn"
    FLOAT8_E8M0 = 37, 1, 8, "float8_e8m0fnu"
    FLOAT6_E3M2 = 38, 8, 6, "float6_e3m2fn"
    FLOAT6_E2M3 = 39, 8, 6, "float6_e2m3fn"
    FLOAT4_E2M1 = 40, 8, 4, "float4_e2m1fn"
    FLOAT4_E1M2 = 41, 8, 4, None

    # Enum's own hash is slow, as it is written in Python, and the plan caches have types as keys.
    __hash__ = object.__hash__

    @functools.cached_property
    def numpy(self) -> np.dtype[Any] | None:
        """The matching numpy dtype, or None if no installed package has one."""
        if self._label is None or self._label in np.sctypeDict:
            return np.dtype(self._label) if self._label else None
        # ml_dtypes takes longer to import than all the rest, so it is imported only when needed.
        module = "en_dtypes" if self is DataType.HIFLOAT8 else "ml_dtypes"  # en_dtypes is optional
        if not importlib.util.find_spec(module):
            return None
        found: np.dtype[Any] = np.dtype(getattr(importlib.import_module(module), self._label))
        return found

    @functools.cached_property
    def stored(self) -> np.dtype[Any]:
        """The numpy dtype that holds the elements in host RAM: `numpy`, or else uint8.

        A sub-byte element takes a whole byte there, though device memory is counted packed.
        """
        return np.dtype(np.uint8) if self.numpy is None else self.numpy

    @classmethod
    def _missing_(cls, value: Any) -> "DataType":
        if isinstance(value, str) and (found := cls.__members__.get(value.upper())):
            return found
        try:
            if value is not None:  # numpy would take None for float64
                return (
                    _BY_LABEL[value]
                    if isinstance(value, str) and value in _BY_LABEL
                    else _from_numpy(np.dtype(value))
                )
        except (TypeError, ValueError, KeyError, SyntaxError):  # numpy raises the last for "01f4"
            pass
        raise ArgumentError(
            f"dtype: expected a type that Ascend has, such as float16 or int32, found {value!r}",
            Code.UNSUPPORTED_DATA_TYPE,
        )

    def __str__(self) -> str:
        return self._label or self.name.lower()


_BY_LABEL = {str(member): member for member in DataType}


@functools.cache
def _from_numpy(dtype: np.dtype[Any]) -> DataType:
    return _BY_LABEL[dtype.name]


def fixed_width(dtype: Any) -> DataType:
    """Find a `DataType`, and refuse one whose elements cannot be laid out in memory."""
    if not (found := dtype if type(dtype) is DataType else DataType(dtype)).bits:
        raise ArgumentError(
            f"dtype: expected a type of fixed width, found {found}", Code.UNSUPPORTED_DATA_TYPE
        )
    return found


def packed_bytes(count: int, dtype: DataType) -> int:
    return (count * dtype.bits + 7) // 8


def poison(dtype: DataType) -> int:
    """The byte that fills fresh memory: NaN in each float type that has one, else all ones."""
    return 0x80 if dtype is DataType.HIFLOAT8 else (1 << min(dtype.bits, 8)) - 1


class Format(IntEnum):
    """An `aclFormat`: what a tensor's axes mean. It is a label, and moves no element."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


BLOCKED_FORMATS = frozenset(f for f in Format if "C0" in f.name or "FRACTAL" in f.name)
