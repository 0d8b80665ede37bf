"""`lost-overlap` advice: the host blocked for nothing that it needed, and the device then sat idle.

A host that blocks loses its lead over the device. What that costs is the time for which the device
is idle from then until the host's next wait, but no more than the time for which the host blocked.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...device.units import show_time
from ..core.observers import Observer
from ..core.task import COPY, RECORD, WAIT, Task
from ..core.vector_clock import Actor
from ..host.runtime import Runtime
from .broad_waits import MIN_ADVISED_NS
from .findings import Findings, allowed

_MIN_SHARE = 0.01
"""A loss of less than this share of the run gets no advice."""
_MIN_SYNCS = 3
"""An explicit sync that happens less often is taken to be deliberate, as at the end of a setup."""


@dataclass
class _Stall:
    """One time that the host blocked."""

    call: str
    site: int
    blocked_ns: int
    end_ns: int
    is_upload: bool
    streams: set[Actor]
    """The streams that the host waited for, and those that have worked since."""
    idle_ns: int = 0


@dataclass
class _Losses:
    """The stalls of one line."""

    stalls: int = 0
    lost_ns: int = 0
    was_needed: bool = False
    example: _Stall | None = None


class LostOverlap(Observer):
    """It is in `runtime.slots`, once a front end has asked for this advice."""

    def __init__(self, runtime: Runtime, findings: Findings) -> None:
        self._runtime = runtime
        self._findings = findings
        self._stall: _Stall | None = None
        self._busy_until_ns = 0
        self._worked_since_wait: set[Actor] = set()
        self._latest_copy_ready_ns = 0
        self._losses = defaultdict[int, _Losses](_Losses)

    def task_ended(self, task: Task, ready_ns: int, predecessors: Sequence[Task]) -> None:
        if task.kind is RECORD or task.kind is WAIT:
            return
        if task.kind is COPY:
            self._latest_copy_ready_ns = ready_ns
        self._worked_since_wait.add(task.actor)
        if stall := self._stall:
            stall.streams.add(task.actor)
            stall.idle_ns += max(ready_ns - max(self._busy_until_ns, stall.end_ns), 0)
        self._busy_until_ns = task.end_ns

    def host_blocked(self, call: str, site: int, start_ns: int, tasks: Sequence[Task]) -> None:
        is_upload = len(tasks) == 1 and tasks[0].cost.resource == "h2d" and "hidden sync" in call
        is_sync = call in ("stream.synchronize", "device.synchronize")
        if not (is_upload or is_sync):
            self.host_used_results()
        self._close_stall()
        now = self._runtime.clock.now
        blocked_ns = (self._latest_copy_ready_ns if is_upload else now) - start_ns
        is_judged = not self._runtime.fuzzer and allowed.get().isdisjoint(["lost-overlap"])
        if is_judged and (is_upload or is_sync) and blocked_ns > 0:
            self._stall = _Stall(call, site, blocked_ns, now, is_upload, self._worked_since_wait)
        self._worked_since_wait = set()

    def host_used_results(self) -> None:
        """The host has done something for which an explicit sync may have been needed."""
        if self._stall and not self._stall.is_upload:
            self._losses[self._stall.site].was_needed = True

    def conclude(self) -> None:
        self._close_stall()
        least_ns = max(MIN_ADVISED_NS, _MIN_SHARE * self._runtime.clock.now)
        for losses in self._losses.values():
            stall = losses.example
            if not stall or losses.was_needed or losses.lost_ns < least_ns:
                continue
            if stall.is_upload or losses.stalls >= _MIN_SYNCS:
                self._advise(stall, losses)
        self._losses.clear()

    def _close_stall(self) -> None:
        if stall := self._stall:
            if len(stall.streams) > 1:  # The sync may be what orders these streams.
                self.host_used_results()
            losses = self._losses[stall.site]
            losses.stalls += 1
            losses.lost_ns += min(stall.idle_ns, stall.blocked_ns)
            losses.example = stall
        self._stall = None

    def _advise(self, stall: _Stall, losses: _Losses) -> None:
        if stall.is_upload:
            what = "an upload blocked the host until its stream had drained"
            fix = "upload from pinned memory, with non_blocking=True"
        else:
            what = "the host waited for the device, but used none of its results"
            fix = "remove the call, unless the program times the work"
        times = "once" if losses.stalls == 1 else f"{losses.stalls} times"
        self._findings.add(
            "lost-overlap",
            f"{what}. That happened {times}, and left the device idle for "
            f"{show_time(losses.lost_ns)}",
            [("call", stall.call, self._runtime.sites.table[stall.site])],
            fix,
        )
