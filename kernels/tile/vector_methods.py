"""The vector instructions as methods. instructions.py has what each computes, takes and costs."""

from typing import Any

import numpy as np

from ...device.errors import ArgumentError, Code
from ...device.layout import Layout
from ...device.memory import View
from ...scheduler.api.copies import to_element
from . import vector
from .block import BlockState
from .instructions import ARANGE_WITH_STEP, VECTOR, VectorInstruction, cast_instruction, cast_modes
from .local import Local, view_of
from .pipes import Instruction

Number = float | np.generic
Source = Local | Number
"""A source operand that may be a tensor in UB or a number."""


class VectorMethods:
    """The vector instructions of `Core`. They run on the "v" pipe, in the order of issue.

    No operand is broadcast or converted by itself, except that a number takes the dtype of the
    tensors. A source may be a view from `Local.broadcast_to`. A chip whose vector unit has
    bfloat16, such as the 950PR, accepts it in the place of float16.

    Rows that do not start on 32 bytes are a `misaligned` finding. The destination may be exactly
    a source, but a partial overlap is a `pipe-race` finding. The destination of a reduction is
    free of both rules.
    """

    def __init__(self, block: BlockState) -> None:
        self._block = block
        self._prepared: dict[object, Instruction] = {}
        """The calls that had no number and no fault. A loop repeats them on the same buffers."""

    def add(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a + b` for each element.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("add", (dst, a, b))

    def sub(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a - b` for each element.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("sub", (dst, a, b))

    def mul(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a * b` for each element.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("mul", (dst, a, b))

    def div(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a / b` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("div", (dst, a, b))

    def max(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = max(a, b)` for each element.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("max", (dst, a, b))

    def min(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = min(a, b)` for each element.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("min", (dst, a, b))

    def abs(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = abs(src)` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("abs", (dst, src))

    def relu(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = max(src, 0)` for each element.

        Args:
            dst: A tensor in UB, of float16, float32 or int32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("relu", (dst, src))

    def reciprocal(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = 1 / src` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("reciprocal", (dst, src))

    def sqrt(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = sqrt(src)` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("sqrt", (dst, src))

    def rsqrt(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = 1 / sqrt(src)` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("rsqrt", (dst, src))

    def exp(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = exp(src)` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("exp", (dst, src))

    def ln(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = ln(src)`, the natural logarithm, for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("ln", (dst, src))

    def tanh(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = tanh(src)` for each element.

        This is a library function of several instructions, whose cost is assumed.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("tanh", (dst, src))

    def sin(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = sin(src)`, in radians, for each element.

        This is a library function of several instructions, whose cost is assumed.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("sin", (dst, src))

    def cos(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = cos(src)`, in radians, for each element.

        This is a library function of several instructions, whose cost is assumed.

        Args:
            dst: A tensor in UB, of float16 or float32.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("cos", (dst, src))

    def less(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a < b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16 or float32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("less", (dst, a, b))

    def less_equal(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a <= b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16 or float32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("less_equal", (dst, a, b))

    def greater(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a > b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16 or float32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("greater", (dst, a, b))

    def greater_equal(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a >= b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16 or float32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("greater_equal", (dst, a, b))

    def equal(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a == b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16, float32 or int32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("equal", (dst, a, b))

    def not_equal(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute the mask `dst = (a != b)` for each element.

        Args:
            dst: A bool tensor in UB, with the shape of the sources.
            a: A tensor in UB of float16 or float32, or a number.
            b: The same as for `a`. Two tensors must have one dtype.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("not_equal", (dst, a, b))

    def select(self, dst: Local, mask: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a if mask else b` for each element.

        Args:
            dst: A tensor in UB, of float16 or float32.
            mask: A bool tensor in UB, with the shape of `dst`.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, or the dtype
                cannot hold a number.
        """
        self._issue_vector("select", (dst, mask, a, b))

    def fill(self, dst: Local, value: Source, /) -> None:
        """Set every element of `dst` to `value`.

        Args:
            dst: A tensor in UB, of float16, bfloat16, float32, or integers of 16 or 32 bits.
            value: A number, or a tensor in UB with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, or the dtype
                cannot hold a number.
        """
        self._issue_vector("fill", (dst, value))

    def arange(self, dst: Local, start: Number = 0, step: Number = 1, /) -> None:
        """Fill `dst` with `start`, `start + step`, and so on, along its rows.

        With a step of 1 this is Ascend C's `CreateVecIndex`. With any other it is the library
        function `ArithProgression`, whose cost is assumed. Integers wrap around.

        Args:
            dst: A tensor in UB, of float16, float32, int16 or int32.
            start: The first element.
            step: The difference between neighbours, 0 or more.

        Raises:
            ArgumentError: `dst` is not in UB or has the wrong dtype, the dtype cannot hold a
                number, or `step` is negative.
        """
        difference = to_element(step, np.dtype(float), "arange")
        if difference < 0:
            raise ArgumentError(f"arange: expected a step of 0 or more, found {step!r}")
        instruction = VECTOR["arange"] if difference == 1 else ARANGE_WITH_STEP
        self._issue_vector("arange", (dst, start, step), instruction)

    def broadcast(self, dst: Local, src: Local, /) -> None:
        """Repeat `src` along its axes of size 1, to fill `dst`.

        Args:
            dst: A tensor in UB, of any dtype but int4.
            src: A tensor in UB, with the dtype and the number of axes of `dst`. Each axis has size
                1, or the same size as in `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("broadcast", (dst, src))

    def transpose(self, dst: Local, src: Local, /) -> None:
        """Write the transpose of the matrix `src` to `dst`.

        Args:
            dst: An [n, m] tensor in UB, of any dtype but int4.
            src: An [m, n] tensor in UB, with the dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("transpose", (dst, src))

    def reduce_sum(self, dst: Local, src: Local, /) -> None:
        """Compute the sum of each row of `src`, along its last axis.

        Args:
            dst: A tensor in UB with the dtype of `src`, and one element for each row.
            src: A tensor in UB, of float16 or float32.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("reduce_sum", (dst, src))

    def reduce_max(self, dst: Local, src: Local, /) -> None:
        """Compute the maximum of each row of `src`, along its last axis.

        Args:
            dst: A tensor in UB with the dtype of `src`, and one element for each row.
            src: A tensor in UB, of float16 or float32.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("reduce_max", (dst, src))

    def reduce_min(self, dst: Local, src: Local, /) -> None:
        """Compute the minimum of each row of `src`, along its last axis.

        Args:
            dst: A tensor in UB with the dtype of `src`, and one element for each row.
            src: A tensor in UB, of float16 or float32.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("reduce_min", (dst, src))

    def cast(self, dst: Local, src: Local, mode: str = "none") -> None:
        """Convert the elements of `src` to the dtype of `dst`, on the "v" pipe.

        Integers saturate. A cast from float32 to float32 rounds to whole numbers. int4 casts only
        to and from float16.

        `dst` may lie over `src` if it is narrower and starts where `src` does, or if it is wider
        and ends where `src` does.

        Args:
            dst: A tensor in UB.
            src: A tensor in UB, with the shape of `dst`.
            mode: How to round: "none", "rint", "floor", "ceil", "round", "trunc" or "odd".

        Raises:
            ArgumentError: The chip has no such cast or no such mode for it, a tensor is not in
                UB, or the shapes differ.
        """
        target = self._block.operand(dst)[0].dtype
        source = self._block.operand(src)[0].dtype
        if mode not in (modes := cast_modes(self._block.context.chip, source, target)):
            hint = f"takes the modes {sorted(modes)}, not {mode!r}" if modes else "takes two steps"
            raise ArgumentError(f"cast: {source} to {target} {hint}", Code.UNSUPPORTED_DATA_TYPE)
        self._issue_vector("cast", (dst, src), cast_instruction(target, mode))

    def _issue_vector(
        self, name: str, operands: tuple[Any, ...], instruction: VectorInstruction | None = None
    ) -> None:
        """Issue `instruction`, by default `VECTOR[name]`. The destination is the first operand."""
        block = self._block
        context = block.context
        instruction = instruction or VECTOR[name]
        key = instruction, *[isinstance(each, Local) and view_of(each) for each in operands]
        if work := self._prepared.get(key):
            block.pipes.issue("v", work, context.caller(3))  # skip this frame and the method's
            return
        dst, sources = operands[0], operands[1:]
        work = vector.prepare(context.chip, name, instruction, dst, sources)
        block.pipes.issue("v", work, context.caller(3))
        faults = list(vector.faults(context.chip, name, instruction, dst, sources))
        block.report(faults)
        if all(key) and not faults:
            self._prepared[key] = work

    def _first_elements(self, name: str, dst: Local, count: int) -> View:
        """The start of a contiguous destination. If it is too short, stop the kernel."""
        context = self._block.context
        if count > dst.size:
            what = f"{self._block.label}: {name} writes {count} elements to {dst!r}"
            fix = "give the result room for all that it may get"
            context.stop("out-of-bounds", what, [("call", context.site())], fix)
        view = view_of(dst)
        return View(view.buffer, view.dtype, Layout.dense((count,), view.layout.offset))
