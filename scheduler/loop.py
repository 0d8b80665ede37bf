"""An asyncio event loop whose time is the simulation's clock.

This file holds all that npuloop relies on of asyncio's private parts.
"""

import asyncio
import contextlib
import itertools
import math
import re
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from heapq import heapify, heappop, heappush
from selectors import BaseSelector
from typing import Any

from ..device.errors import DeadlockError, NpuError
from .host import Host, Strand, Wake

# After this many turns at one instant, time moves on, or a `sleep(0)` poll would freeze it.
_TURNS_AT_ONE_INSTANT = 1000
_NEVER_S = 2**62 / 1e9


class _Handle(asyncio.Handle):
    __slots__ = ("wake",)
    wake: Wake


class _Timer(asyncio.TimerHandle):
    __slots__ = ("wake",)
    wake: Wake


class _Task(asyncio.Task[Any]):
    """Task groups and `asyncio.wait` walk sets of tasks, so addresses must not be hashed."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class VirtualLoop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]
    _selector: BaseSelector
    _stopping: bool
    _check_closed: Callable[[], None]
    _process_events: Callable[[object], None]

    def __init__(self, host: Host) -> None:
        self.host, self._clock = host, host.clock
        super().__init__()
        # asyncio's own heap is not stable, and in virtual time equal deadlines are the rule.
        self._timers: list[tuple[int, int, _Timer]] = []
        self._cancelled_timers = 0
        self._numbers = itertools.count()
        self._strands = weakref.WeakKeyDictionary[asyncio.Task[Any], Strand]()
        self._turns = self._turns_ns = 0
        self.set_task_factory(
            lambda loop, coroutine, **options: _Task(
                next(self._numbers), coroutine, loop=loop, **options
            )
        )

    def time(self) -> float:
        return self._clock.now / 1e9

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._check_closed()
        handle, host, now = _Handle(callback, args, self, context), self.host, self._clock.now
        handle.wake = host.wake or Wake("task", host.strand.last_span, now, now)
        self._ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        when = self.time() + delay
        if 0 < delay < _NEVER_S:  # to the nanosecond, which a sum of floats is not
            when = (self._clock.now + max(round(delay * 1e9), 1)) / 1e9
        return self.call_at(when, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        self._check_closed()
        if math.isnan(when):
            raise ValueError("expected a time to wait for, found NaN")
        timer, now = _Timer(when, callback, args, self, context), self._clock.now
        if when < _NEVER_S:
            due = max(round(max(when, 0) * 1e9), now)
            while due / 1e9 < when:  # or a caller that compares time() with it would spin for ever
                due += 1
            timer.wake = Wake("timer", self.host.strand.last_span, now, due)
            heappush(self._timers, (due, next(self._numbers), timer))
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._cancelled_timers += 1
        if self._cancelled_timers > 100 + len(self._timers) // 2:
            self._timers = [entry for entry in self._timers if not entry[2].cancelled()]
            heapify(self._timers)
            self._cancelled_timers = 0

    def run_in_executor(self, *args: Any) -> Any:  # type: ignore[override]
        raise NpuError("threads are not modelled: call the function directly, with npu.host_work")

    def _run_once(self) -> None:
        clock = self._clock
        self._turns = self._turns + 1 if clock.now == self._turns_ns else 0
        self._turns_ns = clock.now
        if self._turns > _TURNS_AT_ONE_INSTANT:
            self._turns = 0
            self._move_on()
        self._gather_ready()
        while not self._ready and not self._stopping:
            if not self._move_on():
                self._wait_for_outside()
            self._gather_ready()
        for _ in range(len(self._ready)):
            if not (handle := self._ready.popleft()).cancelled():
                self._run_handle(handle)

    def _gather_ready(self) -> None:
        self._clock.advance(self._clock.now)
        if self._watches_files() or self._turns == _TURNS_AT_ONE_INSTANT:
            self._process_events(self._selector.select(0))
        while self._timers and self._timers[0][0] <= self._clock.now:
            self._ready.append(heappop(self._timers)[2])

    def _move_on(self) -> bool:
        """Advance to the next timer or device event, if there is one."""
        while self._timers and self._timers[0][2].cancelled():
            heappop(self._timers)
        device_ns = self._clock.next_ns
        if self._timers and (device_ns is None or self._timers[0][0] < device_ns):
            self._clock.advance(max(self._timers[0][0], self._clock.now))
            return True
        return self._clock.step()

    def _watches_files(self) -> bool:
        return len(self._selector.get_map()) > 1  # the first is the loop's own wake-up pipe

    def _wait_for_outside(self) -> None:
        if not self._watches_files():
            raise self._deadlock()
        self._process_events(self._selector.select(None))

    def _run_handle(self, handle: Any) -> None:
        host, now = self.host, self._clock.now
        wake = getattr(handle, "wake", None) or Wake("outside", (), now, now)
        task = getattr(handle._callback, "__self__", None)
        # Not every method of a task is a step of it: a timer may call `task.cancel`.
        if (
            not isinstance(task, asyncio.Task)
            or getattr(handle._callback, "__name__", "") == "cancel"
        ):
            host.waking(wake, handle._run)
            return
        outer = host.strand
        host.strand = strand = self._strand(task)
        if host.recorder.on:
            self._record_resumption(task, strand, wake)
        try:
            handle._run()
        finally:
            strand.paused_ns, host.strand = self._clock.now, outer

    def _record_resumption(self, task: asyncio.Task[Any], strand: Strand, wake: Wake) -> None:
        if wake.cause == "task" and wake.after == strand.last_span and strand.paused_ns is not None:
            return  # a bare yield, which a poll makes by the thousand
        if strand.paused_ns is not None or wake.after or wake.queued_ns:
            site = self.host.sites.awaiting(task.get_coro())
            start = wake.ready_ns if strand.paused_ns is None else strand.paused_ns
            self.host.record(
                "start" if strand.paused_ns is None else "await", "await", site, start, wake
            )

    def _strand(self, task: asyncio.Task[Any]) -> Strand:
        if (strand := self._strands.get(task)) is None:
            name = task.get_name()
            if re.fullmatch(r"Task-\d+", name):  # numbered by the process, so not repeatable
                name = getattr(task.get_coro(), "__name__", "task")
            strand = self._strands[task] = self.host.new_strand(name)
        return strand

    def unfinished(self) -> list[asyncio.Task[Any]]:
        return sorted(asyncio.all_tasks(self), key=hash)

    def _deadlock(self) -> DeadlockError:
        sites = self.host.sites
        lines = ["deadlock: every host task is waiting, and nothing is left that could wake one"]
        for task in self.unfinished():
            site = sites.table[sites.awaiting(task.get_coro())]
            lines.append(f"  {self._strand(task).name}  {site.brief}  {site.text}")
        return DeadlockError("\n".join(lines))

    def run_main(self, main: Coroutine[Any, Any, Any], drain: Callable[[], None]) -> Any:
        """As `asyncio.run`, but `drain` is called before the loop closes, for stream callbacks."""
        try:
            return self.run_until_complete(main)
        finally:
            with contextlib.closing(self):
                self._cancel_unfinished()
                self.run_until_complete(self.shutdown_asyncgens())
                drain()

    def _cancel_unfinished(self) -> None:
        if not (tasks := self.unfinished()):
            return
        for task in tasks:
            task.cancel()
        self.run_until_complete(asyncio.wait(tasks))
