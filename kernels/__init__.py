"""What runs on a stream: hand-written kernels, their lowering to DMA, and operators."""

from . import library
from .lowering import lower_copy, lower_tile
from .tile.core import Core
from .tile.launch import kernel
from .tune import tune

__all__ = ["Core", "kernel", "library", "lower_copy", "lower_tile", "tune"]
