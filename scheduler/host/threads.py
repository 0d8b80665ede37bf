"""Threads in virtual time: the clock stands still while one runs, and moves when all are blocked.

They also take turns, in the order they joined, so that a run repeats.
"""

import contextlib
import itertools
import math
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from ...device.errors import DeadlockError, NpuError
from ..core.cycle_collector import collector
from ..core.sites import is_library
from ..core.task import Task
from .deadlock import deadlock
from .parking import is_parked, is_pooled, width
from .strand import Strand

if TYPE_CHECKING:
    from .runtime import Runtime

Condition = Callable[[], object]

# Real seconds. How long a turn is waited for, since its holder may need the waiter to act; how
# long a new thread may take to join; and how often stacks are looked at.
_PATIENCE_S, _GRACE_S, _POLL_S = 0.2, 0.05, 0.0005
_STAND_BY_S = 0.005

# Threads belong to the process, so a simulation has to know which are another's.
_open: set["Threads"] = set()


class _Member:
    def __init__(self, thread: threading.Thread, turn: float, strand: Strand | None) -> None:
        self.thread, self.turn, self.strand = thread, turn, strand
        self.over: Condition | None = None
        """While it is held: whether it may go on."""
        self.slow = self.away = False
        self.dozing_since: float | None = None


class Threads:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._changed = threading.Condition(runtime.lock)
        self._members: dict[threading.Thread, _Member] = {}
        self._turns = itertools.count()
        self._starting, self._running = Counter[Executor](), Counter[Executor]()
        self._first_seen: dict[threading.Thread, float] = {}
        self._older: set[threading.Thread] = set()
        self.main = threading.current_thread()
        self.watchdog_s = math.inf
        self.gave_up = False
        self._callbacks: deque[Task] = deque()
        self._helper: threading.Thread | None = None
        self._closed = threading.Event()

    def open(self) -> None:
        self.main, self._older = threading.current_thread(), set(threading.enumerate())
        self._members[self.main] = _Member(self.main, math.inf, None)
        _open.add(self)

    def join(self, thread: threading.Thread, name: str = "thread") -> _Member:
        if thread not in self._members:
            strand = Strand(name, self._runtime.process, self._runtime.recorder)
            self._members[thread] = _Member(thread, next(self._turns), strand)
            self._runtime.is_concurrent = True
        return self._members[thread]

    def leave(self) -> None:
        with self._changed:
            self._members.pop(threading.current_thread(), None)
            self._changed.notify_all()

    @contextlib.contextmanager
    def attached_temporarily(self) -> Iterator[None]:
        """A thread that comes only for errands does not hold the clock between them."""
        thread = threading.current_thread()
        visits = thread not in self._members or self._members[thread].away
        yield
        with self._changed:
            if visits and thread in self._members:
                self._members[thread].away = True
                self._changed.notify_all()

    def submitted(self, executor: Executor) -> int:
        """A job counts as busy from now on. Gives its turn."""
        self._starting[executor] += 1
        self._runtime.is_concurrent = True
        return next(self._turns)

    def run_job(
        self, executor: Executor, turn: int, name: str, job: Callable[[], object]
    ) -> object:
        with self._changed:
            self.withdraw(executor)
            self._running[executor] += 1
            member = self.join(threading.current_thread())
            member.turn, member.strand = (
                turn,
                Strand(name, self._runtime.process, self._runtime.recorder),
            )
        try:
            self.take_turn()
            return job()
        finally:
            with self._changed:
                self._running -= Counter([executor])

    def withdraw(self, executor: Executor) -> None:
        with self._changed:
            self._starting -= Counter([executor])
            self._changed.notify_all()

    @property
    def jobs(self) -> int:
        return self._starting.total() + self._running.total()

    def has_busy(self) -> bool:
        me = self._members[self.main]
        return self._runtime.is_concurrent and bool(
            self._busy(me) or self._is_starting() or self.has_runnable()
        )

    def has_runnable(self) -> bool:
        return any(member.over and member.over() for member in self._members.values())

    def pause(self, seconds: float) -> None:
        self._changed.wait(seconds)

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def take_turn(self) -> None:
        with self._changed:
            self.block(lambda: True)

    def block(
        self, over: Condition, call: tuple[str, int] | None = None, step: Condition | None = None
    ) -> None:
        """Block this thread, which has the lock, until `over()`. `step` moves the clock on."""
        runtime, me = self._runtime, self.join(threading.current_thread())
        me.over, me.slow = over, False
        me.dozing_since, me.away = None, False
        since, cpu = time.monotonic(), time.process_time()
        self._changed.notify_all()
        try:
            while not runtime.finished:
                waited, busy = time.monotonic() - since, self._busy(me)
                ahead = [m for m in self._members.values() if m is not me and m.over and m.over()]
                if over():
                    for member in busy:
                        member.slow |= waited > _PATIENCE_S
                    late = self._is_starting() or any(member.turn < me.turn for member in ahead)
                    if all(member.slow for member in busy) and (waited > _PATIENCE_S or not late):
                        return
                elif not (busy or ahead or self._is_starting()) and self._drives(me):
                    if (step or runtime.clock.step)():
                        self._changed.notify_all()
                        since = time.monotonic()
                        continue
                    if not self._could_act(waited):
                        raise self._stuck(deadlock(runtime, blocked_in=call))
                if waited > self.watchdog_s and self._watches(me):
                    if time.process_time() - cpu < waited / 2:  # or some thread is computing
                        why = f"for {self.watchdog_s:g} s of real time, a thread has seemed stuck"
                        self.gave_up = True
                        raise self._stuck(deadlock(runtime, why))
                    since, cpu = time.monotonic(), time.process_time()
                runtime.process.driver.keep_clock_moving()
                self._changed.wait(min(_POLL_S + waited / 10, _GRACE_S))
            raise NpuError(f"{call[0] if call else 'thread'}: its simulation has finished")
        finally:
            me.over = None

    def _busy(self, me: _Member | None) -> list[_Member]:
        alive = set(threading.enumerate())
        self._members = {t: m for t, m in self._members.items() if t in alive or t is self.main}
        if self._runtime.process.driver.follows_real_time:  # whose time waits for no one
            return []
        others = (member for member in self._members.values() if member is not me)
        return [member for member in others if not member.over and not self._is_idle(member)]

    def _is_idle(self, member: _Member) -> bool:
        """A wait with a timeout may be a short sleep, or one round of an endless poll."""
        if member.away or not is_parked(member.thread):
            return member.away
        if member.thread is self.main or is_parked(member.thread, timed=False):
            return True
        member.dozing_since = member.dozing_since or time.monotonic()
        return time.monotonic() - member.dozing_since > _PATIENCE_S

    def _is_starting(self) -> bool:
        """Whether a job or a new thread is about to join, or works on a job's behalf."""
        if self._runtime.process.driver.follows_real_time:
            return False
        if any(self._running[executor] < width(executor) for executor in self._starting):
            return True
        now, strangers = time.monotonic(), self._newer() - self._members.keys()
        self._first_seen = {thread: self._first_seen.get(thread, now) for thread in strangers}
        return any(
            (now - at < _GRACE_S or is_pooled(thread)) and not is_parked(thread)
            for thread, at in self._first_seen.items()
        )

    def _drives(self, me: _Member) -> bool:
        """Callbacks may touch the loop, so its thread steps the clock, unless it is parked."""
        if me.thread is self.main:
            return True
        on_loop = self._runtime.process.driver.has_loop
        return not self._members[self.main].over and (not on_loop or is_parked(self.main))

    def _watches(self, me: _Member) -> bool:
        at_ease = self._runtime.process.driver.follows_real_time or self._members[self.main].over
        return me.thread is self.main or not at_ease

    def step_clock_for(self, callback: Task) -> None:
        """With no loop, every thread may park until a stream callback wakes it. So for as long as
        callbacks are pending, a thread of ours stands by to step the clock."""
        self._callbacks.append(callback)
        if self._helper is None:
            self._helper = threading.Thread(target=self._stand_by, name="npuloop", daemon=True)
            self._older = {thread for thread in self._older if thread.is_alive()} | {self._helper}
            self._helper.start()

    def _stand_by(self) -> None:
        runtime = self._runtime
        while not self._closed.wait(_STAND_BY_S):
            with self._changed:
                while self._callbacks and not runtime.finished:
                    if self._callbacks[0].done:
                        self._callbacks.popleft()
                    elif self._busy(None) or any(each.over for each in self._members.values()):
                        break
                    else:
                        runtime.is_concurrent = True
                        if not runtime.clock.step():
                            break
                if not self._callbacks:
                    self._helper = None
                    return

    def close(self) -> None:
        """Call it without the lock."""
        _open.discard(self)
        self._closed.set()
        self.notify()
        if helper := self._helper:
            helper.join()

    def _newer(self) -> set[threading.Thread]:
        """Those that were started during the run, unless they work for another simulation."""
        newer = set(threading.enumerate()) - self._older
        for other in _open - {self}:
            newer -= {other._helper, *other._members}
        return newer

    def _neighbours(self) -> set[threading.Thread]:
        """Those that were started during the run and have opened their own simulation. They do
        not hold the clock, but this run may be waiting for their result."""
        return {other.main for other in _open - {self}} - self._older

    def has_other_threads(self) -> bool:
        return bool(self._newer() or self._neighbours())

    def _could_act(self, waited: float) -> bool:
        """Whether a thread that was started during the run may yet do something."""
        held = {thread for thread, member in self._members.items() if member.over}
        free = (self._newer() | self._neighbours() | self._members.keys()) - held
        return any(waited < _GRACE_S or not is_parked(thread, timed=False) for thread in free)

    @collector.paused()
    def _stuck(self, error: DeadlockError) -> DeadlockError:
        frames, me = sys._current_frames(), threading.current_thread()
        names = {thread: thread.name for thread in sorted(self._newer(), key=lambda t: t.name)}
        # A pool numbers its threads by the process, and which one takes a job is chance.
        for thread, member in sorted(self._members.items(), key=lambda each: each[1].turn):
            names.pop(thread, None)
            job = member.strand and is_pooled(thread) and f"the thread of {member.strand.name!r}"
            names[thread] = job or thread.name
        for thread, name in names.items():
            if thread is not me and (frame := frames.get(thread.ident or 0)):
                stack = [f for f, _ in traceback.walk_stack(frame) if not is_library(f)]
                if lines := traceback.StackSummary.extract((f, f.f_lineno) for f in stack[::-1]):
                    error.args = (f"{error}\n{name} is in:\n{''.join(lines.format()).rstrip()}",)
        return error
