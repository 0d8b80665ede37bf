"""Decides how far the clock may run ahead while something real is going on.

Normally the clock skips to the next event. But a thread, a peer or a subprocess answers in real
time, and a clock that skipped would fire the program's timeouts first.
"""

import contextlib
import math
import os
import selectors
import socket
import threading
import weakref
from _thread import allocate_lock
from dataclasses import dataclass
from enum import IntEnum
from time import monotonic, process_time, sleep
from typing import TYPE_CHECKING

from .driver import IdleLoop
from .thread import HostThread

if TYPE_CHECKING:
    from .baton import Baton, Condition
    from .runtime import Runtime

# All these times are in real seconds.
_SLEEPS_HOLD_S = 1.0
"""A thread that has slept this long since its last call is polling, and holds the clock no more."""
_TIMED_WAITS_HOLD_S = 0.2
"""For this long, a thread's waits with a timeout are taken for sleeps, and hold back timers."""
_BACKGROUND_PACES_S = 1.0
"""For this long, a background thread may be about to answer. Later, only timeouts wait for it."""
_LONGEST_SLEEP_S = 0.05
_SHORTEST_SELECT_S = 0.001
_MAX_LAG_NS = 20_000_000
"""A clock that is further behind the wall clock than this does not try to catch up."""


class _Limit(IntEnum):
    SKIP = 0
    """The clock may skip to the next event."""
    PACE = 1
    """The clock may not get ahead of the wall clock."""
    HOLD = 2
    """The clock stands still."""


@dataclass
class _Sleep:
    order: tuple[float, float]
    """Sleeps end in this order, which follows from their lengths and not from the machine."""
    until_s: float
    is_over: bool = False


class RealTime:
    def __init__(self, runtime: "Runtime", baton: "Baton") -> None:
        self._runtime = runtime
        self._baton = baton
        self.watchdog_s = math.inf
        self.is_paced = False
        """Whether the clock always follows the wall clock, as under `npuloop run --paced`."""
        self.has_given_up = False
        """Whether Ctrl-C or the watchdog has ended the run, which then waits for no thread."""
        self.away: dict[HostThread, bool] = {}
        """The threads that use the simulation and are away, and whether each is asleep."""
        self.listeners: list[IdleLoop] = []
        """The idle loops that real input could wake."""
        self.process_jobs: set[object] = set()
        """The `run_in_executor` jobs that other processes are running. They take no time."""
        self.helpers = weakref.WeakSet[threading.Thread]()
        """The threads that the standard library has started for its own I/O."""
        self.is_urgent = False
        """Whether Ctrl-C has woken a loop, which must not wait for a busy thread."""
        self.is_sleeping = False
        self.stalled_since: tuple[float, float] | None = None
        """The wall and the CPU time at which the waiting threads last got anywhere."""
        self._background: dict[HostThread, float] = {}
        """The background threads that are away or in a timed wait, and when each was last woken."""
        self._timed: dict[HostThread, float] = {}
        """The other threads in a timed wait, and until when each holds back timers."""
        self._sleeps: dict[HostThread, _Sleep] = {}
        self._slept_s = 0.0
        self._anchor: tuple[int, float] | None = None
        """While the clock is paced: a simulated time, and the wall time that it stands for."""
        self._began_s = monotonic()
        self._doorbell: tuple[socket.socket, socket.socket] | None = None
        self._doorbell_lock = allocate_lock()

    def close(self) -> None:
        self.interrupt()
        with self._doorbell_lock:
            for end in self._doorbell or ():
                end.close()

    def follow_wall_clock(self) -> None:
        self.is_paced = True
        self._anchor = self._runtime.clock.now, monotonic()
        self._baton.update_contention()

    def catch_up(self) -> None:
        self._baton.advance_to(self._wall_ns())

    def went_away(self, thread: HostThread, is_asleep: bool = False) -> None:
        """A thread goes on without the baton."""
        if thread.is_background:
            self._background.setdefault(thread, monotonic())
        else:
            self._background.pop(thread, None)
            self.away[thread] = is_asleep
        self.interrupt()

    def note_state(self, thread: HostThread, is_asleep: bool) -> None:
        """The watcher has seen a thread that is away fall asleep, or wake up."""
        self.away[thread] = is_asleep
        if thread.is_parked or thread.has_left or thread is self._baton.holder:
            self.away.pop(thread, None)  # It came back while the watcher was looking.
        self.interrupt()

    def came_back(self, thread: HostThread) -> None:
        self.away.pop(thread, None)
        if thread not in self._timed:
            self._background.pop(thread, None)
        self.interrupt()

    def timed_park(self, thread: HostThread, is_woken: "Condition", until_s: float) -> None:
        """Park a thread in a wait whose timeout is real."""
        began_s = monotonic()
        holds_s = 0 if thread is self._baton.main else _TIMED_WAITS_HOLD_S - thread.waited_s
        self._timed[thread] = began_s if thread.is_background else began_s + holds_s
        if thread.is_background:
            self._background.setdefault(thread, began_s)
        try:
            self._baton.park(thread, is_woken, until_s)
        finally:
            del self._timed[thread]
            thread.waited_s += monotonic() - began_s
            if is_woken() and thread is self._baton.holder:
                self._background.pop(thread, None)

    def sleep(self, thread: HostThread, seconds: float) -> None:
        """Do a real `time.sleep`. Other threads run meanwhile, but usually the clock does not."""
        baton = self._baton
        is_polling = thread.waited_s >= _SLEEPS_HOLD_S
        thread.waited_s += seconds
        if thread.is_background or is_polling or self.is_paced:
            baton.step_away(thread, is_asleep=True)
            sleep(seconds)
            return
        entry = _Sleep((self._slept_s + seconds, thread.number), monotonic() + seconds)
        self._sleeps[thread] = entry
        try:
            while not (entry.is_over or thread.has_left or baton.foreign_loop):
                baton.park(thread, lambda: entry.is_over)
        finally:
            self._sleeps.pop(thread, None)
        sleep(max(entry.until_s - monotonic(), 0))

    def is_involved(self) -> bool:
        """Return whether anything real could limit the clock."""
        return bool(
            self.listeners or self.away or self._background or self._timed or self._sleeps
            or self.process_jobs or self.is_paced
        )  # fmt: skip

    def may_wake_the_program(self) -> bool:
        """Return whether anything real could still give a blocked program something to do."""
        if self.listeners or self.process_jobs:
            return True
        threads = [each for each in list(self._baton.threads) if not each.is_background]
        return (
            len(threads) > 1 and not all(each.wait for each in threads) and self._could_be_woken()
        )

    def may_hold_calls(self) -> bool:
        return bool(self.away or self._sleeps or self.is_paced)

    def has_input(self) -> bool:
        """Wake the idle loops that have real input, and return whether there were any."""
        loops = [loop for loop in list(self.listeners) if loop.has_input()]
        for loop in loops:
            loop.notify()
        return bool(loops)

    def wait_or_advance(self, until_s: float | None) -> None:
        """No thread is ready. Move the clock as far as is allowed, or else wait for a while."""
        baton = self._baton
        if self.has_input():
            return
        longest_s = _LONGEST_SLEEP_S
        if until_s is not None:
            longest_s = min(longest_s, until_s - monotonic())
        if self._sleeps:
            self._end_first_sleep(longest_s)
            return
        due_ns = baton.next_ns()
        limit = _Limit.HOLD if due_ns is None else self._limit(due_ns)
        if due_ns is None or limit is _Limit.HOLD:
            self._stand_still(longest_s)
        elif limit is _Limit.SKIP:
            self._anchor = None
            baton.advance_to(due_ns)
        else:
            if not self.is_paced and not (
                self._anchor and self._wall_ns() - self._runtime.clock.now <= _MAX_LAG_NS
            ):
                self._anchor = self._runtime.clock.now, monotonic()
            if (early_ns := due_ns - self._wall_ns()) > 0:
                self._sleep(min(longest_s, early_ns / 1e9))
            baton.advance_to(min(due_ns, self._wall_ns()))

    def interrupt(self) -> None:
        """End the real sleep of the thread that moves the clock."""
        if self.is_sleeping and self._doorbell:
            with contextlib.suppress(OSError):
                self._doorbell[1].send(b"!")

    def has_outside_threads(self) -> bool:
        """Return whether the process has a thread that is not in the simulation."""
        members = {thread.ident for thread in list(self._baton.threads)}
        return any(thread.ident not in members for thread in threading.enumerate())

    def _wall_ns(self) -> int:
        anchor_ns, anchor_s = self._anchor or (self._runtime.clock.now, monotonic())
        return anchor_ns + round((monotonic() - anchor_s) * 1e9)

    def _limit(self, due_ns: int) -> _Limit:
        if self.is_paced:
            return _Limit.PACE
        if self.process_jobs or not all(list(self.away.values())):
            return _Limit.HOLD
        timed = list(self._timed.items())
        is_timer_next = self._baton.is_timer_next(due_ns)
        now_s = monotonic()
        if is_timer_next and any(now_s < holds_until_s for _, holds_until_s in timed):
            return _Limit.HOLD
        if self.away or any(loop.expects_answer() for loop in self.listeners):
            return _Limit.PACE
        if is_timer_next and (any(thread.is_timer for thread, _ in timed) or self._may_answer()):
            return _Limit.PACE
        return _Limit.SKIP

    def _may_answer(self) -> bool:
        """Return whether a timer should wait for a background thread or a child process.

        Either may run for ever, as a monitor does. So it gets only a limited time.
        """
        now_s = monotonic()
        age_s = now_s - max(list(self._background.values()), default=-math.inf)
        if age_s < _BACKGROUND_PACES_S:
            return True
        if age_s >= self.watchdog_s:
            is_young = now_s - self._began_s < self.watchdog_s
            if not (is_young and any(loop.is_listening() for loop in self.listeners)):
                return False
            if not _has_child_process():
                return False
        waits = list(self._baton.waiting.values())
        return any(wait.loop.has_timeout() for wait in waits if wait.loop)

    def _end_first_sleep(self, longest_s: float) -> None:
        thread, entry = min(list(self._sleeps.items()), key=lambda item: item[1].order)
        if (early_s := entry.until_s - monotonic()) > 0:
            self._sleep(min(longest_s, early_s))
        else:
            self._slept_s = entry.order[0]
            entry.is_over = True
            del self._sleeps[thread]
            self._baton.wake(thread)

    def _stand_still(self, longest_s: float) -> None:
        """The clock cannot move. Wait for something real, or report that nothing will come."""
        baton = self._baton
        # Threads that wait only for each other are none of the simulation's business.
        if baton.waiting and not (self.listeners or self.process_jobs):
            if not self._could_be_woken():
                baton.report_deadlock()
                return
            wall_s, cpu_s = self.stalled_since = self.stalled_since or (monotonic(), process_time())
            if (waited_s := monotonic() - wall_s) > self.watchdog_s:
                self.stalled_since = None
                if process_time() - cpu_s < waited_s / 2:  # Otherwise some thread is computing.
                    self.has_given_up = True
                    baton.report_deadlock(
                        f"for {self.watchdog_s:g} s of real time, a thread has seemed stuck"
                    )
                    return
        self._sleep(longest_s)
        if self.is_paced:
            self.catch_up()

    def _could_be_woken(self) -> bool:
        threads = list(self._baton.threads)
        if self._baton.ready or self._timed or not all(thread.is_parked for thread in threads):
            return True
        if any(helper.is_alive() for helper in list(self.helpers)):
            return True
        job_waits_for_a_thread = any(thread.is_job and not thread.wait for thread in threads)
        return job_waits_for_a_thread and self.has_outside_threads()

    def _sleep(self, seconds: float) -> None:
        """Sleep without the lock, until a thread is woken or an idle loop gets input."""
        lock = self._runtime.lock
        files = [loop.fileno() for loop in self.listeners]
        if None in files:  # This platform cannot wait for a selector.
            seconds = min(seconds, _SHORTEST_SELECT_S)
        with self._doorbell_lock:
            if self._doorbell is None:
                self._doorbell = socket.socketpair()
                self._doorbell[1].setblocking(False)
            bell = self._doorbell[0]
            held = lock._release_save()
            try:
                self.is_sleeping = True
                if self._baton.ready or self._runtime.finished:
                    return
                if seconds < _SHORTEST_SELECT_S:
                    sleep(max(seconds, 0))
                    return
                with selectors.DefaultSelector() as selector:
                    for file in [bell.fileno(), *filter(None, files)]:
                        selector.register(file, selectors.EVENT_READ)
                    if any(key.fd == bell.fileno() for key, _ in selector.select(seconds)):
                        bell.recv(4096)
            finally:
                self.is_sleeping = False
                lock._acquire_restore(held)


def _has_child_process() -> bool:
    if not hasattr(os, "waitid"):
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
