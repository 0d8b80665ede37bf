"""An asyncio event loop whose time is the simulation's clock."""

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
from .chance import Chance
from .deadlock import deadlock, depended_on
from .host import Host, Strand, Wake
from .internals import AnyTask, is_wake_up, stepped_by
from .sites import UNKNOWN

# After this many turns at one instant time moves on, or a `sleep(0)` poll would freeze it. It
# moves by about what the turns would really take, since a jump to the next timer would fire the
# timeouts of tasks that are merely busy, and further each time while nothing but polls run.
_TURNS_AT_ONE_INSTANT, _FIRST_NUDGE_NS, _NUDGE_GROWTH = 1000, 1_000_000, 1.25
# A heartbeat keeps a deadlocked program's clock going. This many beats with nothing else is one.
_IDLE_BEATS = 100_000
_NEVER_S = 2**62 / 1e9


class _Handle(asyncio.Handle):
    __slots__ = ("wake",)
    wake: Wake


class _Timer(asyncio.TimerHandle):
    __slots__ = ("strand", "wake")
    wake: Wake
    strand: Strand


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
        self._strands = weakref.WeakKeyDictionary[AnyTask, Strand]()
        self._turns = self._turns_ns = 0
        self._nudge_ns: float = _FIRST_NUDGE_NS
        self._beats = self._beats_since_ns = self._beats_call = 0
        self.main: AnyTask | None = None
        self._ending = False
        self.set_task_factory(self._new_task)

    def _new_task(self, loop: object, coroutine: Any, **options: Any) -> AnyTask:
        task = _Task(next(self._numbers), coroutine, loop=self, **options)
        self.main = self.main or task
        if self.host.canceller:
            self.host.canceller.born(task)
        return task

    def run_forever(self) -> None:
        self.host.loop = self
        try:
            super().run_forever()
        finally:
            self.host.loop = None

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
            timer.strand = self.host.strand
            timer.wake = Wake("timer", timer.strand.last_span, now, due)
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
            nudged = clock.now + round(self._nudge_ns)
            clock.advance(min(self._next_ns() or nudged, nudged))
            self._turns, self._nudge_ns = 0, min(self._nudge_ns * _NUDGE_GROWTH, 1e15)
        self._gather_ready()
        while not self._ready and not self._stopping:
            self._idle()
            self._gather_ready()
        count = len(self._ready)
        if self.host.chance and count > 1:
            batch = [self._ready.popleft() for _ in range(count)]
            self._ready.extendleft(reversed(_shuffle_wake_ups(batch, self.host.chance)))
        for _ in range(count):
            if not (handle := self._ready.popleft()).cancelled():
                self._run_handle(handle)

    def _gather_ready(self) -> None:
        self._clock.advance(self._clock.now)
        if self._watches_files() or self._turns == _TURNS_AT_ONE_INSTANT:
            self._process_events(self._selector.select(0))
        while self._timers and self._timers[0][0] <= self._clock.now:
            self._ready.append(heappop(self._timers)[2])

    def _next_ns(self) -> int | None:
        """When the next timer or device event is due."""
        while self._timers and self._timers[0][2].cancelled():
            heappop(self._timers)
        device_ns = self._clock.next_ns
        if self._timers and (device_ns is None or self._timers[0][0] < device_ns):
            return max(self._timers[0][0], self._clock.now)
        return device_ns

    def _idle(self) -> None:
        if (ns := self._next_ns()) is not None:
            self._count_beat()
            self._clock.advance(ns)
        elif self._watches_files():
            self._process_events(self._selector.select(None))
        else:
            raise deadlock(self.host)

    def _watches_files(self) -> bool:
        return len(self._selector.get_map()) > 1  # the first is the loop's own wake-up pipe

    def _count_beat(self) -> None:
        self._beats += 1
        if self._beats_call == self.host.call_id and self._clock.next_ns is None:
            if self._beats < _IDLE_BEATS:
                return
            if self._only_beats(self._beats_since_ns):
                self._beats = 0
                raise deadlock(self.host, f"for {_IDLE_BEATS} timers, only background tasks ran")
        self._beats, self._beats_since_ns, self._beats_call = 0, self._clock.now, self.host.call_id

    def _only_beats(self, since_ns: int) -> bool:
        if not self.main or self.main.done() or self._watches_files():
            return False
        timers = (timer for *_, timer in self._timers if not timer.cancelled())
        if any(timer.wake.queued_ns <= since_ns for timer in timers):
            return False
        return all(
            (self.strand(task).paused_ns or 0) <= since_ns for task in depended_on(self.main)
        )

    def _run_handle(self, handle: Any) -> None:
        host, now = self.host, self._clock.now
        wake = getattr(handle, "wake", None) or Wake("outside", (), now, now)
        if (task := stepped_by(handle)) is None:
            host.waking(wake, handle._run)
            return
        if handle._args:
            self._nudge_ns = _FIRST_NUDGE_NS
        outer = host.strand
        host.strand = strand = self.strand(task)
        if host.recorder.on:
            self._record_resumption(task, strand, wake)
        try:
            handle._run()
            if host.canceller and not self._ending and host.canceller.chooses(task):
                site = host.sites.table[host.sites.awaiting(task.get_coro())]
                host.canceller.victim = f"{strand.name!r} at {site.brief}  {site.text}"
                task.cancel()
        finally:
            strand.paused_ns, host.strand = self._clock.now, outer

    def _record_resumption(self, task: AnyTask, strand: Strand, wake: Wake) -> None:
        if strand.paused_ns is None:
            if wake.after or wake.queued_ns:
                self.host.record("start", "await", UNKNOWN, wake.ready_ns, wake)
        # A poll yields by the thousand, with nothing in between that is worth a span.
        elif wake.cause != "task" or not wake.after == strand.last_span == strand.resumption:
            site = self.host.sites.awaiting(task.get_coro())
            self.host.record("await", "await", site, strand.paused_ns, wake)
        strand.resumption = strand.last_span

    def strand(self, task: AnyTask) -> Strand:
        if (strand := self._strands.get(task)) is None:
            name = task.get_name()
            if re.fullmatch(r"Task-\d+", name):  # numbered by the process, so not repeatable
                name = getattr(task.get_coro(), "__name__", "task")
            strand = self._strands[task] = self.host.new_strand(name)
        return strand

    def most_delayed(self, since_ns: int) -> tuple[str, int]:
        """Which other task has been ready for longest since `since_ns`, and for how long."""
        if not self._timers and not self._ready:
            return "", 0
        now = self._clock.now
        ready = [(due, t.strand) for due, _, t in self._timers if due < now and not t.cancelled()]
        for handle in list(self._ready):
            if isinstance(handle, _Timer) and not handle.cancelled():
                ready.append((handle.wake.ready_ns, handle.strand))
            elif isinstance(handle, _Handle) and (task := stepped_by(handle)):
                ready.append((handle.wake.ready_ns, self.strand(task)))
        others = [(ns, strand.name) for ns, strand in ready if strand is not self.host.strand]
        ns, name = min(others, default=(now, ""))
        return name, now - max(ns, since_ns)

    def unfinished(self) -> list[AnyTask]:
        return sorted(asyncio.all_tasks(self), key=hash)

    def run_main(self, main: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self.run_until_complete(main)
        except BaseException:
            with contextlib.suppress(DeadlockError):  # the first error says more
                self.shut_down()
            raise
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """What `asyncio.run` does at its end, but in a repeatable order."""
        if self.is_closed():
            return
        self._ending = True
        with contextlib.closing(self):
            if tasks := self.unfinished():
                for task in tasks:
                    task.cancel()
                    task._log_destroy_pending = False  # type: ignore[attr-defined]
                self.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            self.run_until_complete(self.shutdown_asyncgens())

    def close(self) -> None:
        if not self.is_closed() and not self.is_running() and not self.host.finished:
            self.host.drain()  # while stream callbacks can still reach the loop
        super().close()


def _shuffle_wake_ups(batch: list[asyncio.Handle], chance: Chance) -> list[asyncio.Handle]:
    """Callbacks, first steps and bare yields keep their order: correct programs rely on it."""
    runs = itertools.groupby(batch, is_wake_up)
    return [h for wakes, run in runs for h in (chance.shuffled(list(run)) if wakes else run)]
