"""The deadlock report: who waits for whom when nothing can go on."""

from typing import TYPE_CHECKING

from ...device.errors import DeadlockError
from .driver import Waiter

if TYPE_CHECKING:
    from .runtime import Runtime

_NOTHING_LEFT = "everything is waiting, and nothing is left that could happen"


def deadlock(
    runtime: "Runtime", headline: str = _NOTHING_LEFT, blocked_in: tuple[str, int] | None = None
) -> DeadlockError:
    """Build the error. `blocked_in` is the name and site of the call that blocks this thread."""
    waiters: list[Waiter] = []
    if blocked_in:
        call, site = blocked_in
        waiters.append((f"host {runtime.running_strand().name!r}", f"is blocked in {call}", site))
    else:
        waiters += runtime.process.driver.waiting_tasks()
    several_devices = any(worker.actor.device for worker in runtime.workers)
    for worker in runtime.workers:
        if worker.pending:
            device = f" of device {worker.actor.device}" if several_devices else ""
            waiters.append((f"stream {worker.name!r}{device}", *worker.describe_wait()))
    lines = [f"deadlock: {headline}"]
    for who, what, number in waiters:
        at = runtime.sites.table[number]
        lines += [f"  {who} {what}", f"    {at.brief}  {at.text}".rstrip()]
    return DeadlockError("\n".join(lines))
