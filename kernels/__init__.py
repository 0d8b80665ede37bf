"""What runs on a stream: operators, their stage plans, and the lowering of copies to DMA."""

from .lowering import lower_copy, lower_tile

__all__ = ["lower_copy", "lower_tile"]
