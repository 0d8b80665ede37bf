"""The vendor's element types and memory formats."""

import importlib.util
from enum import Enum, IntEnum
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentError, Code

Array = NDArray[Any]

# From the `hifloat8` extra, if it is installed.
_hifloat8 = importlib.util.find_spec("en_dtypes") and importlib.import_module("en_dtypes").hifloat8


class DataType(Enum):
    """An `aclDataType`. `DataType(x)` finds one by number, name or numpy type."""

    size: int
    """What the vendor's `aclDataTypeSize` gives, which overstates sub-byte types."""
    bits: int
    """The true width of an element."""
    numpy: np.dtype[Any] | None
    stored: np.dtype[Any]
    """How elements lie in host RAM. Sub-byte ones are kept a byte each, though accounted packed."""
    stored_bytes: int

    def __new__(cls, number: Any, size: int = 0, bits: int = 0, numpy: Any = None) -> Self:
        member = object.__new__(cls)
        member._value_ = number
        member.size, member.bits = size, bits
        member.numpy = None if numpy is None else np.dtype(numpy)
        member.stored = np.dtype(numpy or np.uint8)
        member.stored_bytes = member.stored.itemsize
        return member

    UNDEFINED = -1, 0, 0, None
    FLOAT = 0, 4, 32, np.float32
    FLOAT16 = 1, 2, 16, np.float16
    INT8 = 2, 1, 8, np.int8
    INT32 = 3, 4, 32, np.int32
    UINT8 = 4, 1, 8, np.uint8
    INT16 = 6, 2, 16, np.int16
    UINT16 = 7, 2, 16, np.uint16
    UINT32 = 8, 4, 32, np.uint32
    INT64 = 9, 8, 64, np.int64
    UINT64 = 10, 8, 64, np.uint64
    DOUBLE = 11, 8, 64, np.float64
    BOOL = 12, 1, 8, np.bool_
    STRING = 13, 0, 0, None
    COMPLEX64 = 16, 8, 64, np.complex64
    COMPLEX128 = 17, 16, 128, np.complex128
    BF16 = 27, 2, 16, ml_dtypes.bfloat16
    INT4 = 29, 1, 4, ml_dtypes.int4
    UINT1 = 30, 1, 1, ml_dtypes.uint1
    COMPLEX32 = 33, 4, 32, ml_dtypes.complex32
    HIFLOAT8 = 34, 1, 8, _hifloat8
    FLOAT8_E5M2 = 35, 1, 8, ml_dtypes.float8_e5m2
    FLOAT8_E4M3FN = 36, 1, 8, ml_dtypes.float8_e4m3fn
    FLOAT8_E8M0 = 37, 1, 8, ml_dtypes.float8_e8m0fnu
    FLOAT6_E3M2 = 38, 8, 6, ml_dtypes.float6_e3m2fn
    FLOAT6_E2M3 = 39, 8, 6, ml_dtypes.float6_e2m3fn
    FLOAT4_E2M1 = 40, 8, 4, ml_dtypes.float4_e2m1fn
    FLOAT4_E1M2 = 41, 8, 4, None

    __hash__ = object.__hash__  # Enum's own is written in Python, and types key the plan caches

    @classmethod
    def _missing_(cls, value: Any) -> "DataType":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        try:
            if value is not None:  # which numpy would take for float64
                return _BY_NUMPY[np.dtype(value).newbyteorder("=")]
        except (TypeError, ValueError, KeyError):
            pass
        raise ArgumentError(
            f"dtype: expected a type that Ascend has, such as float16 or int32, found {value!r}",
            Code.UNSUPPORTED_DATA_TYPE,
        )

    def __str__(self) -> str:
        return self.name.lower() if self.numpy is None else self.numpy.name


_BY_NUMPY = {member.numpy: member for member in DataType if member.numpy is not None}


def fixed_width(dtype: Any) -> DataType:
    """A type whose elements can be laid out in memory."""
    if not (found := DataType(dtype)).bits:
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
