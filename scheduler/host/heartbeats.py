"""Finds a deadlock that a heartbeat hides by keeping the clock going."""

from typing import TYPE_CHECKING

from .asyncio_internals import progress
from .deadlock import deadlock

if TYPE_CHECKING:
    from .loop import VirtualLoop

_IDLE_BEATS = 100_000


class Heartbeats:
    """Counts the timers of a stretch in which no call is made and the devices are idle."""

    def __init__(self, loop: "VirtualLoop") -> None:
        self._loop = loop
        self._runtime = loop.runtime
        self._beats = self._since_ns = self._call = 0
        self._halfway: list[object] = []

    def count(self, beats: int) -> None:
        runtime = self._runtime
        self._beats += beats
        if self._call == runtime.last_call_id and runtime.clock.next_ns is None:
            if self._beats - beats < _IDLE_BEATS // 2 <= self._beats:
                self._halfway = self._progress()  # not sooner, so that busy programs never pay
            if self._beats < _IDLE_BEATS:
                return
            if self._is_stuck():
                self._beats = 0
                raise deadlock(runtime, f"for {_IDLE_BEATS:,} timers, only heartbeats have run")
        self._beats, self._since_ns, self._call = 0, runtime.clock.now, runtime.last_call_id

    def _progress(self) -> list[object]:
        return [progress(task) for task in self._loop.unfinished()]

    def _is_stuck(self) -> bool:
        """Whether some task has stood still, while those that ran have only gone round."""
        loop, since_ns = self._loop, self._since_ns
        still = any((loop.strand(task).paused_ns or 0) <= since_ns for task in loop.unfinished())
        return still and not loop.expects_more(since_ns) and self._halfway == self._progress()
