"""Assertions on a trace, for tests of overlap and latency."""

from .tools.testing.assertions import (
    assert_duration,
    assert_loop_stall,
    assert_no_overlap,
    assert_order,
    assert_overlap,
)

__all__ = [
    "assert_duration",
    "assert_loop_stall",
    "assert_no_overlap",
    "assert_order",
    "assert_overlap",
]
