"""Small questions about spans, which the analyses, exports and assertions share."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.trace import Trace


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


def loop_stalls(trace: Trace) -> Iterator[list[Span]]:
    """Yield each series of calls that a host task made without giving the event loop a turn."""
    lanes = defaultdict(list)
    for span in sorted(trace.spans, key=lambda span: span.id):
        if span.kind in ("host", "blocked", "await") and span.name != "join":
            lanes[span.lane].append(span)
    for spans in lanes.values():
        for is_await, series in itertools.groupby(spans, lambda span: span.kind == "await"):
            if not is_await:
                yield list(series)
