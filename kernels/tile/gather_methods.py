"""The vector instructions that pick elements by offsets or by a mask, as methods of `Core`."""

from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, whole_number
from ...device.layout import Layout
from ...device.memory import View
from ...device.units import ceil_div
from . import vector
from .instructions import GATHER, GATHER_MASK, VectorInstruction
from .local import Local, view_of
from .picked import Picked
from .pipes import Instruction
from .vector_methods import VectorMethods

# The vendor's fixed patterns: of each `period` elements, the one at `position` is kept.
_PATTERNS = {1: (2, 0), 2: (2, 1), 3: (4, 0), 4: (4, 1), 5: (4, 2), 6: (4, 3), 7: (1, 0)}


class GatherMethods(VectorMethods):
    """For the checks, these read only the elements that they pick."""

    def gather(self, dst: Local, src: Local, offsets: Local, base: int = 0) -> None:
        """Set each element of `dst` to the element of `src` that is `base + offsets` bytes into it.

        An offset that leaves `src` stops the kernel with an `out-of-bounds` finding, and one that
        is not a multiple of the element size with a `misaligned` finding. To write over the
        elements that are read is a `pipe-race` finding. Unknown offsets give no finding.

        Args:
            dst: A tensor in UB, of any dtype of 16 or 32 bits. The 950PR takes all integers too.
            src: A contiguous tensor in UB, with the dtype of `dst`.
            offsets: A uint32 tensor in UB, with the shape of `dst`. It counts bytes.
            base: The bytes to add to every offset.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, `src` is not
                contiguous, or `base` is not a whole number from 0.
        """
        block = self._block
        context = block.context
        out, source = self._gather_views("gather", GATHER, dst, src, offsets)
        vector.check_contiguous("gather", src)
        base = whole_number(base, "gather base", 0, 2**32 - 1)
        table = view_of(offsets)
        if (table.dtype, offsets.shape) != (DataType.UINT32, dst.shape):
            raise ArgumentError(
                f"gather: expected offsets of uint32{list(dst.shape)}, found {offsets!r}"
            )
        block.report(vector.misaligned(context.chip, "gather", (dst, src, offsets)))
        block.report(vector.partial_overlaps("gather", dst, [offsets]))
        site = context.site()
        item = source.dtype.stored_bytes

        def byte_offsets() -> Array:
            return table.array().astype(np.int64) + base

        def compute() -> None:
            out.array()[...] = GATHER.function(source.array(), byte_offsets() // item)

        def find_reads(_: object) -> None:
            if not context.knows([table]):
                return
            self._check_offsets(src, byte_offsets(), site)
            picked = Picked.at(source, byte_offsets() // item)
            work.reads = table, picked
            if picked.overlaps(out):
                block.fault(*vector.overlap("gather", dst, src), site)

        ns = self._gather_ns(GATHER, dst, dst, [offsets]) if dst.size else 0
        reads = table, Picked.unknown(source)
        work = Instruction("gather", ns, reads, (out,), compute, in_order=True)
        # The pipe may still be waiting for the load of the offsets.
        block.pipes.when_reached("v", find_reads)
        block.pipes.issue("v", work, site)

    def gather_mask(self, dst: Local, src: Local, mask: Local | int) -> int:
        """Copy the elements of `src` that `mask` keeps to the start of `dst`, in order.

        If `dst` is too short for them, the kernel stops with an `out-of-bounds` finding. `dst` may
        lie over `src`, unless it starts later.

        Args:
            dst: A contiguous tensor in UB, of any dtype of 16 or 32 bits. The 950PR takes integers
                of 8 bits too.
            src: A tensor in UB with the dtype of `dst`, and at least one axis.
            mask: A bool tensor in UB with the shape of `src`. Or packed bits, lowest first: a
                tensor in UB of unsigned integers as wide as `src`'s elements, with a bit for each
                element of each row. Or one of the vendor's patterns: 1 or 2 keeps the first or the
                second of every two elements, 3 to 6 keep one of every four, and 7 keeps all.

        Returns:
            How many elements were kept. If `mask` is a tensor, the scalar unit waits for the "v"
            pipe to learn it. With `values=False`, an unknown mask keeps none.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, `dst` is not
                contiguous, or there is no such pattern.
        """
        block = self._block
        context = block.context
        masks: list[Any] = [] if isinstance(mask, int | np.integer) else [mask]
        out, source = self._gather_views("gather_mask", GATHER_MASK, dst, src, *masks)
        vector.check_contiguous("gather_mask", dst)
        if not src.shape:
            raise ArgumentError(f"gather_mask: expected a source with an axis, found {src!r}")
        mask_views = tuple(map(view_of, masks))
        is_known = True
        if isinstance(mask, Local):
            _check_mask(mask, src)
            block.pipes.stop_if_blocked("v")
            is_known = context.knows(mask_views)
            kept = _kept_by_mask(mask, src) if is_known else np.zeros(src.shape, bool)
        else:
            kept = _kept_by_pattern(mask, source.layout)
        block.report(vector.misaligned(context.chip, "gather_mask", (dst, src, *masks)))
        steps = zip(kept.nonzero(), source.layout.strides, strict=True)
        positions = np.sum([indices * stride for indices, stride in steps], axis=0)
        count = len(positions)
        written = self._first_elements("gather_mask", dst, count)
        picked = Picked.at(source, positions)
        if dst.address > src.address and picked.overlaps(written):
            block.fault(*vector.overlap("gather_mask", dst, src))

        def compute() -> None:
            written.array()[...] = GATHER_MASK.function(source.array(), kept)

        ns = self._gather_ns(GATHER_MASK, src, dst, [src, *masks]) if src.size else 0
        reads = (*mask_views, picked)
        work = Instruction("gather_mask", ns, reads, (written,), compute, in_order=True)
        block.pipes.issue("v", work, context.site())
        if masks:
            block.pipes.wait_for("v")
        if not is_known:
            context.guess("gather_mask", mask_views[0], out)
        return count

    def _gather_views(
        self, name: str, instruction: VectorInstruction, dst: Local, src: Local, *others: Local
    ) -> tuple[View, View]:
        vector.check_in_ub(name, dst, (src, *others))
        out, source = view_of(dst), view_of(src)
        chip = self._block.context.chip
        vector.check_dtype(chip, name, instruction, source.dtype)
        if out.dtype is not source.dtype:
            raise ArgumentError(f"{name}: expected one dtype, found {src!r} into {dst!r}")
        for each in (src, *others):
            vector.check_broadcast(chip, name, each)
        return out, source

    def _gather_ns(
        self, instruction: VectorInstruction, walked: Local, dst: Local, sources: list[Local]
    ) -> float:
        """The time of an instruction that takes a step for each element of `walked`."""
        chip = self._block.context.chip
        view = view_of(walked)
        repeats = vector.count_repeats(chip, walked.shape, view.layout.row, view.dtype.bits)
        return vector.duration_ns(chip, instruction, repeats, dst, sources, view.dtype.stored_bytes)

    def _check_offsets(self, src: Local, offsets: Array, site: int) -> None:
        """Stop the kernel at the first offset that does not name an element of `src`."""
        view = view_of(src)
        item = view.dtype.stored_bytes
        for kind, is_bad, expected, fix in (
            ("out-of-bounds", offsets >= view.nbytes, f"below {view.nbytes}", "check the offsets"),
            ("misaligned", offsets % item > 0, f"on {item} bytes", f"multiply indices by {item}"),
        ):
            if is_bad.any():
                first = is_bad.argmax()
                what = (
                    f"{self._block.label}: gather from {src!r} needs byte offsets {expected}, "
                    f"but number {first} is {offsets.flat[first]}"
                )
                self._block.context.stop(kind, what, [("call", site)], fix)


def _check_mask(mask: Local, src: Local) -> None:
    width = view_of(src).dtype.bits
    words = DataType(f"uint{width}"), (*src.shape[:-1], ceil_div(src.shape[-1], width))
    if (view_of(mask).dtype, mask.shape) not in ((DataType.BOOL, src.shape), words):
        raise ArgumentError(
            f"gather_mask: expected a mask of bool{list(src.shape)} or {words[0]}{list(words[1])}, "
            f"found {mask!r}"
        )


def _kept_by_mask(mask: Local, src: Local) -> Array:
    as_bytes = view_of(mask).array().copy().view(np.uint8)
    if mask.dtype == bool:
        return as_bytes > 0
    return np.unpackbits(as_bytes, axis=-1, count=src.shape[-1], bitorder="little") > 0


def _kept_by_pattern(pattern: int, source: Layout) -> Array:
    """A pattern starts again with each run of neighbouring elements."""
    period, position = _PATTERNS[whole_number(pattern, "gather_mask pattern", 1, len(_PATTERNS))]
    kept: Array = np.arange(source.size) % max(source.row, 1) % period == position
    return kept.reshape(source.shape)
