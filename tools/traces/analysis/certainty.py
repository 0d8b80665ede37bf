"""How sure a simulated duration is: what its critical path rests on."""

import functools
import tomllib
from collections import Counter
from pathlib import Path

from msgspec import Struct

from ....scheduler.trace.trace import body_of
from .causes import Causes
from .critical import path_in
from .windows import Window

MAX_SPANS = 200_000
"""A summary is meant to be quick, so it does not look for the critical path of a larger trace."""


class Certainty(Struct, frozen=True):
    """What the duration of a trace rests on.

    Attributes:
        shares: The share of the critical path for each basis, as in `Cost.basis`, largest first.
            Time that the program stated, in sleeps and `host_work`, is "given".
        low_ns: The duration if each operator on that path is as quick as one in ten measured
            operators of its basis was, beside its prediction.
        high_ns: The duration if each is as slow as one in ten was. Neither figure allows for
            errors in host calls, copies or collectives.
    """

    shares: dict[str, float]
    low_ns: int
    high_ns: int


def certainty_of(window: Window) -> Certainty | None:
    """Return None if the trace has no timeline, or is too large."""
    trace, duration_ns = window.whole, window.duration_ns
    if trace.times == "measured":
        return Certainty({"measured": 1.0}, duration_ns, duration_ns)
    if not (duration_ns and 0 < len(body_of(trace).spans) <= MAX_SPANS):
        return None
    causes = Causes(trace)
    times = Counter[str]()
    low = high = float(duration_ns)
    for stretch in path_in(causes, window):
        span, ns = causes.spans[stretch.span], stretch.end_ns - stretch.start_ns
        if span.cost and stretch.kind != "gap":
            times[span.cost.basis] += ns
            if span.kind == "kernel" and span.cost.basis in _errors():
                quick, slow = _errors()[span.cost.basis]
                low += ns * (quick - 1)
                high += ns * (slow - 1)
        else:
            is_stated = span.cause == "timer" if stretch.kind == "gap" else span.name == "host_work"
            times["given" if is_stated else "modelled"] += ns
    shares = {basis: ns / duration_ns for basis, ns in times.most_common()}
    return Certainty(shares, round(low), round(high))


@functools.cache
def _errors() -> dict[str, list[float]]:
    return tomllib.loads(Path(__file__).with_name("errors.toml").read_text("utf-8"))
