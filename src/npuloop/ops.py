"""Operators. Each queues one kernel on `stream`, or on the default stream, and returns at once."""

from .kernels.elementwise import add, gelu, mul
from .kernels.matmul import matmul
from .kernels.operator import Tiling

__all__ = ["Tiling", "add", "gelu", "matmul", "mul"]
