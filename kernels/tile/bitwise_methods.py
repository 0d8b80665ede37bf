"""The bitwise vector instructions, as methods of `Core`."""

import math

from ...device.errors import whole_number
from .local import Local
from .vector_methods import Source, VectorMethods


class BitwiseMethods(VectorMethods):
    """On the 910B, reinterpret other dtypes to use these. The 950PR takes every integer dtype."""

    def bitwise_and(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a & b` for each element.

        Args:
            dst: A tensor in UB, of int16 or uint16.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("bitwise_and", (dst, a, b))

    def bitwise_or(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a | b` for each element.

        Args:
            dst: A tensor in UB, of int16 or uint16.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("bitwise_or", (dst, a, b))

    def bitwise_xor(self, dst: Local, a: Source, b: Source, /) -> None:
        """Compute `dst = a ^ b` for each element.

        This is a library function of several instructions, whose cost is assumed.

        Args:
            dst: A tensor in UB, of int16 or uint16.
            a: A tensor in UB with the shape and dtype of `dst`, or a number.
            b: The same as for `a`.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, both sources are
                numbers, or the dtype cannot hold a number.
        """
        self._issue_vector("bitwise_xor", (dst, a, b))

    def bitwise_not(self, dst: Local, src: Local, /) -> None:
        """Compute `dst = ~src` for each element.

        Args:
            dst: A tensor in UB, of int16 or uint16.
            src: A tensor in UB, with the shape and dtype of `dst`.

        Raises:
            ArgumentError: A tensor is not in UB, or has the wrong shape or dtype.
        """
        self._issue_vector("bitwise_not", (dst, src))

    def shift_left(self, dst: Local, src: Local, bits: int, /) -> None:
        """Compute `dst = src << bits` for each element.

        Unlike in numpy, a signed element keeps its sign bit, and loses the bits below that.

        Args:
            dst: A tensor in UB, of int16, uint16, int32 or uint32.
            src: A tensor in UB, with the shape and dtype of `dst`.
            bits: From 0 to the width of an element. The 950PR takes larger numbers too.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, or `bits` is not
                a whole number in its range.
        """
        self._issue_vector("shift_left", (dst, src, self._shift_count("shift_left", src, bits)))

    def shift_right(self, dst: Local, src: Local, bits: int, /) -> None:
        """Compute `dst = src >> bits` for each element.

        A signed element is filled with its sign bit, and an unsigned one with zeros.

        Args:
            dst: A tensor in UB, of int16, uint16, int32 or uint32.
            src: A tensor in UB, with the shape and dtype of `dst`.
            bits: From 0 to the width of an element. The 950PR takes larger numbers too.

        Raises:
            ArgumentError: A tensor is not in UB or has the wrong shape or dtype, or `bits` is not
                a whole number in its range.
        """
        self._issue_vector("shift_right", (dst, src, self._shift_count("shift_right", src, bits)))

    def _shift_count(self, name: str, src: Local, bits: int) -> int:
        width = self._block.operand(src)[0].dtype.bits
        most = math.inf if self._block.context.chip.vector_has_all_widths else width
        return min(whole_number(bits, f"{name} bits", 0, most), width)
