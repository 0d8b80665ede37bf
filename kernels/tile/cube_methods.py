"""The cube's instructions, as methods of `Core`: the multiply, and moving its result out."""

import numpy as np

from ...device.chip import Chip
from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code
from ...device.memory import View
from ...device.units import ceil_div, round_up
from . import bits
from .block import Operand
from .conversions import conversion_in_copy, scale_by_column, scale_by_number
from .copy_methods import CopyMethods
from .local import Local
from .pipes import Instruction
from .vector_methods import Source

# For each dtype that the cube multiplies: the dtype of the result in L0C.
_ACCUMULATORS = {
    **dict.fromkeys((DataType.FLOAT16, DataType.BF16, DataType.FLOAT), DataType.FLOAT),
    **dict.fromkeys((DataType.INT8, DataType.INT4), DataType.INT32),
}
_FLOAT32_IS_EXACT_TO = 2**24


class CubeMethods(CopyMethods):
    """The instructions of `Core` that only a cube core has."""

    def mmad(
        self, c: Local, a: Local, b: Local, accumulate: bool = False, bias: Local | None = None
    ) -> None:
        """Multiply two matrices on the "m" pipe: `c = a @ b`, `c += a @ b` or `c = a @ b + bias`.

        Args:
            c: An [m, n] tensor in L0C: int32 if the operands are integers, and otherwise float32.
            a: An [m, k] tensor in L0A, of float16, bfloat16, float32, int8 or int4. The 950PR has
                no int4.
            b: A [k, n] tensor in L0B, with the dtype of `a`.
            accumulate: Whether to add to `c`. If `c` is small, put `barrier("m")` between this
                instruction and the one that wrote `c`.
            bias: An [n] tensor in the bias table, "bt", with the dtype of `c`. Each row of `c`
                starts from it, so give it only to the first step along k. If it does not start on
                64 bytes, that is a `misaligned` finding.

        Raises:
            ArgumentError: A memory, shape or dtype is wrong, or there is a bias together with
                `accumulate` or with int4.
        """
        block = self._block
        chip = block.context.chip
        (c_view, a_view, b_view), memories = zip(*map(block.operand, (c, a, b)), strict=True)
        shapes = c.shape, a.shape, b.shape
        fits = all(len(shape) == 2 for shape in shapes) and a.shape[1] == b.shape[0]
        if memories != ("l0c", "l0a", "l0b") or not fits or c.shape != (a.shape[0], b.shape[1]):
            raise ArgumentError(f"mmad: expected l0c[m, n], l0a[m, k], l0b[k, n]; found {c, a, b}")
        dtype = a_view.dtype
        if (
            b_view.dtype is not dtype
            or _ACCUMULATORS.get(dtype) is not c_view.dtype
            or (dtype is bits.INT4 and not chip.cube_has_int4)
        ):
            why = f"mmad: the cube has no {dtype} x {b_view.dtype} into {c_view.dtype}"
            raise ArgumentError(f"{why} on {chip.name}", Code.UNSUPPORTED_DATA_TYPE)
        start = c_view if accumulate else None
        if bias is not None:
            start = self._bias_view(bias, c_view, dtype, accumulate)

        def compute() -> None:
            product = _multiply(bits.read(a_view), bits.read(b_view))
            c_view.array()[...] = product if start is None else start.array() + product

        reads = (bits.stored(a_view), bits.stored(b_view), *([start] if start else ()))
        fractals = ceil_div(c.shape[0], chip.cube_block) * ceil_div(c.shape[1], chip.cube_block)
        cycles = fractals * _cycles_per_fractal(chip, a.shape[1], dtype) + chip.cube_start_cycles
        in_order = not accumulate or fractals >= chip.mmad_ordered_blocks
        ns = cycles * block.cycle_ns
        work = Instruction("mmad", ns, reads, (c_view,), compute, in_order=in_order)
        block.pipes.issue("m", work, block.context.site())

    def fixpipe(
        self, dst: Operand, src: Local, relu: bool = False, atomic: str | None = None,
        scale: Source | None = None, offset: int = 0,
    ) -> None:  # fmt: skip
        """Move a result out of L0C on the "fix" pipe, and convert it to the dtype of `dst`.

        With no scale, float32 may become float16 or bfloat16. With a scale, int32 may become
        float16, and int32 or float32 may become int8 or uint8, which is rounded and saturates.
        The 950PR can also scale int32 to bfloat16, and float32 to each of these float types.

        Args:
            dst: A tensor in device memory or L1.
            src: A tensor in L0C, with the shape of `dst`.
            relu: Whether to replace negative elements with zero, before they are scaled.
            atomic: "add", "max" or "min", to combine a store with what device memory holds.
            scale: A number to multiply by, of which 10 bits of mantissa are kept. Or a uint64
                tensor in L1 with the vendor's quantization parameter for each column: a float32
                scale in bits 0 to 31, an offset in bits 37 to 45, and bit 46 set for int8. If
                that does not start on 32 bytes, it is a `misaligned` finding.
            offset: From -256 to 255. It is added to an 8-bit result that a number has scaled.

        Raises:
            ArgumentError: A memory or shape is wrong, the chip has no such conversion, or
                `atomic`, `scale` or `offset` is invalid for this copy.
        """
        chip = self._block.context.chip
        dst_view, target = self._block.operand(dst)
        src_view, source = self._block.operand(src)
        if source != "l0c" or dst_view.layout.shape != src_view.layout.shape:
            raise ArgumentError(f"fixpipe: expected a tile of L0C like {dst!r}, found {src!r}")
        dtypes = dst_view.dtype, src_view.dtype
        if scale is not None and not isinstance(scale, Operand):
            conversion = scale_by_number(chip, *dtypes, relu, scale, offset)
        elif offset:
            raise ArgumentError(f"fixpipe: an offset expects a number as scale, found {scale!r}")
        elif scale is None:
            conversion = conversion_in_copy(chip, *dtypes, target, relu)
        else:
            table = self._row_view("fixpipe scale", scale, "l1", DataType.UINT64, src_view)
            self._check_start("fixpipe's scale", scale, chip.dma_block_bytes)
            conversion = scale_by_column(chip, *dtypes, relu, table)
        self._transfer(dst_view, src_view, (source, target), 0, True, atomic, conversion)

    def _bias_view(self, bias: Local, c: View, operands: DataType, accumulate: bool) -> View:
        if accumulate:
            raise ArgumentError(
                "mmad: expected a bias or accumulate, found both; "
                "give the bias only to the first step along k"
            )
        if operands is bits.INT4:
            why = "mmad: a bias expects operands of 8 bits or more, found int4"
            raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
        view = self._row_view("mmad bias", bias, "bt", c.dtype, c)
        self._check_start("mmad's bias", bias, self._block.context.chip.bt_block_bytes)
        return view

    def _row_view(self, what: str, row: Local, memory: str, dtype: DataType, matrix: View) -> View:
        """The view of an operand that has one element for each column of `matrix`."""
        view, found_in = self._block.operand(row)
        shape = matrix.layout.shape[-1:]
        matches = (found_in, view.dtype, view.layout.shape) == (memory, dtype, shape)
        if not (matches and view.layout.contiguous):
            expected = f"a contiguous {dtype}{list(shape)} in {memory}"
            raise ArgumentError(f"{what}: expected {expected}, found {row!r}")
        return view


def _cycles_per_fractal(chip: Chip, k: int, dtype: DataType) -> float:
    per_block = chip.dma_block_bytes * 8 // dtype.bits
    per_cycle = chip.cube_float32_depth if dtype is DataType.FLOAT else per_block
    return round_up(k, per_block) / per_cycle


def _multiply(a: Array, b: Array) -> Array:
    """The product in float32, or the exact product of int8 matrices in int32."""
    if a.dtype != np.int8:
        return a.astype(np.float32) @ b.astype(np.float32)
    # numpy has a fast multiply only for floats. It is exact if the float holds every partial sum.
    largest_sum = a.shape[1] * 128 * 128
    wide = np.float32 if largest_sum <= _FLOAT32_IS_EXACT_TO else np.float64
    product: Array = a.astype(wide) @ b.astype(wide)
    return product.astype(np.int32)
