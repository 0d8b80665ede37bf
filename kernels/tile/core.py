"""The core, as one block of a kernel sees it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.dma import MisalignedError
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code, NpuError, whole_number
from ...device.layout import Layout, ShapeLike
from ...device.memory import View
from ...device.units import ceil_div, round_up
from ...scheduler.api.tensor import Tensor, view_on
from ...scheduler.api.transfers import to_element
from . import vector
from .copies import ACCUMULATORS
from .debug import Area, formatted
from .instructions import VECTOR, VectorInstruction, cast, cast_modes
from .local import Local, Memories, Queue
from .pipes import Instruction, Pipes

if TYPE_CHECKING:
    from .run import Run

Operand = Tensor | Local


class Core:
    """Vector instructions are methods too, destination first: `core.add(c, a, b)`."""

    def __init__(self, run: "Run", unit: str, index: int, count: int, number: int) -> None:
        self.unit, self.index, self.count = unit, index, count
        self._run, self._chip, self._caller = run, run.chip, run._host.sites.caller
        self._pipes = Pipes(run, unit, number, f"{unit} block {index}")
        self._memories = Memories(run, unit)
        self._area = Area(run)
        self._cycle_ns = 1000 / run.chip.clock_mhz
        self._sound: dict[object, Instruction] = {}
        """Vector instructions with no scalar and no fault. A loop repeats them on its buffers."""

    def tiles(self, size: int, tile: int) -> Iterator[slice]:
        """This block's share of `size` elements, tile by tile. The last may be short."""
        tiles = ceil_div(whole_number(size, "tiles size"), whole_number(tile, "tiles tile", 1))
        first, last = (ceil_div(tiles * at, self.count) for at in (self.index, self.index + 1))
        return (slice(at * tile, min((at + 1) * tile, size)) for at in range(first, last))

    def local(self, memory: str, shape: ShapeLike, dtype: Any) -> Local:
        return self._memories.allocate(memory, shape, dtype, 1)[0]

    def queue(self, position: str, shape: ShapeLike, dtype: Any, buffers: int = 2) -> Queue:
        count = whole_number(buffers, "queue buffers", 1, self._chip.flag_ids)
        return Queue(self._run, self._pipes, self._memories, position, shape, dtype, count)

    def set_flag(self, source: str, target: str, id: int) -> None:
        self._pipes.set_flag(self._pipes.flag(source, target, id), self._run.site())

    def wait_flag(self, source: str, target: str, id: int) -> None:
        self._pipes.wait_flag(self._pipes.flag(source, target, id))

    def barrier(self, pipe: str = "all") -> None:
        self._pipes.barrier(pipe)

    async def sync_all(self, count: int | None = None) -> None:
        """Wait until `count` blocks have arrived. By default, all of this launch's."""
        await self._run.meet(self, count)

    def signal(self, pipe: str, id: int) -> None:
        """In a mixed kernel, once `pipe` gets here: release this block's other kind of core."""
        self._run.signal(self, pipe, whole_number(id, "signal id", 0, self._chip.signal_ids - 1))

    async def wait_signal(self, id: int) -> None:
        """A cube core waits for all its vector cores, and a vector core for its cube core."""
        await self._run.wait_signal(
            self, whole_number(id, "signal id", 0, self._chip.signal_ids - 1)
        )

    def copy(self, dst: Operand, src: Operand, l2: bool = True, atomic: str | None = None) -> None:
        """Any two views of one shape. `atomic` is "add", "max" or "min", for a store."""
        (into, target), (out_of, source) = self._operand(dst), self._operand(src)
        if into.layout.shape != out_of.layout.shape or (
            into.dtype is not out_of.dtype and source != "l0c"
        ):
            raise ArgumentError(f"copy: expected one shape and dtype, found {src!r} into {dst!r}")
        if source == target == "ub" and atomic is None:
            return self._vector("copy", _MOVE, dst, src)
        return self._transfer(into, out_of, (source, target), _address(dst, src), l2, atomic)

    def fixpipe(
        self, dst: Operand, src: Local, relu: bool = False, atomic: str | None = None
    ) -> None:
        """Drain a result from L0C, converting float32 to the destination's float type."""
        (into, target), (out_of, source) = self._operand(dst), self._operand(src)
        if source != "l0c" or into.layout.shape != out_of.layout.shape:
            raise ArgumentError(f"fixpipe: expected a tile of L0C like {dst!r}, found {src!r}")
        self._transfer(into, out_of, (source, target), 0, True, atomic, relu)

    def data_copy(self, dst: Operand, src: Operand, count: int) -> None:
        """The raw instruction: `count` elements from the start of each view, in whole blocks."""
        (into, target), (out_of, source) = self._operand(dst), self._operand(src)
        if into.dtype is not out_of.dtype:
            raise ArgumentError(f"data_copy: expected one dtype, found {src!r} into {dst!r}")
        per_block = self._chip.dma_block_bytes // into.dtype.stored_bytes
        moved = whole_number(count, "data_copy count") // per_block * per_block
        if moved != count:
            self._fault(
                "misaligned", f"data_copy moves whole blocks: of {count} elements, only {moved}",
                "use core.copy, which moves exact lengths",
            )  # fmt: skip
        for view in (into, out_of):
            if (room := view.buffer.whole.size - view.layout.offset) < moved:
                self._fault(
                    "out-of-bounds", f"data_copy of {moved} elements runs past the end of "
                    f"{view.buffer.name}, which has {room} from there", "copy less, with core.copy",
                )  # fmt: skip
                return
        into, out_of = (
            View(v.buffer, v.dtype, Layout.dense((moved,), v.layout.offset)) for v in (into, out_of)
        )
        if isinstance(dst, Local) and isinstance(src, Local):
            self.copy(Local(target, dst._base, into), Local(source, src._base, out_of))
        else:
            self._transfer(into, out_of, (source, target), _address(dst, src), True, None)

    def mmad(self, c: Local, a: Local, b: Local, accumulate: bool = False) -> None:
        """`c = a @ b`, or `c += a @ b`, from L0A and L0B into L0C."""
        (cv, av, bv), memories = zip(*map(self._operand, (c, a, b)), strict=True)
        shapes = c.shape, a.shape, b.shape
        fits = all(len(shape) == 2 for shape in shapes) and a.shape[1] == b.shape[0]
        if memories != ("l0c", "l0a", "l0b") or not fits or c.shape != (a.shape[0], b.shape[1]):
            raise ArgumentError(f"mmad: expected l0c[m, n], l0a[m, k], l0b[k, n]; found {c, a, b}")
        if av.dtype is not bv.dtype or ACCUMULATORS.get(av.dtype) is not cv.dtype:
            why = f"mmad: the cube has no {av.dtype} x {bv.dtype} into {cv.dtype}"
            raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
        chip, item, (m, n), k = self._chip, av.dtype.stored_bytes, c.shape, a.shape[1]
        blocks = ceil_div(m, chip.cube_block) * ceil_div(n, chip.cube_block)
        depth = chip.cube_float32_depth if item == 4 else chip.dma_block_bytes // item
        cycles = blocks * round_up(k, chip.dma_block_bytes // item) / depth + chip.cube_start_cycles

        def run() -> None:
            product = av.array().astype(cv.dtype.stored) @ bv.array().astype(cv.dtype.stored)
            cv.array()[...] = cv.array() + product if accumulate else product

        reads, ordered = (
            (av, bv, cv)[: 2 + accumulate],
            not accumulate or blocks >= chip.mmad_ordered_blocks,
        )
        work = Instruction("mmad", cycles * self._cycle_ns, reads, (cv,), run, in_order=ordered)
        self._pipes.issue("m", work, self._run.site())

    def cast(self, dst: Local, src: Local, mode: str = "none") -> None:
        """`mode` is "none", "rint", "floor", "ceil", "round", "trunc" or "odd"."""
        into, out_of = self._operand(dst)[0].dtype, self._operand(src)[0].dtype
        if mode not in (modes := cast_modes(self._chip, out_of, into)):
            offer = f"takes the modes {sorted(modes)}, not {mode!r}" if modes else "takes two steps"
            raise ArgumentError(f"cast: {out_of} to {into} {offer}", Code.UNSUPPORTED_DATA_TYPE)
        self._vector("cast", _cast(into, mode), dst, src)

    def get(self, source: Operand, index: Any = 0) -> Any:
        """One element, read by the scalar unit."""
        if not self._run.values:
            raise NpuError("core.get: with values=False there is no value to read")
        view = self._element(source, index)
        if self._run.is_watched:
            self._run.read.add(view)
        self._pipes.scalar(Instruction("get", self._scalar_ns(view), (view,), in_order=True))
        return view.array()[()]

    def set(self, target: Operand, index: Any, value: Any) -> None:
        view = self._element(target, index)
        if self._run.is_watched:
            self._run.written.add(view)
        element = to_element(value, view.dtype.stored, "core.set")
        run = lambda: np.copyto(view.array(), element)  # noqa: E731
        self._pipes.scalar(
            Instruction("set", self._scalar_ns(view), (), (view,), run, in_order=True)
        )

    def scalar_work(self, cycles: float) -> None:
        """The scalar unit's own arithmetic, which Python does for free."""
        if not isinstance(cycles, int | float | np.integer) or not 0 <= cycles < math.inf:
            raise ArgumentError(f"scalar_work: expected cycles, 0 or more, found {cycles!r}")
        self._pipes.scalar(Instruction("scalar", cycles * self._cycle_ns))

    def printf(self, format: str, *values: Any) -> None:
        """With `%` formats. Like the next three, it takes no time and orders nothing."""
        self._area.say("printf", formatted(format, values))

    def dump(self, tensor: Operand, label: str = "") -> None:
        """Print a tensor, as the instructions issued so far leave it."""
        self._area.tensor(*self._operand(tensor), str(label))

    def timestamp(self, label: str | int) -> None:
        """Mark the scalar unit's time in the trace. It runs ahead: put a barrier first."""
        self._area.timestamp(str(label), self._pipes.moment())

    def check(self, condition: object, format: str = "", *values: Any) -> None:
        """Fail the task unless `condition` holds."""
        if not condition:
            at = self._run.sites[self._run.site()].brief
            text = f"check failed at {at}: {formatted(format, values)}".removesuffix(": ")
            self._area.say("assert", text)
            raise AssertionError(f"{self._pipes.label}: {text}")

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in VECTOR:
            raise AttributeError(f"a core has no {name!r}; its vector instructions: {list(VECTOR)}")
        setattr(self, name, method := functools.partial(self._vector, name, VECTOR[name]))
        return method

    def _vector(self, name: str, instruction: VectorInstruction, dst: Any, *sources: Any) -> None:
        key = name, instruction, *[isinstance(a, Local) and a._view for a in (dst, *sources)]
        if work := self._sound.get(key):
            return self._pipes.issue("v", work, self._run.site())
        work = vector.prepare(self._chip, name, instruction, dst, sources)
        self._pipes.issue("v", work, self._run.site())
        faults = list(vector.faults(self._chip, name, instruction, dst, sources))
        for kind, what, fix in faults:
            self._fault(kind, what, fix)
        if all(key) and not faults:
            self._sound[key] = work
        return None

    def _transfer(
        self, dst: View, src: View, ends: tuple[str, str], address: int, l2: bool,
        atomic: str | None, relu: bool = False,
    ) -> None:  # fmt: skip
        run = self._run
        try:
            pipe, instruction = run.copier.copy(dst, src, ends, address, l2, atomic, relu)
        except MisalignedError as error:
            what, _, fix = str(error).partition(". ")
            fix = fix or "slice at multiples of 32 bytes"
            run.stop("misaligned", what, [("copy", run.site())], fix)
        if run.is_watched:
            run.written.add(dst)
            run.read.add(src)
        site = self._caller(3)  # past this frame and the public method's, which are always ours
        self._pipes.issue(pipe, instruction, site)

    def _operand(self, operand: Operand) -> tuple[View, str]:
        if isinstance(operand, Local):
            return operand._view, operand.memory
        return view_on(self._run.device, operand, "a kernel's operand", False), "gm"

    def _element(self, operand: Operand, index: Any) -> View:
        view, memory = self._operand(operand)
        try:
            layout = view.layout.index(index)
        except IndexError as error:
            self._run.stop(
                "out-of-bounds",
                f"{operand!r}: {error}",
                [("scalar", self._run.site())],
                "check the index",
            )
        if layout.shape or memory not in ("gm", "ub"):
            raise ArgumentError(
                f"expected one element of device memory or UB, found {operand!r}[{index}]"
            )
        return View(view.buffer, view.dtype, layout)

    def _scalar_ns(self, view: View) -> float:
        return (
            self._chip.dma_start_ns
            if view.buffer.address
            else self._chip.scalar_access_cycles * self._cycle_ns
        )

    def _fault(self, kind: str, what: str, fix: str) -> None:
        self._run.fault(kind, f"{self._pipes.label}: {what}", [("call", self._run.site())], fix)


_MOVE = VectorInstruction(1, np.asarray, frozenset(DataType))


@functools.cache
def _cast(target: DataType, mode: str) -> VectorInstruction:
    convert = functools.partial(cast, target=target.stored, mode=mode)
    return VectorInstruction(1, convert, frozenset(DataType), result="cast")


def _address(dst: Operand, src: Operand) -> int:
    if isinstance(dst, Local) and dst.memory == "ub":
        return dst.address
    return src.address if isinstance(src, Local) and src.memory == "ub" else 0
