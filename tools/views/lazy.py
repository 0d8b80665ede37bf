"""The terminal's views, for programs. They import the drawing code only when they are called."""

from collections.abc import Iterable

from ...device.errors import expect
from ...scheduler.trace.trace import Trace


def timeline(
    trace: Trace, start_ns: int | None = None, end_ns: int | None = None, *,
    lanes: Iterable[str] = (), pipes: str | None = None, width: int = 100,
) -> str:  # fmt: skip
    """What `npuloop replay` draws. `lanes` are globs, and `pipes` names a kernel to open."""
    from .timeline import Timeline, kernel_named

    expect(trace, Trace, "timeline")
    globs, kernel = (
        [lanes] if isinstance(lanes, str) else lanes,
        pipes and kernel_named(trace, pipes),
    )
    return Timeline(trace, start_ns, end_ns, globs, kernel or None).text(width)
