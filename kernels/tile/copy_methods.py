"""The copies, as methods of `Core`. copies.py has their paths and costs."""

from ...device.dma import MisalignedError
from ...device.errors import ArgumentError, whole_number
from ...device.layout import Layout
from ...device.memory import View
from ...scheduler.api.tensor import Tensor
from ...scheduler.api.tensor import view_of as tensor_view_of
from . import bits
from .block import BlockState, Operand
from .conversions import Conversion, conversion_in_copy
from .copies import Copier, Price, plain_copy
from .instructions import COPY_IN_UB
from .local import Local, check_writable, view_of, with_view
from .vector_methods import VectorMethods


class CopyMethods(VectorMethods):
    """The copies of `Core`. One within UB is a vector instruction, and the others are DMA."""

    def __init__(self, block: BlockState, copier: Copier) -> None:
        super().__init__(block)
        self._copier = copier
        self._plain_copies: dict[object, Price] = {}
        """The copies between device memory and the core that have passed their checks."""

    def copy(self, dst: Operand, src: Operand, l2: bool = True, atomic: str | None = None) -> None:
        """Copy between two views of one shape. Their memories decide which pipe does it.

        A layout in UB that DMA cannot produce stops the kernel with a `misaligned` finding.

        Args:
            dst: A tensor in device memory, or a local tensor.
            src: Likewise. It has the dtype of `dst`, except that float32 in L0C may be converted,
                and that float16 becomes float32 on its way from L1 to the bias table.
            l2: Whether an access to device memory goes through the L2 cache.
            atomic: "add", "max" or "min", to combine a store with what device memory holds.

        Raises:
            ArgumentError: The shapes or dtypes differ, the chip has no path between the two
                memories, or `atomic` is invalid for this copy.
        """
        block = self._block
        local, gm = (dst, src) if type(dst) is Local else (src, dst)
        key = None
        if type(local) is Local and type(gm) is Tensor and atomic is None:
            near, far = view_of(local), tensor_view_of(gm)
            layout = far.layout
            start = layout.offset * far.dtype.stored_bytes % self._copier.line_bytes
            key = near, local is dst, gm.device, layout.shape, layout.strides, far.dtype, start, l2
            if price := self._plain_copies.get(key):
                work = plain_copy(near, far, local is src, l2, price)
                block.pipes.issue(price[0], work, block.context.caller(2))
                return
        dst_view, target = block.operand(dst)
        src_view, source = block.operand(src)
        converts = source == "l0c" or target == "bt"
        if dst_view.layout.shape != src_view.layout.shape or (
            dst_view.dtype is not src_view.dtype and not converts
        ):
            raise ArgumentError(f"copy: expected one shape and dtype, found {src!r} into {dst!r}")
        if source == target == "ub" and atomic is None:
            self._issue_vector("copy", (dst, src), COPY_IN_UB)
            return
        conversion = None
        if converts:
            chip = self._block.context.chip
            conversion = conversion_in_copy(chip, dst_view.dtype, src_view.dtype, target)
            if isinstance(dst, Local) and isinstance(src, Local) and target == "bt":
                self._check_start("a copy to the bias table", dst, chip.bt_block_bytes)
                self._check_start("a copy to the bias table", src, chip.dma_block_bytes)
        if isinstance(dst, Local):
            check_writable("copy", dst)
        address = _ub_address(dst, src)
        price = self._transfer(
            dst_view, src_view, (source, target), address, l2, atomic, conversion
        )
        if key and not (converts or dst_view.dtype is bits.INT4 or block.context.is_watched):
            self._plain_copies[key] = price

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
        dst_view, target = self._block.operand(dst)
        src_view, source = self._block.operand(src)
        if dst_view.dtype is not src_view.dtype:
            raise ArgumentError(f"data_copy: expected one dtype, found {src!r} into {dst!r}")
        per_block = self._block.context.chip.dma_block_bytes * 8 // dst_view.dtype.bits
        moved = whole_number(count, "data_copy count") // per_block * per_block
        if moved != count:
            self._block.fault(
                "misaligned",
                f"data_copy moves whole blocks: of {count} elements, only {moved}",
                "use core.copy, which moves exact lengths",
            )
        for view in (dst_view, src_view):
            if (room := view.buffer.nbytes * 8 // view.dtype.bits - view.layout.offset) < moved:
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

    def _transfer(
        self, dst: View, src: View, memories: tuple[str, str], ub_address: int, l2: bool,
        atomic: str | None, conversion: Conversion | None = None,
    ) -> Price:  # fmt: skip
        """Issue a DMA copy. `memories` names the source's memory, then the destination's."""
        context = self._block.context
        try:
            price, work = self._copier.copy(dst, src, memories, ub_address, l2, atomic, conversion)
        except MisalignedError as error:
            what, _, fix = str(error).partition(". ")
            fix = fix or "slice at multiples of 32 bytes"
            context.stop("misaligned", what, [("copy", context.site())], fix)
        if context.is_watched:
            context.written.add(bits.stored(dst))
            context.read.add(bits.stored(src))
        site = context.caller(3)  # skip this frame and the public method's
        self._block.pipes.issue(price[0], work, site)
        return price

    def _check_start(self, call: str, tensor: Local, multiple: int) -> None:
        if tensor.address % multiple:
            what = f"{call} needs a start on {multiple} bytes, but has {tensor}"
            fix = f"slice at multiples of {multiple // tensor.dtype.itemsize} elements"
            self._block.fault("misaligned", what, fix)


def _ub_address(dst: Operand, src: Operand) -> int:
    """The address of the end of a copy that is in UB, or 0 if neither is."""
    if isinstance(dst, Local) and dst.memory == "ub":
        return dst.address
    return src.address if isinstance(src, Local) and src.memory == "ub" else 0
