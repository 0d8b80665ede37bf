"""Writes the body of a fused kernel's loop, with one emitter for each kind of node."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ...device.chip import Chip
from ...device.dtypes import DataType
from ...device.layout import Layout, Shape
from ...device.units import round_up
from ..operators.expression import Value
from ..tile.instructions import VECTOR
from .tiling import access


class Body:
    """The lines take `at`, `rows` and `columns` to place the tile, and `r` and `c` for its size."""

    def __init__(
        self, chip: Chip, values: list[Value], ports: dict[Value, tuple[str, Layout]],
        tile: tuple[int, int],
    ) -> None:  # fmt: skip
        self.ports, self.tile, self.block = ports, tile, chip.dma_block_bytes
        self.setup: list[str] = []
        self.loading: list[str] = []
        self.computing: list[str] = []
        self.storing: list[str] = []
        self.ub_bytes = 0
        self.place: dict[Value, str] = {}
        """The view of UB that holds each value."""
        self._temporaries: dict[Value, str] = {}
        self._free = defaultdict[DataType, list[str]](list)
        self._count = 0
        for value in values:
            if value.instruction == "store":
                _open_store(self, value)
        readers = Counter(each for value in values for each in value.inputs)
        for value in values:
            EMITTERS[value.instruction](self, value)
            for each in value.inputs:
                readers[each] -= 1
                if not readers[each] and each in self._temporaries:
                    self._free[each.dtype].append(self._temporaries.pop(each))

    def queue(self, name: str, position: str, shape: Shape, dtype: DataType) -> None:
        self.setup.append(f'{name}_queue = core.queue("{position}", {shape}, "{dtype}")')
        self.ub_bytes += 2 * round_up(math.prod(shape) * dtype.stored_bytes, self.block)

    def destination(self, value: Value) -> str:
        """Straight into an output's buffer if it has one, or else into a temporary."""
        if value not in self.place:
            if not self._free[value.dtype]:
                self._free[value.dtype].append(name := f"t{self._count}")
                self.setup.append(f'{name} = core.local("ub", {self.tile}, "{value.dtype}")')
                self.ub_bytes += math.prod(self.tile) * value.dtype.stored_bytes
                self._count += 1
            self._temporaries[value] = self._free[value.dtype].pop()
            self.place[value] = f"{self._temporaries[value]}[:r, :c]"
        return self.place[value]


def _load(body: Body, value: Value) -> None:
    (name, layout), (height, width) = body.ports[value], body.tile
    block, way = body.block // value.dtype.stored_bytes, access(layout, True)
    tall, wide = (
        n == 1 or step != 0 for n, step in zip(layout.shape[-2:], layout.strides[-2:], strict=True)
    )
    source = f"{name}[*at, {'rows' if tall else ':1'}, {'columns' if wide else ':1'}]"
    used = f":{'r' if tall else 1}, :{'c' if wide else 1}"
    shape: Shape = (height if tall else 1, width if wide else block)
    if way == "transposed":
        shape, used, source = (width, round_up(height, block)), ":c, :r", f"{source}.T"
    elif way == "elements":
        shape, used = (*shape, block), f"{used}, 0"
    tile = f"{name}_tile[{used}]"
    body.queue(name, "vec_in", shape, value.dtype)
    body.loading += [
        f"{name}_tile = {name}_queue.alloc()",
        f"core.copy({tile}, {source})",
        f"{name}_queue.enque({name}_tile)",
    ]
    body.computing.append(f"{name}_tile = {name}_queue.deque()")
    if way == "rows" and tall and wide and value not in body.place:
        body.place[value] = tile
    else:
        spread = "transpose" if way == "transposed" else "broadcast"
        body.computing.append(f"core.{spread}({body.destination(value)}, {tile})")
    body.storing.insert(0, f"{name}_queue.free({name}_tile)")


def _compute(body: Body, value: Value) -> None:
    sources = [
        body.place[each] if isinstance(each, Value) else _number(each) for each in value.operands
    ]
    sources += ['"rint"'] * (value.instruction == "cast" and value.dtype is not DataType.FLOAT)
    body.computing.append(
        f"core.{value.instruction}({body.destination(value)}, {', '.join(sources)})"
    )


def _open_store(body: Body, value: Value) -> None:
    name, layout = body.ports[value]
    in_rows = access(layout, False) == "rows"
    padding = () if in_rows else (body.block // value.dtype.stored_bytes,)
    body.queue(name, "vec_out", (*body.tile, *padding), value.dtype)
    body.computing.append(f"{name}_tile = {name}_queue.alloc()")
    body.place[value] = f"{name}_tile[:r, :c{'' if in_rows else ', 0'}]"
    if in_rows:
        body.place.setdefault(value.operands[0], body.place[value])


def _store(body: Body, value: Value) -> None:
    (name, _), tile = body.ports[value], body.place[value]
    if (result := body.place[value.operands[0]]) != tile:
        body.computing.append(f"core.copy({tile}, {result})")
    body.storing += [
        f"{name}_queue.enque({name}_tile)",
        f"{name}_tile = {name}_queue.deque()",
        f"core.copy({name}[*at, rows, columns], {tile})",
        f"{name}_queue.free({name}_tile)",
    ]


def _number(number: Any) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


EMITTERS: dict[str, Callable[[Body, Value], None]] = {
    "load": _load,
    **dict.fromkeys([*VECTOR, "cast"], _compute),
    "store": _store,
}
