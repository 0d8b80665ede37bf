"""Writes the body of a fused kernel's loop, with one emitter for each kind of instruction."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ...device.chip import Chip
from ...device.dtypes import DataType
from ...device.layout import Layout, Shape
from ...device.units import round_up
from ..definitions.expression import Value
from ..tile.instructions import VECTOR
from .tiling import access_pattern


class Body:
    """The source lines of a fused kernel's loop, and the UB that they need.

    The lines use the loop's variables: `at`, `rows` and `columns` for the position of the tile, and
    `r` and `c` for its size.

    Attributes:
        parameters: The kernel's parameter, and its layout, for each load and store.
        setup: The lines before the loop. `loading`, `computing` and `storing` are those inside it.
    """

    def __init__(
        self, chip: Chip, values: list[Value], parameters: dict[Value, tuple[str, Layout]],
        tile: tuple[int, int],
    ) -> None:  # fmt: skip
        self.parameters = parameters
        self.tile = tile
        self.block_bytes = chip.dma_block_bytes
        self.setup: list[str] = []
        self.loading: list[str] = []
        self.computing: list[str] = []
        self.storing: list[str] = []
        self.ub_bytes = 0
        self.views: dict[Value, str] = {}
        """The expression for the view of UB that holds each value."""
        self._temporaries: dict[Value, str] = {}
        self._free = defaultdict[DataType, list[str]](list)
        self._count = 0
        for value in values:
            if value.instruction == "store":
                _allocate_output(self, value)
        readers = Counter(each for value in values for each in value.inputs)
        for value in values:
            EMITTERS[value.instruction](self, value)
            for each in value.inputs:
                readers[each] -= 1
                if not readers[each] and each in self._temporaries:
                    self._free[each.dtype].append(self._temporaries.pop(each))

    def queue(self, name: str, position: str, shape: Shape, dtype: DataType) -> None:
        """Declare a double-buffered queue for the parameter `name`."""
        self.setup.append(f'{name}_queue = core.queue("{position}", {shape}, "{dtype}")')
        self.ub_bytes += 2 * round_up(math.prod(shape) * dtype.stored_bytes, self.block_bytes)

    def destination(self, value: Value) -> str:
        """Return where to compute `value`: in its output's buffer, or else in a temporary."""
        if value not in self.views:
            if not self._free[value.dtype]:
                self._free[value.dtype].append(name := f"t{self._count}")
                self.setup.append(f'{name} = core.local("ub", {self.tile}, "{value.dtype}")')
                self.ub_bytes += math.prod(self.tile) * value.dtype.stored_bytes
                self._count += 1
            self._temporaries[value] = self._free[value.dtype].pop()
            self.views[value] = f"{self._temporaries[value]}[:r, :c]"
        return self.views[value]


def _load(body: Body, value: Value) -> None:
    name, layout = body.parameters[value]
    height, width = body.tile
    block = body.block_bytes // value.dtype.stored_bytes
    pattern = access_pattern(layout, is_load=True)
    # The tensor is `tall` unless it is broadcast down the rows, and `wide` unless across them.
    tall, wide = (
        n == 1 or step != 0 for n, step in zip(layout.shape[-2:], layout.strides[-2:], strict=True)
    )
    source = f"{name}[*at, {'rows' if tall else ':1'}, {'columns' if wide else ':1'}]"
    used = f":{'r' if tall else 1}, :{'c' if wide else 1}"
    shape: Shape = (height if tall else 1, width if wide else block)
    if pattern == "transposed":
        shape = (width, round_up(height, block))
        used = ":c, :r"
        source = f"{source}.T"
    elif pattern == "elements":
        shape = (*shape, block)
        used = f"{used}, 0"
    tile = f"{name}_tile[{used}]"
    body.queue(name, "vec_in", shape, value.dtype)
    body.loading += [
        f"{name}_tile = {name}_queue.alloc()",
        f"core.copy({tile}, {source})",
        f"{name}_queue.enque({name}_tile)",
    ]
    body.computing.append(f"{name}_tile = {name}_queue.deque()")
    if pattern == "rows" and tall and wide and value not in body.views:
        body.views[value] = tile
    else:
        instruction = "transpose" if pattern == "transposed" else "broadcast"
        body.computing.append(f"core.{instruction}({body.destination(value)}, {tile})")
    body.storing.insert(0, f"{name}_queue.free({name}_tile)")


def _compute(body: Body, value: Value) -> None:
    sources = [
        body.views[each] if isinstance(each, Value) else _number(each) for each in value.operands
    ]
    if value.instruction == "cast" and value.dtype is not DataType.FLOAT:
        sources.append('"rint"')
    body.computing.append(
        f"core.{value.instruction}({body.destination(value)}, {', '.join(sources)})"
    )


def _allocate_output(body: Body, value: Value) -> None:
    """Allocate an output's buffer first, so that its value can be computed straight into it."""
    name, layout = body.parameters[value]
    in_rows = access_pattern(layout, is_load=False) == "rows"
    padding = () if in_rows else (body.block_bytes // value.dtype.stored_bytes,)
    body.queue(name, "vec_out", (*body.tile, *padding), value.dtype)
    body.computing.append(f"{name}_tile = {name}_queue.alloc()")
    body.views[value] = f"{name}_tile[:r, :c{'' if in_rows else ', 0'}]"
    if in_rows:
        body.views.setdefault(value.operands[0], body.views[value])


def _store(body: Body, value: Value) -> None:
    name, _ = body.parameters[value]
    tile = body.views[value]
    if (result := body.views[value.operands[0]]) != tile:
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
