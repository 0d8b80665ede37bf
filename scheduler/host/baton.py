"""The baton, which lets one thread of a simulation run at a time.

A thread keeps the baton until it blocks or makes a host call. It then hands the baton to the next
thread that is ready. If none is, it moves the clock itself until one is. So the order of threads
follows from the program alone, and never from the machine's load.

A thread that is neither the holder nor parked is *away*: it runs, or sleeps in the kernel, without
the baton. `watcher.py` takes the baton from a holder that blocks where npuloop cannot see it, and
`real_time.py` decides what the clock may do meanwhile.

The runtime's lock guards each change of holder. `wake` and `park` must work without that lock,
because a stream callback may hold it while it waits for another thread.
"""

import itertools
import math
from _thread import RLock, get_ident
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from heapq import heapify, heappop, heappush
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from ...device.errors import DeadlockError, NpuError
from ..core.task import Task
from .deadlock import NOTHING_LEFT, deadlock
from .driver import Driver
from .heartbeats import Heartbeats
from .process import Process
from .real_time import RealTime
from .strand import Strand
from .thread import HostThread, Wait, bind, memberships
from .watcher import Watcher

if TYPE_CHECKING:
    from .runtime import Runtime

Condition = Callable[[], object]
_RETRY_S = 0.001


class ForeignClock(Protocol):
    """A loop that someone else runs. While it moves the clock, threads take no turns."""

    def spend(self, thread: HostThread, wait: Wait, ns: int) -> int: ...
    def block(self, thread: HostThread, condition: Condition, wait: Wait) -> None: ...


def never() -> bool:
    return False


def _always() -> bool:
    return True


class Baton:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._clock = runtime.clock
        self._lock = runtime.lock
        self._numbers = itertools.count()
        strand = Strand("host", runtime.main_process)
        strand.add_lane(runtime.recorder)
        self.main = HostThread(runtime, strand, math.inf)
        """The thread that opened the simulation."""
        self.nobody = HostThread(runtime, strand, math.inf)
        """Stands for the holder while every thread is away."""
        self.holder = self.nobody
        self.threads: dict[HostThread, None] = {}
        self.ready: deque[HostThread] = deque()
        """The threads that have been woken. An entry is stale if its thread is not parked."""
        self.waiting: dict[HostThread, Wait] = {}
        """The threads that need simulated time to pass."""
        self.callbacks: deque[tuple[Task, Driver]] = deque()
        """The queued stream callbacks, and who queued each. They may wake a thread, so they need
        time to pass too."""
        self.is_contended = False
        """Whether a host call must go through `spend`, and cannot simply move the clock."""
        self.turns = 0
        """Rises whenever the holder shows that it is not stuck."""
        self.foreign_loop: ForeignClock | None = None
        self.real_time = RealTime(runtime, self)
        self.heartbeats = Heartbeats(runtime, self)
        self._watcher = Watcher(runtime, self)
        self._alarms: list[tuple[int, float, int, HostThread, Wait]] = []
        """A heap of the waits that end at a known time. An entry is stale if its wait is over."""

    def open(self) -> None:
        """Make the calling thread the main one. It leaves any outer simulation for that time."""
        if memberships():
            outer = memberships()[-1]
            outer.runtime.baton.go_to_background(outer, until=self._runtime.at_exit)
        bind(self.main)
        self.holder = self.main
        self.threads[self.main] = None
        self.update_contention()

    def close(self) -> None:
        """Let every thread go on by itself. Call this without the lock."""
        with self._lock:
            for thread in self.threads:
                thread.has_left = True
            self.release_all()
            self.threads.clear()
            self.callbacks.clear()
            self._alarms.clear()
        memberships()  # This drops the main thread's record.
        self._watcher.stop()
        self.real_time.close()

    def new_thread(self, name: str, process: Process) -> HostThread:
        return HostThread(self._runtime, Strand(name, process), next(self._numbers))

    def add(self, thread: HostThread) -> None:
        """Take in a thread that is about to start. It will run when it is given the baton."""
        with self._lock:
            if self._runtime.finished or self.foreign_loop:
                thread.has_left = True
                thread.gate.release()
                return
            self._register(thread)
            thread.is_parked = True
            self.wake(thread)
            self._offer()

    def remove(self, thread: HostThread) -> None:
        """A thread has ended, or has left the simulation."""
        with self._lock:
            thread.has_left = True
            self.threads.pop(thread, None)
            self.real_time.came_back(thread)
            self.update_contention()
            if thread.is_parked:  # It is a job that was cancelled before it began.
                thread.is_parked = False
                thread.gate.release()
            self._give_up(thread)

    def forget_other_threads(self, survivor: HostThread) -> None:
        """In a forked child, start afresh with the one thread that it has."""
        self._lock = self._runtime.lock = RLock()
        self.holder = survivor
        self.threads = {survivor: None}
        self.ready.clear()
        self.waiting.clear()
        self._alarms.clear()
        self.real_time = RealTime(self._runtime, self)
        self._watcher = Watcher(self._runtime, self)
        self.update_contention()

    def update_contention(self) -> None:
        self.is_contended = (
            len(self.threads) > 1 or self.real_time.is_paced or bool(self.foreign_loop)
        )

    def current(self) -> HostThread:
        """Return the calling thread. One that the run did not start joins it now."""
        if self.holder.ident == get_ident():
            return self.holder
        for thread in reversed(memberships()):
            if thread.runtime is self._runtime and not thread.has_left:
                return thread
        with self._lock:
            if self.main not in self.threads:  # The simulation is not open.
                return self.main
            thread = self.new_thread("thread", self._runtime.main_process)
            thread.strand.may_know_anything = True
            bind(thread)
            self._register(thread)
            self.real_time.went_away(thread)
        return thread

    def take(self) -> HostThread:
        """Return the calling thread, once it holds the baton."""
        thread = self.current()
        if thread is not self.holder and thread in self.threads and not self.foreign_loop:
            self.yield_turn(thread)
        return thread

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Let the calling thread use the simulation for a scope. Then it is as it was before."""
        is_outside_thread = not any(each.runtime is self._runtime for each in memberships())
        thread = self.take()
        was_background = thread.is_background
        thread.is_background = False
        try:
            yield
        finally:
            if is_outside_thread and thread is not self.main:
                self.remove(thread)
            else:
                thread.is_background = was_background

    def yield_turn(self, thread: HostThread) -> None:
        """Let the threads that are ready run first."""
        self.park(thread, _always)

    def spend(self, name: str, site: int, ns: int) -> tuple[Strand, int]:
        """Let a host call take `ns`, while other threads run. Return its strand and its start."""
        thread = self.holder
        if thread.ident != get_ident():
            thread = self.take()
            self._runtime.expect_callable(name)
        strand = thread.driver.running_strand() or thread.strand
        if not strand.has_lane:
            strand.add_lane(self._runtime.recorder)
        thread.is_background = False
        thread.waited_s = 0
        if self.foreign_loop:
            return strand, self.foreign_loop.spend(thread, Wait(name, site), ns)
        if self.real_time.is_paced:
            self.real_time.catch_up()
        start = self._clock.now
        if self.ready or self.waiting or self.real_time.may_hold_calls():
            self.block(thread, never, Wait(name, site, start + ns))
        else:
            self.turns += 1
            self._clock.advance(start + ns)
        return strand, start

    def block(
        self, thread: HostThread, condition: Condition, wait: Wait, until_s: float | None = None
    ) -> None:
        """Block the holder while simulated time passes, until `condition()` or `wait.until_ns`.

        Whoever makes the condition true must `wake` the thread. `until_s` is a limit in real time.
        """
        clock, until_ns = self._clock, wait.until_ns
        wait.start_ns = clock.now
        thread.wait = self.waiting[thread] = wait
        try:
            if until_ns is not None:
                self._set_alarm(thread, wait, until_ns)
            if wait.is_timer:
                self.heartbeats.count()
            while not (self._runtime.finished or self.foreign_loop):
                self.park(thread, condition, until_s)
                if error := thread.error:
                    thread.error = None
                    raise error
                if condition() or (until_ns is not None and clock.now >= until_ns):
                    return
                if until_s is not None and monotonic() >= until_s:
                    return
        finally:
            thread.wait = None
            del self.waiting[thread]
            self.real_time.stalled_since = None
        if self.foreign_loop:
            self.foreign_loop.block(thread, condition, wait)
        elif not condition():
            raise NpuError(f"{wait.call}: its simulation has finished")

    def wake(self, thread: HostThread) -> None:
        """Make a thread ready. Any thread may call this, and so may a signal handler."""
        self.ready.append(thread)
        if self.real_time.is_sleeping:
            self.real_time.interrupt()

    def park(self, thread: HostThread, condition: Condition, until_s: float | None = None) -> None:
        """Sleep until the thread is given the baton, or until the real time `until_s`.

        The thread is ready at once if `condition()` holds. It may also return for no reason.
        """
        thread.is_parked = True
        try:
            if condition():
                self.ready.append(thread)
            if thread is not self.holder:
                self.real_time.came_back(thread)
            if thread is self.holder or self.holder is self.nobody:
                with self._lock:
                    if thread.is_parked and self.holder in (thread, self.nobody):
                        self.holder = thread
                        successor = self._next_ready(thread, until_s)
                        self.turns += 1
                        if successor is thread:
                            thread.is_parked = False
                            return
                        self._grant(successor)
            self._sleep_on_gate(thread, until_s)
        except BaseException:  # Ctrl-C
            with self._lock:
                self._stop_parking(thread)
            raise

    def step_away(self, thread: HostThread, is_asleep: bool = False) -> None:
        """Let a thread go on without the baton."""
        with self._lock:
            self.real_time.went_away(thread, is_asleep)
            self._give_up(thread)

    def go_to_background(self, thread: HostThread, until: ExitStack | None = None) -> None:
        """Make a thread one that the clock does not wait for."""
        if until:
            until.callback(self._return_from_background, thread, thread.is_background)
        thread.is_background = True
        if thread is not self.holder or len(self.threads) > 1:
            self.step_away(thread)

    def release_ready(self) -> None:
        """Let the ready threads run without the baton, because its holder must wait for them."""
        while self.ready:
            self._release(self.ready.popleft())

    def release_all(self) -> None:
        for thread in list(self.threads):
            self._release(thread)
        self.ready.clear()

    def next_ns(self) -> int | None:
        """Return the time of the next event, if anyone needs the clock to move."""
        if not self.needs_time():
            return None
        alarm_ns, device_ns = self._first_alarm_ns(), self._clock.next_ns
        if alarm_ns is None or (device_ns is not None and device_ns < alarm_ns):
            return device_ns
        return alarm_ns

    def next_host_ns(self) -> int | None:
        """While the clock moves: return when the host next acts, unless a device must wake it."""
        clock = self._clock
        if self.holder.is_parked:
            return clock.now if self.ready else self._first_alarm_ns()
        return clock.target_ns if clock.target_ns >= clock.now else None

    def is_timer_next(self, ns: int) -> bool:
        """Return whether the event that `next_ns` found is a sleep or a timeout."""
        return self._first_alarm_ns() == ns and self._alarms[0][4].is_timer

    def callback_queued(self, task: Task, driver: Driver) -> None:
        self.needs_time()  # This drops the callbacks that have run.
        self.callbacks.append((task, driver))

    def needs_time(self) -> bool:
        callbacks = self.callbacks
        while callbacks and callbacks[0][0].done:
            callbacks.popleft()
        return bool(self.waiting or callbacks)

    def advance_to(self, ns: int) -> None:
        """Move the clock, and wake the threads whose waits end by then."""
        clock, alarms = self._clock, self._alarms
        if ns >= clock.now:
            clock.advance(ns)
        while alarms and alarms[0][0] <= clock.now:
            _, _, _, thread, wait = heappop(alarms)
            if thread.wait is wait:
                self.ready.append(thread)

    def report_deadlock(self, headline: str = NOTHING_LEFT) -> DeadlockError:
        """Make one waiting thread raise `DeadlockError`: the main one, or else the oldest."""
        self.interrupt(error := deadlock(self._runtime, headline, self._first_waiter()))
        return error

    def interrupt(self, error: Exception) -> None:
        """Make one waiting thread raise `error`."""
        thread = self._first_waiter()
        thread.error = error
        self.wake(thread)

    def _first_waiter(self) -> HostThread:
        if self.main in self.waiting:
            return self.main
        return min(self.waiting, key=lambda each: each.number)

    def _register(self, thread: HostThread) -> None:
        self.threads[thread] = None
        self.update_contention()
        self._watcher.start()

    def _return_from_background(self, thread: HostThread, was_background: bool) -> None:
        thread.is_background = was_background
        if thread is not self.holder and not thread.has_left:
            self.real_time.went_away(thread)

    def _next_ready(self, thread: HostThread, until_s: float | None) -> HostThread:
        """Move the clock, or wait in real time, until some thread is ready. Return that thread."""
        ready, real_time, clock = self.ready, self.real_time, self._clock
        while not (self._runtime.finished or self.foreign_loop):
            while ready:
                if (successor := ready.popleft()).is_parked:
                    return successor
            if until_s is not None and monotonic() >= until_s:
                break
            if real_time.is_involved() or (ns := self.next_ns()) is None:
                real_time.wait_or_advance(until_s)
            elif self._alarms or not self.waiting:
                self.advance_to(ns)
            else:
                clock.run_while(lambda: not ready)
        return thread

    def _grant(self, thread: HostThread) -> None:
        thread.is_parked = False
        self.holder = thread
        thread.gate.release()

    def _give_up(self, thread: HostThread) -> None:
        if thread is self.holder:
            self.holder = self.nobody
            self._offer()
        elif self.real_time.is_sleeping:
            self.real_time.interrupt()

    def _offer(self) -> None:
        """If nobody has the baton, give it to a ready thread, or to any that can move the clock."""
        self.turns += 1
        while self.holder is self.nobody and self.ready:
            if (thread := self.ready.popleft()).is_parked:
                self._grant(thread)
        parked = (each for each in self.threads if each.is_parked)
        if self.holder is self.nobody and (first := next(parked, None)):
            self._grant(first)

    def _release(self, thread: HostThread) -> None:
        if thread is self.holder:
            self.real_time.interrupt()
        elif thread.is_parked:
            thread.is_parked = False
            self.real_time.went_away(thread)
            thread.gate.release()

    def _sleep_on_gate(self, thread: HostThread, until_s: float | None) -> None:
        lock = self._runtime.lock
        held = lock._release_save() if lock._is_owned() else None
        try:
            if until_s is None:
                thread.gate.acquire()
                return
            while not thread.gate.acquire(timeout=max(until_s - monotonic(), _RETRY_S)):
                if lock.acquire(blocking=False):
                    self._stop_parking(thread)
                    lock.release()
                    return
        finally:
            if held:
                lock._acquire_restore(held)

    def _stop_parking(self, thread: HostThread) -> None:
        """End a park early. The thread keeps the baton if it has been given it."""
        if not thread.is_parked:
            thread.gate.acquire(blocking=False)
        thread.is_parked = False
        if thread is not self.holder:
            self.real_time.went_away(thread)

    def _set_alarm(self, thread: HostThread, wait: Wait, ns: int) -> None:
        alarms = self._alarms
        if len(alarms) > 64 + 2 * len(self.threads):
            alarms[:] = [alarm for alarm in alarms if alarm[3].wait is alarm[4]]
            heapify(alarms)
        heappush(alarms, (ns, thread.number, next(self._numbers), thread, wait))

    def _first_alarm_ns(self) -> int | None:
        alarms = self._alarms
        while alarms and alarms[0][3].wait is not alarms[0][4]:
            heappop(alarms)
        return alarms[0][0] if alarms else None
