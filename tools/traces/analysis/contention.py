"""Whether a what-if has changed which of several takers comes first to a queue or a lock."""

from collections import defaultdict
from collections.abc import Iterable

from .causes import Causes
from .rerun import Rerun


def changes_who_is_first(causes: Causes, run: Rerun) -> bool:
    """Tell whether the takers at some line were served in the order they asked, but not in `run`.

    A trace does not name the queue or the lock, so the line of the wait stands for it.
    """
    lines = defaultdict(list)
    for id, step in causes.steps.items():
        span = step.span
        is_take = span.cause == "task" and span.name not in ("start", "join", "await task")
        is_own_yield = step.previous and step.after == (step.previous,)
        if is_take and not is_own_yield and id in run.given_ns:
            lines[str(causes.trace.sites[span.site])].append(span)
    return any(
        len({span.lane for span in spans}) > 1
        and _is_first_come_first_served((span.start_ns, span.ready_ns or 0) for span in spans)
        and not _is_first_come_first_served(
            (run.times[span.id][0], run.given_ns[span.id]) for span in spans
        )
        for spans in lines.values()
    )


def _is_first_come_first_served(takes: Iterable[tuple[int, int]]) -> bool:
    """Each take is the time at which a taker asked, and the time at which its share was given."""
    given = [given_ns for _, given_ns in sorted(takes)]
    return given == sorted(given)
