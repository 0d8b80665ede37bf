"""A core's own memories, tensors in them, and queues of such tensors."""

import math
import operator
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import Struct

from ...device.chip import Chip
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout, Shape, ShapeLike, to_shape
from ...device.memory import Buffer, View
from ...device.units import round_up, show_bytes
from .bits import INT4, kernel_dtype, reinterpret
from .context import RunContext
from .pipes import Flag, Pipes

_MEMORIES = {"vector": ("ub",), "cube": ("l1", "l0a", "l0b", "l0c", "bt")}
# For each position of a queue: its memory, the pipe that fills it, and the pipe that reads it.
_POSITIONS = {
    "vec_in": ("ub", "mte2", "v"),
    "vec_out": ("ub", "v", "mte3"),
    "vec_through": ("ub", "mte2", "mte3"),
    "l1": ("l1", "mte2", "mte1"),
    "l0a": ("l0a", "mte1", "m"),
    "l0b": ("l0b", "mte1", "m"),
    "l0c": ("l0c", "m", "fix"),
    "bt": ("bt", "mte1", "m"),
}


class Local:
    """A tensor in a core's own memory, like Ascend C's `LocalTensor`.

    `Core.local` and `Queue.alloc` give one. Numpy's basic indexing gives views of it.

    Attributes:
        memory: "ub", "l1", "l0a", "l0b", "l0c" or "bt".
        address: Where the first element lies in that memory, in bytes.
    """

    __slots__ = ("_base", "_view", "address", "memory")

    def __init__(self, memory: str, base: int, view: View) -> None:
        self.memory = memory
        self._base = base
        self._view = view
        self.address = base + view.layout.offset * view.dtype.bits // 8

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._view.layout.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.layout.size

    @property
    def dtype(self) -> Any:
        """The element type, as a numpy dtype."""
        return self._view.dtype.numpy

    @property
    def T(self) -> "Local":
        """A view with the axes in reverse order. No element moves."""
        return self._with_layout(self._view.layout.transpose(range(len(self.shape))[::-1]))

    def reshape(self, *shape: Any) -> "Local":
        """View the same elements in another shape.

        Args:
            *shape: The sizes, one by one or as a sequence. One of them may be -1.

        Returns:
            A view of the same memory.

        Raises:
            ArgumentError: The number of elements differs, or the new shape would need a copy.
        """
        return self._with_layout(self._view.layout.reshape(*shape))

    def broadcast_to(self, shape: ShapeLike) -> "Local":
        """View a tensor in UB as repeated, by strides of 0. No element moves.

        The view can be a source of vector instructions and stores. As on the chip, a vector
        instruction repeats only whole 32-byte blocks, so it refuses a repeated last axis.

        Args:
            shape: The shape of the view. As in numpy, it may add axes in front, and may lengthen
                axes of size 1.

        Returns:
            A view of the same memory, which can only be read.

        Raises:
            ArgumentError: The tensor is not in UB, or cannot be broadcast to `shape`.
        """
        if self.memory != "ub":
            raise ArgumentError(f"broadcast_to: expected a tensor in UB, found {self!r}")
        sizes = to_shape(shape)
        added = len(sizes) - len(self.shape)
        layout = self._view.layout.index((None,) * added)
        axes = list(zip(layout.shape, sizes, layout.strides, strict=False))
        if added < 0 or any(old not in (1, new) for old, new, _ in axes):
            raise ArgumentError(
                f"broadcast_to: expected a shape that repeats only the axes of size 1 of {self!r}, "
                f"or adds axes in front; found {sizes}"
            )
        strides = tuple(stride if old == new else 0 for old, new, stride in axes)
        return self._with_layout(Layout(sizes, strides, layout.offset))

    def __getitem__(self, key: Any) -> "Local":
        layout = self._view.layout
        is_prefix = type(key) is slice and key.start is key.step is None and type(key.stop) is int
        if is_prefix and layout.shape and key.stop == layout.shape[0]:  # every tile but the last
            return self
        return self._with_layout(layout.index(key))

    def _with_layout(self, layout: Layout) -> "Local":
        return Local(self.memory, self._base, View(self._view.buffer, self._view.dtype, layout))

    def __repr__(self) -> str:
        return f"<Local {self._view.dtype}{list(self.shape)} at {self.memory}+{self.address}>"


view_of: Callable[[Local], View] = operator.attrgetter("_view")
"""The view behind a local tensor. Every instruction needs it, so it avoids a Python call."""


def with_view(local: Local, view: View) -> Local:
    """The local tensor for another view of the buffer of `local`."""
    return Local(local.memory, local._base, view)


def is_broadcast(view: View) -> bool:
    """Whether a view visits some element more than once, by a stride of 0."""
    layout = view.layout
    if 0 not in layout.strides:
        return False
    return any(n > 1 and not step for n, step in zip(layout.shape, layout.strides, strict=True))


def check_writable(call: str, dst: Local) -> None:
    if is_broadcast(dst._view):
        why = f"{call}: expected a destination with no stride of 0, found the broadcast {dst!r}"
        raise ArgumentError(why)


class Memories:
    """Allocates local tensors for one block, one after another in each memory."""

    def __init__(self, context: RunContext, unit: str) -> None:
        self._context = context
        self._unit = unit
        self._used = dict.fromkeys(_MEMORIES[unit], 0)
        self.locals: list[Local] = []
        """Every allocation so far. One of int4 is listed as its bytes."""

    def allocate(self, memory: str, shape: ShapeLike, dtype: Any, count: int) -> list[Local]:
        """Allocate `count` tensors, named after the variable that the kernel's line assigns."""
        if memory not in self._used:
            raise ArgumentError(f"a {self._unit} core has {', '.join(self._used)}, not {memory!r}")
        sizes = to_shape(shape)
        kind = kernel_dtype(dtype)
        size = _padded_bytes(self._context.chip, memory, sizes, kind.bits)
        if kind is not INT4:
            return self._place(memory, sizes, kind, size, count)
        # int4 pairs up along the last axis. But L0B holds a [k, n] matrix column by column.
        by_columns = memory == "l0b" and len(sizes) == 2 and sizes[0] % 2 == 0
        rows = sizes[::-1] if by_columns else sizes
        if not rows or rows[-1] % 2:
            why = f"int4: expected a last axis of even size, found the shape {sizes}"
            raise ArgumentError(why, Code.MISALIGNED)
        as_bytes = self._place(memory, (*rows[:-1], rows[-1] // 2), DataType.INT8, size, count)
        made = [with_view(each, reinterpret(each._view, INT4)) for each in as_bytes]
        return [each.T for each in made] if by_columns else made

    def _place(
        self, memory: str, shape: Shape, kind: DataType, size: int, count: int
    ) -> list[Local]:
        """Make `count` buffers that take `size` bytes each. If they do not fit, stop the kernel."""
        context = self._context
        site = context.site()
        used = self._used[memory]
        capacity = getattr(context.chip, f"{memory}_bytes")
        if used + size * count > capacity:
            context.stop(
                "out-of-bounds",
                f"{memory.upper()} needs {show_bytes(used + size * count)} "
                f"of {show_bytes(capacity)}: {count} x {show_bytes(size)} here",
                [("alloc", site)],
                f"use fewer buffers, or tiles of at most {show_bytes((capacity - used) // count)}",
            )
        self._used[memory] += size * count
        name = context.sites[site].variable or memory
        made = []
        for number in range(count):
            buffer = Buffer(f"{name}.{number}" if count > 1 else name, None, shape, kind)
            view = View(buffer, kind, buffer.whole)
            if context.values:
                buffer.values = view.array()
            made.append(Local(memory, used + number * size, view))
        self.locals += made
        return made

    def release(self) -> None:
        """Free the host RAM of a block that has ended, so that a launch does not hold it all."""
        if not self._context.is_watched:  # an exception dump shows these memories
            for local in self.locals:
                local._view.buffer.storage = local._view.buffer.values = None


def _padded_bytes(chip: Chip, memory: str, shape: Shape, bits: int) -> int:
    """The room that a tensor takes.

    UB and the bias table hold whole blocks. The cube's other memories hold whole fractals: 16 rows
    of one block, or 16 x 16 elements in L0C.
    """
    block = chip.bt_block_bytes if memory == "bt" else chip.dma_block_bytes
    if memory in ("ub", "bt"):
        return round_up(math.prod(shape) * bits // 8, block)
    height = chip.cube_block
    width = height if memory == "l0c" else block * 8 // bits
    if len(shape) < 2:
        return round_up(math.prod(shape), height * width) * bits // 8
    ways = [shape[-2:], shape[:-3:-1]] if memory == "l0b" else [shape[-2:]]  # B, or B transposed
    matrix = min(round_up(rows, height) * round_up(columns, width) for rows, columns in ways)
    return math.prod(shape[:-2]) * matrix * bits // 8


class _Slot(Struct):
    """One buffer of a queue, with the flags that say that it is filled, and that it is free."""

    local: Local
    ready: Flag
    freed: Flag
    was_used: bool = False


class Queue:
    """Buffers that pass from a producer pipe to a consumer pipe and back. `Core.queue` gives one.

    A buffer goes round in this order: `alloc`, fill it, `enque`, `deque`, read it, `free`. The
    queue copies nothing: it only sets flags and waits for them. A call that it cannot serve stops
    the kernel with a `flag` finding.
    """

    def __init__(
        self, context: RunContext, pipes: Pipes, memories: Memories, position: str,
        shape: ShapeLike, dtype: Any, buffers: int,
    ) -> None:  # fmt: skip
        if position not in _POSITIONS:
            raise ArgumentError(
                f"queue: expected one of {', '.join(_POSITIONS)}, found {position!r}"
            )
        memory, *ends = _POSITIONS[position]
        self._context = context
        self._pipes = pipes
        self._site = context.site()
        producer, consumer = map(pipes.pipe, ends)
        self._free: deque[_Slot] = deque()
        for local in memories.allocate(memory, shape, dtype, buffers):
            name = local._view.buffer.name
            ready = Flag(producer, consumer, name)
            freed = Flag(consumer, producer, name)
            self._free.append(_Slot(local, ready, freed))
        self._queued: deque[_Slot] = deque()
        self._handed_out: dict[Buffer, _Slot] = {}

    def alloc(self) -> Local:
        """Take a free buffer. The producer pipe waits until the consumer has finished with it.

        Returns:
            The buffer that has been free for longest. There must be one.
        """
        if not self._free:
            self._misuse("alloc finds no free buffer, and would spin", "free one, or add buffers")
        slot = self._free.popleft()
        if slot.was_used:
            self._pipes.wait_flag(slot.freed)
        self._handed_out[slot.local._view.buffer] = slot
        return slot.local

    def enque(self, local: Local) -> None:
        """Queue a buffer. It is ready when the producer pipe has finished its work so far.

        Args:
            local: A buffer from this queue's `alloc` or `deque`, or a view of one.
        """
        slot = self._take_back(local, "enque")
        self._queued.append(slot)
        self._pipes.set_flag(slot.ready, self._site)

    def deque(self) -> Local:
        """Take a queued buffer. The consumer pipe waits until it is ready.

        Returns:
            The buffer that has been queued for longest. There must be one.
        """
        if not self._queued:
            self._misuse("deque finds the queue empty", "enque a buffer first")
        slot = self._queued.popleft()
        self._pipes.wait_flag(slot.ready)
        self._handed_out[slot.local._view.buffer] = slot
        return slot.local

    def free(self, local: Local) -> None:
        """Give a buffer back. It is free when the consumer pipe has finished its work so far.

        Args:
            local: A buffer from this queue's `alloc` or `deque`, or a view of one.
        """
        slot = self._take_back(local, "free")
        self._free.append(slot)
        slot.was_used = True
        self._pipes.set_flag(slot.freed, self._site)

    def _take_back(self, local: Local, call: str) -> _Slot:
        slot = self._handed_out.pop(local._view.buffer, None) if isinstance(local, Local) else None
        if slot is None:
            why = f"{call} is given {local!r}, which this queue has not handed out"
            self._misuse(why, "pass what its alloc or deque returned, once")
        return slot

    def _misuse(self, what: str, fix: str) -> NoReturn:
        parties = [("queue", self._context.site())]
        self._context.stop("flag", f"{self._pipes.label}: {what}", parties, fix)
