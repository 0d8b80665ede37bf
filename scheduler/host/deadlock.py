"""The deadlock report: who waits for whom when nothing can go on."""

import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...device.errors import DeadlockError
from ...device.text import printable_lines
from ..core.cycle_collector import collector
from ..core.sites import is_library
from .driver import Waiter
from .thread import HostThread

if TYPE_CHECKING:
    from .runtime import Runtime

NOTHING_LEFT = "everything is waiting, and nothing is left that could happen"


def deadlock(runtime: "Runtime", headline: str, raiser: HostThread | None = None) -> DeadlockError:
    """Build the error for `raiser` to raise. It shows the stacks of the other threads."""
    waiters = list(blocked_hosts(runtime, raiser))
    several_devices = any(worker.actor.device for worker in runtime.workers)
    for worker in runtime.workers:
        if worker.pending:
            device = f" of device {worker.actor.device}" if several_devices else ""
            waiters.append((f"stream {worker.name!r}{device}", *worker.describe_wait()))
    lines = [f"deadlock: {headline}"]
    for who, what, number in waiters:
        at = runtime.sites.table[number]
        lines += [f"  {who} {what}", f"    {at.brief}  {at.text}".rstrip()]
    texts = [printable_lines(lines)]
    if raiser:
        texts += _stacks([each for each in _threads(runtime, raiser) if each is not raiser])
    return DeadlockError("\n".join(texts))


def blocked_hosts(runtime: "Runtime", first: HostThread | None = None) -> Iterator[Waiter]:
    """Describe the threads and the asyncio tasks that wait."""
    for thread in _threads(runtime, first):
        if thread.wait and thread.wait.loop:
            yield from thread.driver.waiting_tasks()
        elif wait := thread.wait:
            yield f"host {thread.strand.name!r}", f"is blocked in {wait.call}", wait.site


def _threads(runtime: "Runtime", first: HostThread | None) -> list[HostThread]:
    return sorted(runtime.baton.threads, key=lambda each: (each is not first, each.number))


@collector.paused()
def _stacks(threads: list[HostThread]) -> list[str]:
    """Show where each thread is in the program. A rank's lines are in the report already."""
    frames = sys._current_frames()
    texts = []
    for thread in threads:
        is_shown = thread.wait and (thread.wait.loop or thread.strand.process.rank is not None)
        if not is_shown and (frame := frames.get(thread.ident)):
            stack = [each for each, _ in traceback.walk_stack(frame) if not is_library(each)]
            if lines := traceback.StackSummary.extract((f, f.f_lineno) for f in reversed(stack)):
                texts.append(f"the thread of {thread.name!r} is in:\n{''.join(lines.format())}")
    return [text.rstrip() for text in texts]
