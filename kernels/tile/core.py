"""The core, as one block of a kernel sees it."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.dma import MisalignedError
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code, NpuError, whole_number
from ...device.layout import Layout, ShapeLike
from ...device.memory import View
from ...device.units import ceil_div, round_up
from ...scheduler.api.copies import to_element
from ...scheduler.api.tensor import Tensor, view_on
from .block import BlockState
from .copies import ACCUMULATORS, Copier
from .instructions import VECTOR, VectorInstruction, cast, cast_modes
from .local import Local, Queue, view_of, with_view
from .pipes import Instruction
from .printing import format_message
from .sync import CrossCoreSync
from .vector_methods import VectorMethods

Operand = Tensor | Local


class Core(VectorMethods):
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
        super().__init__(block)
        self.unit = block.unit
        self.index = block.index
        self.count = block.count
        self._context = block.context
        self._chip = block.context.chip
        self._pipes = block.pipes
        self._sync = sync
        self._copier = copier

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
            memory: "ub" on a vector core; "l1", "l0a", "l0b" or "l0c" on a cube core.
            shape: A size, or a sequence of sizes.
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
                "vec_through" (mte2 to mte3). On a cube core, "l1" (mte2 to mte1), "l0a" or "l0b"
                (mte1 to m), or "l0c" (m to fix).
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

    def copy(self, dst: Operand, src: Operand, l2: bool = True, atomic: str | None = None) -> None:
        """Copy between two views of one shape. Their memories decide which pipe does it.

        A layout in UB that DMA cannot produce stops the kernel with a `misaligned` finding.

        Args:
            dst: A tensor in device memory, or a local tensor.
            src: Likewise. It has the dtype of `dst`, except that float32 in L0C may be converted.
            l2: Whether an access to device memory goes through the L2 cache.
            atomic: "add", "max" or "min", to combine a store with what device memory holds.

        Raises:
            ArgumentError: The shapes or dtypes differ, the chip has no path between the two
                memories, or `atomic` is invalid for this copy.
        """
        dst_view, target = self._operand(dst)
        src_view, source = self._operand(src)
        if dst_view.layout.shape != src_view.layout.shape or (
            dst_view.dtype is not src_view.dtype and source != "l0c"
        ):
            raise ArgumentError(f"copy: expected one shape and dtype, found {src!r} into {dst!r}")
        if source == target == "ub" and atomic is None:
            self._issue_vector("copy", (dst, src), _COPY_IN_UB)
        else:
            self._transfer(dst_view, src_view, (source, target), _ub_address(dst, src), l2, atomic)

    def fixpipe(
        self, dst: Operand, src: Local, relu: bool = False, atomic: str | None = None
    ) -> None:
        """Move a result out of L0C on the "fix" pipe.

        Args:
            dst: A tensor in device memory or L1. A float32 result is converted to its float type.
            src: A tensor in L0C, with the shape of `dst`.
            relu: Whether to replace negative elements with zero on the way.
            atomic: "add", "max" or "min", to combine a store with what device memory holds.

        Raises:
            ArgumentError: A memory or shape is wrong, there is no such conversion, or `atomic`
                is invalid for this copy.
        """
        dst_view, target = self._operand(dst)
        src_view, source = self._operand(src)
        if source != "l0c" or dst_view.layout.shape != src_view.layout.shape:
            raise ArgumentError(f"fixpipe: expected a tile of L0C like {dst!r}, found {src!r}")
        self._transfer(dst_view, src_view, (source, target), 0, True, atomic, relu)

    def data_copy(self, dst: Operand, src: Operand, count: int) -> None:
        """Copy with the raw `DataCopy` instruction, which ignores shapes and strides.

        Args:
            dst: The elements are written one after another, from the start of this view.
            src: The elements are read one after another, from the start of this view.
            count: How many elements. It is rounded down to whole 32-byte blocks, which is a
                `misaligned` finding. Running past the end of an allocation is an `out-of-bounds`
                finding, and then nothing is copied.

        Raises:
            ArgumentError: The dtypes differ, `count` is not a whole number from 0, or the chip
                has no path between the two memories.
        """
        dst_view, target = self._operand(dst)
        src_view, source = self._operand(src)
        if dst_view.dtype is not src_view.dtype:
            raise ArgumentError(f"data_copy: expected one dtype, found {src!r} into {dst!r}")
        per_block = self._chip.dma_block_bytes // dst_view.dtype.stored_bytes
        moved = whole_number(count, "data_copy count") // per_block * per_block
        if moved != count:
            self._block.fault(
                "misaligned",
                f"data_copy moves whole blocks: of {count} elements, only {moved}",
                "use core.copy, which moves exact lengths",
            )
        for view in (dst_view, src_view):
            if (room := view.buffer.whole.size - view.layout.offset) < moved:
                self._block.fault(
                    "out-of-bounds",
                    f"data_copy of {moved} elements runs past the end of "
                    f"{view.buffer.name}, which has {room} from there",
                    "copy less, with core.copy",
                )
                return
        dst_view, src_view = (
            View(view.buffer, view.dtype, Layout.dense((moved,), view.layout.offset))
            for view in (dst_view, src_view)
        )
        if isinstance(dst, Local) and isinstance(src, Local):
            self.copy(with_view(dst, dst_view), with_view(src, src_view))
        else:
            self._transfer(dst_view, src_view, (source, target), _ub_address(dst, src), True, None)

    def mmad(self, c: Local, a: Local, b: Local, accumulate: bool = False) -> None:
        """Multiply two matrices on the "m" pipe: `c = a @ b`, or `c += a @ b`.

        Args:
            c: An [m, n] tensor in L0C: int32 if the operands are int8, and otherwise float32.
            a: An [m, k] tensor in L0A, of float16, bfloat16, float32 or int8.
            b: A [k, n] tensor in L0B, with the dtype of `a`.
            accumulate: Whether to add to `c`. If `c` is small, put `barrier("m")` between this
                instruction and the one that wrote `c`.

        Raises:
            ArgumentError: A memory, shape or dtype is wrong.
        """
        (c_view, a_view, b_view), memories = zip(*map(self._operand, (c, a, b)), strict=True)
        shapes = c.shape, a.shape, b.shape
        fits = all(len(shape) == 2 for shape in shapes) and a.shape[1] == b.shape[0]
        if memories != ("l0c", "l0a", "l0b") or not fits or c.shape != (a.shape[0], b.shape[1]):
            raise ArgumentError(f"mmad: expected l0c[m, n], l0a[m, k], l0b[k, n]; found {c, a, b}")
        if a_view.dtype is not b_view.dtype or ACCUMULATORS.get(a_view.dtype) is not c_view.dtype:
            why = f"mmad: the cube has no {a_view.dtype} x {b_view.dtype} into {c_view.dtype}"
            raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
        chip = self._chip
        item = a_view.dtype.stored_bytes
        m, n = c.shape
        k = round_up(a.shape[1], chip.dma_block_bytes // item)
        fractals = ceil_div(m, chip.cube_block) * ceil_div(n, chip.cube_block)
        k_per_cycle = chip.cube_float32_depth if item == 4 else chip.dma_block_bytes // item
        ns = (fractals * k / k_per_cycle + chip.cube_start_cycles) * self._block.cycle_ns

        def compute() -> None:
            wide = c_view.dtype.stored
            product = a_view.array().astype(wide) @ b_view.array().astype(wide)
            c_view.array()[...] = c_view.array() + product if accumulate else product

        reads = (a_view, b_view, c_view) if accumulate else (a_view, b_view)
        in_order = not accumulate or fractals >= chip.mmad_ordered_blocks
        work = Instruction("mmad", ns, reads, (c_view,), compute, in_order=in_order)
        self._pipes.issue("m", work, self._context.site())

    def cast(self, dst: Local, src: Local, mode: str = "none") -> None:
        """Convert the elements of `src` to the dtype of `dst`, on the "v" pipe.

        Integers saturate. A cast from float32 to float32 rounds to whole numbers.

        Args:
            dst: A tensor in UB.
            src: A tensor in UB, with the shape of `dst`.
            mode: How to round: "none", "rint", "floor", "ceil", "round", "trunc" or "odd".

        Raises:
            ArgumentError: The chip has no such cast or no such mode for it, a tensor is not in
                UB, or the shapes differ.
        """
        target = self._operand(dst)[0].dtype
        source = self._operand(src)[0].dtype
        if mode not in (modes := cast_modes(self._chip, source, target)):
            hint = f"takes the modes {sorted(modes)}, not {mode!r}" if modes else "takes two steps"
            raise ArgumentError(f"cast: {source} to {target} {hint}", Code.UNSUPPORTED_DATA_TYPE)
        self._issue_vector("cast", (dst, src), _cast_instruction(target, mode))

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
        self._block.print_area.add_tensor(*self._operand(tensor), str(label))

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

    def _transfer(
        self, dst: View, src: View, memories: tuple[str, str], ub_address: int, l2: bool,
        atomic: str | None, relu: bool = False,
    ) -> None:  # fmt: skip
        """Issue a DMA copy. `memories` names the source's memory, then the destination's."""
        context = self._context
        try:
            pipe, instruction = self._copier.copy(dst, src, memories, ub_address, l2, atomic, relu)
        except MisalignedError as error:
            what, _, fix = str(error).partition(". ")
            fix = fix or "slice at multiples of 32 bytes"
            context.stop("misaligned", what, [("copy", context.site())], fix)
        if context.is_watched:
            context.written.add(dst)
            context.read.add(src)
        site = context.caller(3)  # skip this frame and the public method's
        self._pipes.issue(pipe, instruction, site)

    def _operand(self, operand: Operand) -> tuple[View, str]:
        """The view behind an operand, and its memory. Device memory is "gm"."""
        if isinstance(operand, Local):
            return view_of(operand), operand.memory
        return view_on(self._context.device, operand, "a kernel's operand", False), "gm"

    def _element(self, operand: Operand, index: Any) -> View:
        """The view of the one element that a scalar access names."""
        view, memory = self._operand(operand)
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
        return View(view.buffer, view.dtype, layout)

    def _scalar_ns(self, view: View) -> float:
        """How long a scalar access takes."""
        if view.buffer.address:  # only a buffer in device memory has an address
            return self._chip.dma_start_ns
        return self._chip.scalar_access_cycles * self._block.cycle_ns


_COPY_IN_UB = VectorInstruction(1, np.asarray, frozenset(DataType))


@functools.cache
def _cast_instruction(target: DataType, mode: str) -> VectorInstruction:
    convert = functools.partial(cast, target=target.stored, mode=mode)
    return VectorInstruction(1, convert, frozenset(DataType), result="cast")


def _ub_address(dst: Operand, src: Operand) -> int:
    """The address of the end of a copy that is in UB, or 0 if neither is."""
    if isinstance(dst, Local) and dst.memory == "ub":
        return dst.address
    return src.address if isinstance(src, Local) and src.memory == "ub" else 0
