"""The vector instructions: one table of what each computes, takes and costs."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.dtypes import Array, DataType

_F16, _F32, _BF16 = DataType.FLOAT16, DataType.FLOAT, DataType.BF16
_I8, _U8, _I16, _I32, _I64 = map(DataType, ("int8", "uint8", "int16", "int32", "int64"))
_I4, _U16, _U32, _U64 = map(DataType, ("int4", "uint16", "uint32", "uint64"))
_FLOATS = frozenset({_F16, _F32})
_NUMBERS = _FLOATS | {_I16, _I32}
_SHORTS = frozenset({_I16, _U16})
_INTEGERS = _SHORTS | {_I8, _U8, _I32, _U32, _I64, _U64}
_16_AND_32_BITS = _NUMBERS | {_BF16, _U16, _U32}
_WHOLE_BYTES = frozenset(DataType) - {_I4}


@dataclass(frozen=True, eq=False)
class VectorInstruction:
    """What one vector instruction computes, which dtypes it takes, and what it costs."""

    operands: int
    """The number of sources."""
    function: Callable[..., Any]
    """Computes the result from the sources, as numpy arrays."""
    dtypes: frozenset[DataType]
    rate: str = "plain"
    """Which of the chip's rates the instruction runs at: "plain", "slow", "reduce", "gather",
    "gather_mask" or "sort"."""
    result: str = "same"
    """The form of the result: the "same" as the sources, a bool "mask", one element for each "row",
    "reshaped" from the source, a "cast" to another dtype, or a "ramp" made from numbers alone."""
    passes: int = 1
    """How many plain instructions a library function stands for. These counts are assumed."""
    more_dtypes: frozenset[DataType] = frozenset()
    """The further dtypes that it takes on a chip with `vector_has_all_widths`."""

    def takes(self, chip: Chip, dtype: DataType) -> bool:
        """Whether `chip` has this instruction for `dtype`."""
        return (
            dtype in self.dtypes
            or (dtype is _BF16 and chip.vector_has_bfloat16 and _F16 in self.dtypes)
            or (dtype in self.more_dtypes and chip.vector_has_all_widths)
        )

    def cycles(self, chip: Chip, item: int) -> float:
        """The cycles for one full vector of elements that are `item` bytes wide."""
        if self.rate == "slow":
            return chip.vector_bytes / item / chip.vector_slow_lanes
        if self.rate == "gather":
            return chip.vector_bytes / item / chip.vector_gather_lanes
        if self.rate == "sort":
            return chip.vector_bytes / item / chip.vector_sort_lanes
        if self.rate == "gather_mask":
            return chip.vector_gather_mask_cycles
        return chip.vector_reduce_cycles if self.rate == "reduce" else self.passes


def _reduction(function: Callable[..., Any]) -> VectorInstruction:
    return VectorInstruction(1, lambda x: function(x, axis=-1), _FLOATS, "reduce", "row")


def _bitwise(operands: int, function: Callable[..., Any], passes: int = 1) -> VectorInstruction:
    return VectorInstruction(operands, function, _SHORTS, passes=passes, more_dtypes=_INTEGERS)


def _shift(function: Callable[..., Any]) -> VectorInstruction:
    return VectorInstruction(2, function, _SHORTS | {_I32, _U32}, more_dtypes=_INTEGERS)


def _shift_left(values: Array, bits: Array) -> Array:
    """A signed element keeps its sign bit, as the vendor documents."""
    sign_bit = np.array(np.iinfo(values.dtype).min, values.dtype)  # 0 if there is no sign
    shifted: Array = ((values << bits) & ~sign_bit) | (values & sign_bit)
    return shifted


def _ramp(start: Array, step: Array, size: int) -> Array:
    wide = np.int64 if start.dtype.kind == "i" else np.float64
    ramp: Array = start.astype(wide) + step.astype(wide) * np.arange(size)
    return ramp


# Each of these is also a method of `Core`, in vector_methods.py or bitwise_methods.py. Element-wise
# operators are priced and fused by those whose function is a numpy ufunc. The bitwise ones use
# Python's operators instead, since they lack most of the dtypes for which operators need them.
VECTOR = {
    "add": VectorInstruction(2, np.add, _NUMBERS),
    "sub": VectorInstruction(2, np.subtract, _NUMBERS),
    "mul": VectorInstruction(2, np.multiply, _NUMBERS),
    "max": VectorInstruction(2, np.maximum, _NUMBERS),
    "min": VectorInstruction(2, np.minimum, _NUMBERS),
    "div": VectorInstruction(2, np.divide, _FLOATS, "slow"),
    "abs": VectorInstruction(1, np.abs, _FLOATS),
    "relu": VectorInstruction(1, lambda x: np.maximum(x, 0), _FLOATS | {_I32}),
    "reciprocal": VectorInstruction(1, np.reciprocal, _FLOATS),
    "rsqrt": VectorInstruction(1, lambda x: 1 / np.sqrt(x), _FLOATS),
    "exp": VectorInstruction(1, np.exp, _FLOATS, "slow"),
    "ln": VectorInstruction(1, np.log, _FLOATS, "slow"),
    "sqrt": VectorInstruction(1, np.sqrt, _FLOATS, "slow"),
    "tanh": VectorInstruction(1, np.tanh, _FLOATS, passes=10),
    "sin": VectorInstruction(1, np.sin, _FLOATS, passes=30),
    "cos": VectorInstruction(1, np.cos, _FLOATS, passes=30),
    "broadcast": VectorInstruction(1, np.asarray, _WHOLE_BYTES, result="reshaped"),
    "transpose": VectorInstruction(1, np.transpose, _WHOLE_BYTES, result="reshaped", passes=4),
    "fill": VectorInstruction(1, np.asarray, _16_AND_32_BITS),
    "arange": VectorInstruction(
        2, _ramp, _NUMBERS, result="ramp", more_dtypes=frozenset({_I8, _I64})
    ),
    "select": VectorInstruction(3, np.where, _FLOATS),
    **{
        name: VectorInstruction(2, getattr(np, name), _FLOATS, result="mask")
        for name in ("less", "less_equal", "greater", "greater_equal", "not_equal")
    },
    "equal": VectorInstruction(2, np.equal, _FLOATS | {_I32}, result="mask"),
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "bitwise_and": _bitwise(2, operator.and_),
    "bitwise_or": _bitwise(2, operator.or_),
    "bitwise_xor": _bitwise(2, operator.xor, passes=4),
    "bitwise_not": _bitwise(1, operator.invert),
    "shift_left": _shift(_shift_left),
    "shift_right": _shift(operator.rshift),
}
ARANGE_WITH_STEP = replace(VECTOR["arange"], passes=3)
"""The instruction counts in ones. Any other step takes a multiply and an add too."""
COPY_IN_UB = VectorInstruction(1, np.asarray, frozenset(DataType))

# These move elements to other places. gather_methods.py and sort_methods.py check their operands.
GATHER = VectorInstruction(2, np.take, _16_AND_32_BITS, "gather", more_dtypes=_INTEGERS)
GATHER_MASK = VectorInstruction(
    2, operator.getitem, _16_AND_32_BITS, "gather_mask", more_dtypes=frozenset({_I8, _U8})
)
SORT = VectorInstruction(1, lambda scores: np.argsort(-scores, kind="stable"), _FLOATS, "sort")

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5),
    "trunc": np.trunc,
    "odd": lambda x: np.trunc(x) + np.sign(x) * ((x != np.trunc(x)) & (np.trunc(x) % 2 == 0)),
}
_EXACT = frozenset({"none"})
_ROUNDED = frozenset(_ROUNDINGS) - {"odd"}
# The modes of each (source, target) pair of dtypes that the 910B can cast.
_CASTS = {
    **dict.fromkeys([(_I8, _F16), (_U8, _F16), (_I16, _F32), (_F16, _F32), (_BF16, _F32)], _EXACT),
    **dict.fromkeys([(_I32, _I16), (_I32, _I64), (_I64, _I32)], _EXACT),
    **dict.fromkeys([(_F16, _I8), (_F16, _U8), (_I16, _F16), (_I32, _F32)], _ROUNDED | _EXACT),
    **dict.fromkeys([(_F16, _I16), (_F16, _I32), (_BF16, _I32), (_I64, _F32)], _ROUNDED),
    **dict.fromkeys([(_F32, to) for to in (_BF16, _I16, _I32, _I64, _F32)], _ROUNDED),
    (_I4, _F16): _EXACT,
    (_F16, _I4): _ROUNDED | _EXACT,
    (_F32, _F16): frozenset(_ROUNDINGS) | _EXACT,
}


def cast_modes(chip: Chip, source: DataType, target: DataType) -> frozenset[str]:
    """The rounding modes of a cast. There are none if the chip has no such cast."""
    if chip.vector_has_bfloat16 and {source, target} == {_F16, _BF16}:
        return _ROUNDED
    return _CASTS.get((source, target), frozenset())


@functools.cache
def cast_instruction(target: DataType, mode: str) -> VectorInstruction:
    def convert(values: Array) -> Array:
        if target is _I4:
            return np.clip(cast(values, _I8.stored, mode), -8, 7)
        return cast(values, target.stored, mode)

    return VectorInstruction(1, convert, frozenset(DataType), result="cast")


def cast(values: Array, target: np.dtype[Any], mode: str) -> Array:
    """Convert as the chip does: integers saturate, and float32 to float32 gives whole numbers."""
    if target.kind in "iu":
        limits = np.iinfo(target)
        if values.dtype.kind in "iu":
            return np.clip(values, limits.min, limits.max).astype(target)
        whole = _ROUNDINGS.get(mode, np.rint)(np.nan_to_num(values.astype(np.float64)))
        return np.where(
            whole >= limits.max, limits.max, np.maximum(whole, limits.min).astype(target)
        )
    if mode in ("none", "rint") and target != values.dtype:
        return values.astype(target)
    import ml_dtypes  # which is slow to import

    exact = values.astype(np.float64)
    info = ml_dtypes.finfo(target)  # type: ignore[no-untyped-call]
    exponents = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant
    spacing = 1.0 if target == values.dtype else np.ldexp(1.0, exponents)
    rounded: Array = np.where(
        np.isfinite(exact), _ROUNDINGS[mode](exact / spacing) * spacing, exact
    )
    return rounded.astype(target)
