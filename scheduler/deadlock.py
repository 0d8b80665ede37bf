"""Says who waits for whom when nothing can go on."""

from typing import TYPE_CHECKING

from ..device.errors import DeadlockError
from .internals import AnyTask, waiting_on

if TYPE_CHECKING:
    from .host import Host

STUCK = "everything is waiting, and nothing is left that could happen"


def deadlock(host: "Host", headline: str = STUCK, blocked_in: str | None = None) -> DeadlockError:
    """`blocked_in` is the blocking call that holds the host, if one does."""
    rows = []
    if blocked_in:
        rows.append((f"host {host.strand.name!r}", f"is blocked in {blocked_in}", host.site))
    elif loop := host.loop:
        for task in loop.unfinished():
            what, others = waiting_on(task)
            if others:
                what = "for " + " and ".join(repr(loop.strand(other).name) for other in others)
            elif awaited := loop.strand(task).awaiting:
                what = "for " + " and ".join(
                    f"stream {each.actor.name!r}" for each in awaited if not each.done
                )
            else:
                what = f"on {what}"
            rows.append(
                (
                    f"task {loop.strand(task).name!r}",
                    f"waits {what}",
                    host.sites.awaiting(task.get_coro()),
                )
            )
    widths = [max((len(str(row[column])) for row in rows), default=0) for column in (0, 1)]
    lines = [f"deadlock: {headline}"]
    for who, what, number in rows:
        site = host.sites.table[number]
        lines.append(f"  {who:{widths[0]}}  {what:{widths[1]}}  {site.brief}  {site.text}".rstrip())
    return DeadlockError("\n".join(lines))


def depended_on(task: AnyTask) -> set[AnyTask]:
    """`task`, and every task whose end it waits for, however indirectly."""
    found, frontier = {task}, [task]
    while frontier:
        frontier = [
            other for each in frontier for other in waiting_on(each)[1] if other not in found
        ]
        found.update(frontier)
    return found
