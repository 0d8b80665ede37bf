"""Says who waits for whom when nothing can go on."""

from typing import TYPE_CHECKING

from ...device.errors import DeadlockError
from .internals import waiting_on

if TYPE_CHECKING:
    from .runtime import Host

STUCK = "everything is waiting, and nothing is left that could happen"


def deadlock(host: "Host", headline: str = STUCK, blocked_in: str | None = None) -> DeadlockError:
    """`blocked_in` is the blocking call that holds the host, if one does."""
    rows = []
    if blocked_in:
        rows.append(
            (f"host {host.running_strand().name!r}", f"is blocked in {blocked_in}", host.site)
        )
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
    for worker in host.workers:
        if worker.pending:
            device = f" of device {worker.actor.device}" * any(w.actor.device for w in host.workers)
            rows.append((f"stream {worker.name!r}{device}", *worker.describe()))
    lines = [f"deadlock: {headline}"]
    for who, what, number in rows:
        site = host.sites.table[number]
        lines += [f"  {who} {what}", f"    {site.brief}  {site.text}".rstrip()]
    return DeadlockError("\n".join(lines))
