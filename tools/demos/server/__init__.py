"""A continuous-batching server on two tensor parallel ranks, with a paged KV cache."""

from .report import show

__all__ = ["show"]
