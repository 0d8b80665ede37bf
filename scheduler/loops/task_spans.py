"""Records the awaits of asyncio tasks in the trace."""

from msgspec.structs import replace

from ..core.sites import UNKNOWN
from ..host.runtime import Runtime
from ..host.strand import Strand, Wake
from .asyncio_internals import AnyTask

_RECORDED_POLLS = 3
"""A poll yields thousands of times with nothing in between. Only the first yields get spans."""


def record_resumption(runtime: Runtime, task: AnyTask, strand: Strand, wake: Wake) -> None:
    """Add the span of the await that a task is about to return from."""
    is_poll = wake.cause == "task" and wake.after == strand.last_span == strand.span_at_resume
    strand.polls = strand.polls + 1 if is_poll else 0
    if strand.paused_ns is None:
        if wake.after or runtime.clock.now:
            runtime.record_span("start", "await", UNKNOWN, wake.ready_ns, wake)
    elif strand.polls <= _RECORDED_POLLS:
        name, joined = "await", strand.joined_spans
        if wake.cause == "task" and joined and joined[-1] in wake.after:
            # The last of several tasks woke this one, but it waited for them all.
            name = "await task"
            wake = replace(wake, after=tuple(dict.fromkeys(joined)))
            joined.clear()
        site = runtime.sites.awaiting(task.get_coro())
        runtime.record_span(name, "await", site, strand.paused_ns, wake)
    strand.span_at_resume = strand.last_span
