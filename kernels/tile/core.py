"""The core, as one block of a kernel sees it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ...device.errors import ArgumentError, Code, NpuError, whole_number
from ...device.layout import ShapeLike
from ...device.memory import View
from ...device.units import ceil_div
from ...scheduler.api.copies import to_element
from ...scheduler.api.tensor import Tensor
from ...scheduler.api.tensor import with_view as tensor_with_view
from . import bits
from .bitwise_methods import BitwiseMethods
from .block import BlockState, Operand
from .copies import Copier
from .cube_methods import CubeMethods
from .gather_methods import GatherMethods
from .instructions import VECTOR
from .local import Local, Queue, with_view
from .pipes import Instruction
from .printing import format_message
from .sort_methods import SortMethods
from .sync import CrossCoreSync

AnyTensor = TypeVar("AnyTensor", Tensor, Local)


class Core(CubeMethods, BitwiseMethods, GatherMethods, SortMethods):
    """The core that runs one block of a kernel. It is the first argument of the kernel's function.

    Most methods issue an instruction to a pipe: "s" (scalar), "v" (vector), "m" (cube), "mte1",
    "mte2", "mte3" or "fix". Pipes run side by side, and only flags, queues and barriers order
    them. The destination comes first, as in `core.add(c, a, b)`.

    An error that a method raises fails the kernel's task, and reaches the host as a `TaskError`.
    A fault that the chip would not refuse, such as a race, is reported as a finding.

    Attributes:
        unit: The kind of this core, "vector" or "cube".
        index: The number of this block, from 0. A mixed kernel numbers its cube cores and its
            vector cores separately.
        count: How many blocks of this `unit` the launch has.
    """

    def __init__(self, block: BlockState, sync: CrossCoreSync, copier: Copier) -> None:
        super().__init__(block, copier)
        self.unit = block.unit
        self.index = block.index
        self.count = block.count
        self._context = block.context
        self._chip = block.context.chip
        self._pipes = block.pipes
        self._sync = sync

    def tiles(self, size: int, tile: int) -> Iterator[slice]:
        """Cut `size` elements into tiles, and give this block its share of them.

        Args:
            size: The number of elements that all the blocks share.
            tile: The number of elements in a tile. The very last tile may be shorter.

        Returns:
            A slice for each of this block's tiles, which are neighbours. There may be none.

        Raises:
            ArgumentError: `size` is not a whole number from 0, or `tile` is not one from 1.
        """
        tiles = ceil_div(whole_number(size, "tiles size"), whole_number(tile, "tiles tile", 1))
        first, last = (ceil_div(tiles * at, self.count) for at in (self.index, self.index + 1))
        return (slice(at * tile, min((at + 1) * tile, size)) for at in range(first, last))

    def local(self, memory: str, shape: ShapeLike, dtype: Any) -> Local:
        """Allocate a tensor in one of the core's own memories, until the block ends.

        If the memory is full, the kernel stops with an `out-of-bounds` finding.

        Args:
            memory: "ub" on a vector core; "l1", "l0a", "l0b", "l0c" or "bt" (the bias table) on a
                cube core.
            shape: A size, or a sequence of sizes. For int4, the last size must be even, or in
                L0B the first.
            dtype: A `DataType`, a numpy type, or the name of either.

        Returns:
            The uninitialized tensor. It lies directly after the previous one in that memory.

        Raises:
            ArgumentError: The core has no such memory, the shape is invalid, or kernels do not
                model the dtype.
        """
        return self._block.memories.allocate(memory, shape, dtype, 1)[0]

    def queue(self, position: str, shape: ShapeLike, dtype: Any, buffers: int = 2) -> Queue:
        """Allocate buffers that pass from one pipe to another, like Ascend C's `TQue`.

        If the memory is full, the kernel stops with an `out-of-bounds` finding.

        Args:
            position: On a vector core, "vec_in" (mte2 to v), "vec_out" (v to mte3) or
                "vec_through" (mte2 to mte3). On a cube core, "l1" (mte2 to mte1), "l0a", "l0b" or
                "bt" (mte1 to m), or "l0c" (m to fix).
            shape: The shape of each buffer.
            dtype: The element type of the buffers.
            buffers: How many buffers, at most the chip's number of flag ids. Two give double
                buffering.

        Returns:
            The queue, with all its buffers free.

        Raises:
            ArgumentError: The core has no such position, or another argument is invalid.
        """
        count = whole_number(buffers, "queue buffers", 1, self._chip.flag_ids)
        memories = self._block.memories
        return Queue(self._context, self._pipes, memories, position, shape, dtype, count)

    def reinterpret(self, tensor: AnyTensor, dtype: Any) -> AnyTensor:
        """View the bytes of a tensor as another dtype, like Ascend C's `ReinterpretCast`.

        No element moves, and it takes no time. The checks judge both views by their bytes.

        Args:
            tensor: A tensor in device memory, or a local tensor.
            dtype: The new element type. If its width differs, the last axis changes its size to
                keep its bytes. Of two int4 elements, the first is the low half of their byte.

        Returns:
            A view of the same memory.

        Raises:
            ArgumentError: Kernels do not model `dtype`; the widths differ, and the rows are not
                contiguous or not whole elements of `dtype`; or the host allocated the tensor with
                a dtype of less than a byte.
        """
        view = bits.reinterpret(self._block.operand(tensor)[0], bits.kernel_dtype(dtype))
        if isinstance(tensor, Local):
            return with_view(tensor, view)
        return tensor_with_view(tensor, view)

    def set_flag(self, source: str, target: str, id: int) -> None:
        """Set a flag when the pipe `source` has finished the work issued to it so far.

        A flag that is set twice with no wait between, or is left set, is a `flag` finding.

        Args:
            source: The pipe that sets the flag.
            target: The pipe that waits for it.
            id: Which flag of this pair of pipes, from 0 to 7 on the built-in chips.

        Raises:
            ArgumentError: The core has no flags between these pipes, or `id` is out of range.
        """
        self._pipes.set_flag(self._pipes.flag(source, target, id), self._context.site())

    def wait_flag(self, source: str, target: str, id: int) -> None:
        """Make the later work of the pipe `target` wait until a flag is set, and clear the flag.

        A wait that no set can satisfy stops the kernel with a `flag` finding.

        Args:
            source: The pipe that sets the flag.
            target: The pipe that waits for it.
            id: Which flag of this pair of pipes, from 0 to 7 on the built-in chips.

        Raises:
            ArgumentError: The core has no flags between these pipes, or `id` is out of range.
        """
        self._pipes.wait_flag(self._pipes.flag(source, target, id))

    def barrier(self, pipe: str = "all") -> None:
        """Make the later work of a pipe wait for its earlier work.

        Args:
            pipe: One pipe, or "all" to make all later work wait for all earlier work.

        Raises:
            ArgumentError: The core has no such pipe, or it is "s", which is always in order.
        """
        self._pipes.barrier(pipe)

    async def sync_all(self, count: int | None = None) -> None:
        """Wait at a barrier between blocks, until all have arrived and finished their work.

        A barrier that can never be passed stops the kernel with a `flag` finding.

        Args:
            count: How many blocks must arrive. By default, all the blocks of the launch. In a
                mixed kernel, each cube core and each vector core counts as one.

        Raises:
            ArgumentError: `count` is not a whole number from 1.
        """
        await self._sync.sync_all(self._block, count)

    def signal(self, pipe: str, id: int) -> None:
        """In a mixed kernel, signal from a cube core to its vector cores, or the other way.

        A signal that is never waited for is a `flag` finding.

        Args:
            pipe: The signal is sent when this pipe has finished the work issued to it so far.
            id: Which signal, from 0 to 15 on the built-in chips.

        Raises:
            ArgumentError: The kernel is not mixed, `pipe` is "s" or is not a pipe of this core,
                or `id` is out of range.
        """
        id = whole_number(id, "signal id", 0, self._chip.signal_ids - 1)
        self._sync.signal(self._block, pipe, id)

    async def wait_signal(self, id: int) -> None:
        """In a mixed kernel, wait for a signal.

        A cube core waits for all its vector cores, and a vector core for its cube core. A signal
        that never comes stops the kernel with a `flag` finding.

        Args:
            id: Which signal, from 0 to 15 on the built-in chips.

        Raises:
            ArgumentError: The kernel is not mixed, or `id` is out of range.
        """
        id = whole_number(id, "signal id", 0, self._chip.signal_ids - 1)
        await self._sync.wait_signal(self._block, id)

    def get(self, source: Operand, index: Any = 0) -> Any:
        """Read one element with the scalar unit, after the pipes that have used its tensor.

        An index outside the tensor stops the kernel with an `out-of-bounds` finding.

        Args:
            source: A tensor in device memory or UB.
            index: An integer, or a tuple with an integer for each axis.

        Returns:
            The element, as a numpy scalar. With `values=False`, an unknown one is zero.

        Raises:
            ArgumentError: The tensor is in another memory, or `index` is not of one element.
        """
        known = self._context.known_values
        if not (self._context.values or known):
            raise NpuError("core.get: a kernel that is only being timed has no value to read")
        view = self._element(source, index)
        if self._context.is_watched:
            self._context.read.add(view)
        self._pipes.issue_scalar(Instruction("get", self._scalar_ns(view), (view,), in_order=True))
        return known.read(view) if known else view.array()[()]

    def set(self, target: Operand, index: Any, value: Any) -> None:
        """Write one element with the scalar unit, after the pipes that have used its tensor.

        An index outside the tensor stops the kernel with an `out-of-bounds` finding.

        Args:
            target: A tensor in device memory or UB.
            index: An integer, or a tuple with an integer for each axis.
            value: A number. A float dtype may round it, but an integer dtype must hold it exactly.

        Raises:
            ArgumentError: The tensor is in another memory, `index` is not of one element, or the
                dtype cannot hold `value`.
        """
        view = self._element(target, index)
        if self._context.is_watched:
            self._context.written.add(view)
        element = to_element(value, view.dtype.stored, "core.set")

        def compute() -> None:
            np.copyto(view.array(), element)

        work = Instruction("set", self._scalar_ns(view), (), (view,), compute, in_order=True)
        self._pipes.issue_scalar(work)

    def scalar_work(self, cycles: float) -> None:
        """Keep the scalar unit busy. Use it for arithmetic, which takes no time in Python.

        Args:
            cycles: For how many clock cycles.

        Raises:
            ArgumentError: `cycles` is not a finite number from 0.
        """
        if not isinstance(cycles, int | float | np.integer) or not 0 <= cycles < math.inf:
            raise ArgumentError(f"scalar_work: expected cycles, 0 or more, found {cycles!r}")
        self._block.scalar_work(cycles)

    def printf(self, format: str, *values: Any) -> None:
        """Print a message, which is shown after the kernel has run.

        Like `dump`, `timestamp` and `check`, it takes no time and orders nothing.

        Args:
            format: The text, with Python's `%` formats.
            *values: A value for each format.

        Raises:
            ArgumentError: `format` is not a string, or does not match the values.
        """
        self._block.print_area.add_text("printf", format_message(format, values))

    def dump(self, tensor: Operand, label: str = "") -> None:
        """Print a tensor, with the values that the instructions executed so far have left in it.

        Args:
            tensor: A tensor in device memory, or a local tensor.
            label: The heading. By default, the tensor's name.

        Raises:
            ArgumentError: `tensor` is neither local nor on this device.
        """
        self._block.print_area.add_tensor(*self._block.operand(tensor), str(label))

    def timestamp(self, label: str | int) -> None:
        """Mark the scalar unit's time in the trace.

        The scalar unit runs ahead of the other pipes. To time their work, put a barrier first.

        Args:
            label: The name of the mark.
        """
        self._block.print_area.add_timestamp(str(label), self._pipes.timestamp())

    def check(self, condition: object, format: str = "", *values: Any) -> None:
        """Print a message and fail the kernel's task, unless `condition` is true.

        Args:
            condition: What must be true.
            format: The message, with Python's `%` formats.
            *values: A value for each format.

        Raises:
            AssertionError: `condition` is false.
            ArgumentError: `condition` is false, and `format` does not match the values.
        """
        if not condition:
            at = self._context.sites[self._context.site()].brief
            text = f"check failed at {at}: {format_message(format, values)}".removesuffix(": ")
            self._block.print_area.add_text("assert", text)
            raise AssertionError(f"{self._block.label}: {text}")

    if not TYPE_CHECKING:  # a type checker that saw this method would accept any misspelt name

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"a core has no {name!r}; its vector instructions: {list(VECTOR)}")

    def _element(self, operand: Operand, index: Any) -> View:
        """The view of the one element that a scalar access names."""
        view, memory = self._block.operand(operand)
        try:
            layout = view.layout.index(index)
        except IndexError as error:
            self._context.stop(
                "out-of-bounds",
                f"{operand!r}: {error}",
                [("scalar", self._context.site())],
                "check the index",
            )
        if layout.shape or memory not in ("gm", "ub"):
            raise ArgumentError(
                f"expected one element of device memory or UB, found {operand!r}[{index}]"
            )
        if view.dtype is bits.INT4:
            why = f"the scalar unit expects whole bytes, found {operand!r}; reinterpret it as int8"
            raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
        return View(view.buffer, view.dtype, layout)

    def _scalar_ns(self, view: View) -> float:
        """How long a scalar access takes."""
        if view.buffer.address:  # only a buffer in device memory has an address
            return self._chip.dma_start_ns
        return self._chip.scalar_access_cycles * self._block.cycle_ns
