"""A core's own memories, tensors in them, and queues of such tensors."""

import math
from collections import deque
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct

from ...device.chip import Chip
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout, Shape, ShapeLike, to_shape
from ...device.memory import Buffer, View
from ...device.units import round_up, show_bytes
from .pipes import Flag, Pipes

if TYPE_CHECKING:
    from .run import Run

_MEMORIES = {"vector": ("ub",), "cube": ("l1", "l0a", "l0b", "l0c")}
# For each position: its memory, the pipe that fills it, and the pipe that uses it.
_POSITIONS = {
    "vec_in": ("ub", "mte2", "v"),
    "vec_out": ("ub", "v", "mte3"),
    "vec_through": ("ub", "mte2", "mte3"),
    "l1": ("l1", "mte2", "mte1"),
    "l0a": ("l0a", "mte1", "m"),
    "l0b": ("l0b", "mte1", "m"),
    "l0c": ("l0c", "m", "fix"),
}


class Local:
    """A tensor in a core's own memory, with numpy's basic indexing."""

    __slots__ = ("_base", "_view", "address", "memory")

    def __init__(self, memory: str, base: int, view: View) -> None:
        self.memory, self._base, self._view = memory, base, view
        self.address = base + view.layout.offset * view.dtype.stored_bytes

    @property
    def shape(self) -> Shape:
        return self._view.layout.shape

    @property
    def size(self) -> int:
        return self._view.layout.size

    @property
    def dtype(self) -> Any:
        return self._view.dtype.numpy

    @property
    def T(self) -> "Local":
        return self._with(self._view.layout.transpose(range(len(self.shape))[::-1]))

    def reshape(self, *shape: Any) -> "Local":
        return self._with(self._view.layout.reshape(*shape))

    def __getitem__(self, key: Any) -> "Local":
        layout = self._view.layout
        is_prefix = type(key) is slice and key.start is key.step is None and type(key.stop) is int
        if is_prefix and layout.shape and key.stop == layout.shape[0]:  # every tile but the last
            return self
        return self._with(layout.index(key))

    def _with(self, layout: Layout) -> "Local":
        return Local(self.memory, self._base, View(self._view.buffer, self._view.dtype, layout))

    def __repr__(self) -> str:
        return f"<Local {self._view.dtype}{list(self.shape)} at {self.memory}+{self.address}>"


class Memories:
    def __init__(self, run: "Run", unit: str) -> None:
        self._run, self._unit = run, unit
        self.locals: list[Local] = []
        self._used = dict.fromkeys(_MEMORIES[unit], 0)

    def allocate(self, memory: str, shape: ShapeLike, dtype: Any, count: int) -> list[Local]:
        if memory not in self._used:
            raise ArgumentError(f"a {self._unit} core has {', '.join(self._used)}, not {memory!r}")
        run, sizes, kind = self._run, to_shape(shape), DataType(dtype)
        if kind.numpy is None or kind.bits < 8:
            raise ArgumentError(f"kernels do not model {kind}", Code.UNSUPPORTED_DATA_TYPE)
        chip, site = run.chip, run.site()
        each = _space(chip, memory, sizes, kind.stored_bytes)
        used, capacity = self._used[memory], getattr(chip, f"{memory}_bytes")
        if used + each * count > capacity:
            run.stop(
                "out-of-bounds",
                f"{memory.upper()} needs {show_bytes(used + each * count)} "
                f"of {show_bytes(capacity)}: {count} x {show_bytes(each)} here",
                [("alloc", site)],
                f"use fewer buffers, or tiles of at most {show_bytes((capacity - used) // count)}",
            )
        self._used[memory] += each * count
        name = run.sites[site].variable or memory
        buffers = (Buffer(name + f".{n}" * (count > 1), None, sizes, kind) for n in range(count))
        made = [
            Local(memory, used + n * each, View(b, kind, b.whole)) for n, b in enumerate(buffers)
        ]
        if run.values:
            for local in made:
                local._view.buffer.values = local._view.array()
        self.locals += made
        return made

    def release(self) -> None:
        """Give back the host's RAM, or a launch would hold that of all its blocks."""
        if not self._run.is_watched:  # a fault's dump shows these memories
            for local in self.locals:
                local._view.buffer.storage = local._view.buffer.values = None


def _space(chip: Chip, memory: str, shape: Shape, item: int) -> int:
    """The cube's memories hold whole fractals: 16 rows of one block, or 16 x 16 in L0C."""
    block, side = chip.dma_block_bytes, chip.cube_block
    if memory == "ub":
        return round_up(math.prod(shape) * item, block)
    width = side if memory == "l0c" else block // item
    if len(shape) < 2:
        return round_up(math.prod(shape), side * width) * item
    ways = [shape[-2:], shape[:-3:-1]] if memory == "l0b" else [shape[-2:]]  # B, or B transposed
    matrix = min(round_up(rows, side) * round_up(columns, width) for rows, columns in ways)
    return math.prod(shape[:-2]) * matrix * item


class _Slot(Struct):
    local: Local
    ready: Flag
    freed: Flag
    was_used: bool = False


class Queue:
    """Buffers that pass from one pipe to another and back. It copies nothing: it sets flags."""

    def __init__(
        self, run: "Run", pipes: Pipes, memories: Memories, position: str, shape: ShapeLike,
        dtype: Any, buffers: int,
    ) -> None:  # fmt: skip
        if position not in _POSITIONS:
            raise ArgumentError(
                f"queue: expected one of {', '.join(_POSITIONS)}, found {position!r}"
            )
        memory, *ends = _POSITIONS[position]
        self._run, self._pipes, self._site = run, pipes, run.site()
        filler, user = map(pipes.pipe, ends)
        self._free: deque[_Slot] = deque()
        for local in memories.allocate(memory, shape, dtype, buffers):
            name = local._view.buffer.name
            self._free.append(_Slot(local, Flag(filler, user, name), Flag(user, filler, name)))
        self._queued: deque[_Slot] = deque()
        self._held: dict[Buffer, _Slot] = {}

    def alloc(self) -> Local:
        """The next free buffer, which the filling pipe may use once its last user is done."""
        if not self._free:
            self._misuse("alloc finds no free buffer, and would spin", "free one, or add buffers")
        slot = self._free.popleft()
        if slot.was_used:
            self._pipes.wait_flag(slot.freed)
        self._held[slot.local._view.buffer] = slot
        return slot.local

    def enque(self, local: Local) -> None:
        self._queued.append(slot := self._release(local, "enque"))
        self._pipes.set_flag(slot.ready, self._site)

    def deque(self) -> Local:
        if not self._queued:
            self._misuse("deque finds the queue empty", "enque a buffer first")
        slot = self._queued.popleft()
        self._pipes.wait_flag(slot.ready)
        self._held[slot.local._view.buffer] = slot
        return slot.local

    def free(self, local: Local) -> None:
        self._free.append(slot := self._release(local, "free"))
        slot.was_used = True
        self._pipes.set_flag(slot.freed, self._site)

    def _release(self, local: Local, call: str) -> _Slot:
        if not (isinstance(local, Local) and (slot := self._held.pop(local._view.buffer, None))):
            why = f"{call} is given {local!r}, which this queue has not handed out"
            self._misuse(why, "pass what its alloc or deque returned, once")
        return slot

    def _misuse(self, what: str, fix: str) -> NoReturn:
        self._run.stop("flag", f"{self._pipes.label}: {what}", [("queue", self._run.site())], fix)
