"""Converts a profiler's times exactly. A float would resolve a time since 1970 only to 256 ns."""

import re
from decimal import Decimal
from typing import Any

_LONGEST_NS = 2**62
_PLAIN = re.compile(r"[0-9]{1,16}\.[0-9]{3}").fullmatch


def nanoseconds(microseconds: Any, what: str) -> int:
    """Convert microseconds, given as a number or as text. Raises ValueError for anything else."""
    ns: int | Decimal
    try:
        if type(microseconds) is int:
            ns = microseconds * 1000
        elif type(microseconds) is str and _PLAIN(microseconds):
            ns = int(microseconds.replace(".", ""))
        else:
            ns = (Decimal(str(microseconds)) * 1000).to_integral_value()
        if -_LONGEST_NS < ns < _LONGEST_NS:
            return int(ns)
    except ArithmeticError:
        pass
    hint = "; write it with a decimal point and no separators" if "," in str(microseconds) else ""
    raise ValueError(f"expected {what} to be microseconds, found {microseconds!r}{hint}")


def parse_times(start: Any, duration: Any) -> tuple[int, int]:
    """Turn a start and a duration in microseconds into a start and an end in nanoseconds."""
    if type(start) is type(duration) is int and 0 <= start < 2**52 and 0 <= duration < 2**40:
        return start * 1000, (start + duration) * 1000
    start_ns = nanoseconds(start, "a start")
    ns = nanoseconds(duration, "a duration")
    if ns < 0:
        raise ValueError(f"expected a duration of 0 or more, found {duration}")
    return start_ns, start_ns + ns
