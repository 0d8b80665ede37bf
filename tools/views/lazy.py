"""`npuloop.timeline`. The function imports the drawing code only when it is called."""

from collections.abc import Iterable

from ...device.errors import expect
from ...scheduler.trace.trace import Trace


def timeline(
    trace: Trace,
    start_ns: int | None = None,
    end_ns: int | None = None,
    *,
    lanes: Iterable[str] = (),
    pipes: str | None = None,
    width: int = 100,
) -> str:
    """Draw a trace's timeline as plain text, as `npuloop replay` does.

    Args:
        trace: The trace to draw.
        start_ns: The time at the left edge. The default is the start of the trace.
        end_ns: The time at the right edge. The default is the end of the trace.
        lanes: Names or globs of the lanes to draw. The default is an overview of the host, the
            streams, the engines and any pipes.
        pipes: The name or id of a kernel, to draw it alone with the pipes of its cores.
        width: The width of the text, in columns.

    Returns:
        The lines of the timeline, as one string.

    Raises:
        ArgumentError: `trace` is not a trace, a glob matches no lane, or `pipes` names no kernel
            whose pipes were recorded.
    """
    from .timeline import Timeline, kernel_named

    expect(trace, Trace, "timeline")
    globs = [lanes] if isinstance(lanes, str) else lanes
    kernel = kernel_named(trace, pipes) if pipes else None
    return Timeline(trace, start_ns, end_ns, globs, kernel).text(width)
