"""Small questions about spans, which the analyses, exports and assertions share."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ....scheduler.trace.intervals import union
from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.trace import Trace

HAND_OVER = "hand-over"
"""The name of the span in which the host took an item, a lock or the like without waiting."""
THREAD_WAITS = ("thread wait", "time.sleep")
"""The names of the spans in which Python, and not the device's runtime, blocked a thread."""
_MAIN_LANE = 0
_MAX_NAMED = 8


def only_work(spans: Iterable[Span]) -> list[Span]:
    """Return the spans without the waits and the event records."""
    return [span for span in spans if span.kind not in WAITS and span.kind != "record"]


def location(trace: Trace, span: Span) -> str:
    """Return the span's source line as "serve.py:12", or "" if the line is unknown."""
    site = trace.sites[span.site]
    return site.brief if site.line else ""


def at_location(trace: Trace, span: Span) -> str:
    """Return " at serve.py:12" for use in a sentence, or "" if the span's line is unknown."""
    line = location(trace, span)
    return f" at {line}" if line else ""


def describe(trace: Trace, span: Span) -> str:
    """Name a span in a sentence, as in "matmul on 'compute' (serve.py:12)"."""
    text = span.name
    if span.stream:
        text += f" on {span.stream!r}"
    if line := location(trace, span):
        text += f" ({line})"
    return text


def name_ranks(ranks: Sequence[int]) -> str:
    """Name some ranks in a sentence, as in "ranks 2 and 3"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > _MAX_NAMED:
        return f"ranks {', '.join(map(str, ranks[:_MAX_NAMED]))} and {len(ranks) - _MAX_NAMED} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def suspends(span: Span) -> bool:
    """Tell whether a host task gave up the event loop in this span."""
    if span.name == HAND_OVER:  # Only in a what-if can a hand-over take time.
        return span.kind == "await" and span.duration_ns > 0
    return span.kind == "await" and span.name != "join"


def loop_stalls(trace: Trace) -> Iterator[list[Span]]:
    """Yield each series of calls that a host task made without giving its event loop a turn."""
    lanes = defaultdict(list)
    for span in sorted(trace.spans, key=lambda span: span.id):
        if span.kind in ("host", "blocked") or suspends(span):
            lanes[span.lane].append(span)
    # A loop that someone else runs marks no lanes, so any lane may then be one of its tasks.
    has_own_loop = any(lane.on_loop for lane in trace.lanes)
    for lane, spans in lanes.items():
        if trace.lanes[lane].on_loop or not has_own_loop:
            for is_await, series in itertools.groupby(spans, suspends):
                if not is_await:
                    yield list(series)
        elif lane == _MAIN_LANE:
            yield from _calls_of_callbacks(trace, spans)


def _calls_of_callbacks(trace: Trace, main_spans: list[Span]) -> Iterator[list[Span]]:
    """Yield each unbroken series of the main thread's calls that held up a task of its loop."""
    lanes = trace.lanes
    awaits = union(
        span
        for span in trace.select(kind="await")
        if lanes[span.lane].on_loop and not lanes[span.lane].loop
    )
    series: list[Span] = []
    for span in main_spans:
        at = bisect.bisect_right(awaits, span.start_ns, key=lambda interval: interval[0])
        if at and span.start_ns < awaits[at - 1][1]:
            if series and series[-1].end_ns < span.start_ns:
                yield series
                series = []
            series.append(span)
    if series:
        yield series
