"""Times and sizes: checking, rounding and formatting them."""

from .errors import ArgumentError, Code

# About 30 years, which keeps sums of durations inside the trace's 64-bit integers.
_LONGEST_US = 10**15


def to_ns(us: float, what: str) -> int:
    """Convert a user's microseconds to nanoseconds. `what` names the argument in the error."""
    try:
        if 0 <= us <= _LONGEST_US:
            return us * 1000 if type(us) is int else round(float(us) * 1000)
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        f"{what}: expected a duration in microseconds, from 0 to {_LONGEST_US:g}, found {us!r}",
        Code.INVALID_PARAM,
    )


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def show_time(ns: float, digits: int = 3) -> str:
    return _scaled(ns, {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}, digits)


def show_bytes(count: float) -> str:
    return _scaled(count, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}, 3)


def _scaled(value: float, units: dict[str, int], digits: int) -> str:
    """Format `value` in the largest unit that it reaches. `units` come largest first."""
    unit = next(unit for unit, size in units.items() if abs(value) >= size or size == 1)
    scaled = value / units[unit]
    return (
        f"{scaled:.0f} {unit}"
        if abs(scaled) >= 10 ** (digits - 1)
        else f"{scaled:.{digits}g} {unit}"
    )
