"""An operator's call without its data: all that its outputs' shapes and its time depend on."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from ...device.chip import Chip
from ...device.dtypes import DataType, Format
from ...device.errors import expect, whole_number
from ...device.layout import Layout, Shape
from ...device.stages import StagePlan

if TYPE_CHECKING:
    from .operator import Operator

HALVES = (DataType.FLOAT16, DataType.BF16)
FLOATS = (DataType.FLOAT, *HALVES)
INDICES = (DataType.INT32, DataType.INT64)


class Spec(Struct, frozen=True):
    """A tensor's description. With no strides, it is dense."""

    shape: Shape
    dtype: DataType
    strides: tuple[int, ...] | None = None
    format: Format = Format.ND

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.stored_bytes

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides) if self.strides else Layout.dense(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Tiling:
    """Prices an operator as a plain tile kernel with this layout. It never changes the values."""

    cores: int | None = None
    """The most cores to use."""
    tile: int | None = None
    """The elements in one tile on a vector core. By default, as many as fit in UB."""
    buffers: int = 2
    """With one buffer, a load cannot overlap the compute before it."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name == "buffers":
                whole_number(value, f"Tiling {name}", 1)


@dataclass(eq=False)
class Problem:
    """`problem["x"]` is the argument of that name, with a `Spec` in place of each tensor."""

    operator: "Operator[Any]"
    chip: Chip
    arguments: dict[str, Any]
    tiling: Tiling | None = None
    outputs: tuple[Spec, ...] = ()
    """Known once the operator's rule has been applied. Before that, those that were given."""

    @functools.cached_property
    def stages(self) -> StagePlan:
        """The operator's own plan."""
        assert self.operator.planner
        plan = self.operator.planner(self)
        expect(plan, StagePlan, "the result of its plan")
        return plan

    @functools.cached_property
    def detail(self) -> str:
        return " -> ".join("; ".join(map(str, specs)) for specs in (self.inputs, self.outputs))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def inputs(self) -> list[Spec]:
        return of_type(Spec, self.arguments)

    def axis(self, dim: int, spec: Spec) -> int:
        if not -(rank := len(spec.shape)) <= dim < rank:
            raise ValueError(f"expected an axis of {spec}, found {dim}")
        return dim % rank

    def __str__(self) -> str:
        return f"{self.operator.name} of {', '.join(map(str, self.inputs)) or 'no tensor'}"


def plain(value: Any) -> Any:
    """With tuples for lists, and Python's numbers for numpy's."""
    if type(value) is list or type(value) is tuple:
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def of_type(kind: type, arguments: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    swapped(kind, arguments, found.append)
    return found


def swapped(kind: type, arguments: dict[str, Any], swap: Callable[[Any], Any]) -> dict[str, Any]:
    """With `swap` applied to each value of one type, also within tuples and `**named`."""

    def one(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(one, value))
        if type(value) is dict:
            return swapped(kind, value, swap)
        return swap(value) if isinstance(value, kind) else value

    return {name: one(value) for name, value in arguments.items()}


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        found = " and ".join(map(str, shapes))
        raise ValueError(f"expected shapes that broadcast together, found {found}") from None


def is_inexact(dtype: DataType) -> bool:
    return "float" in str(dtype) or "complex" in str(dtype)


def promoted(*specs: Spec) -> DataType:
    """A float wins over any integer, and two kinds of half meet in float32."""
    dtypes = {spec.dtype for spec in specs}
    dtypes = set(filter(is_inexact, dtypes)) or dtypes
    if len(dtypes) == 1:
        return dtypes.pop()
    try:
        return DataType(np.result_type(*(widened(dtype).stored for dtype in dtypes)))
    except TypeError:
        raise ValueError(f"expected dtypes that mix, found {', '.join(map(str, specs))}") from None


def widened(dtype: DataType) -> DataType:
    """What it is computed in: as on the chip, and numpy's float16 is far slower."""
    return DataType.FLOAT if dtype in HALVES else dtype


def floats(*specs: Spec | None) -> DataType:
    given = [spec for spec in specs if spec]
    if not all("float" in str(spec.dtype) for spec in given):
        raise ValueError(f"expected floats, found {', '.join(map(str, given))}; use ops.cast")
    return promoted(*given)
