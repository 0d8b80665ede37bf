"""For tests: assertions on a trace, and stand-ins for a project's own torch operators."""

from .tools.pytorch.stand_ins import stand_in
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
    "stand_in",
]
