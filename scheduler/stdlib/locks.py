"""Locks that hand the baton on when they block.

Every wait in `threading`, `queue` and `concurrent.futures` ends up on a lock that
`Condition.wait` allocates. So this one class makes them all known to the simulation.
"""

import queue
import sys
import threading
from _thread import TIMEOUT_MAX, LockType, allocate_lock
from collections import deque
from time import monotonic
from typing import Any

from ..host.handovers import channel_of, give, take
from ..host.strand import Wake
from ..host.thread import HostThread, Wait, calling_thread
from .patching import Patch, calling_package, stand_in_class

_STALL_S = 0.02


class _Ticket:
    """A thread's place in the queue for a lock."""

    def __init__(self, thread: HostThread) -> None:
        self.thread = thread
        self.is_granted = False


class Lock:
    """A `threading.Lock`. The simulation's threads get it in the order in which they asked."""

    def __init__(self) -> None:
        self._real = allocate_lock()
        self._tickets: deque[_Ticket] = deque()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        thread = calling_thread()
        is_unusual = not blocking or (timeout != -1 and not 0 < timeout <= TIMEOUT_MAX)
        if thread is None or is_unusual:
            is_acquired = self._real.acquire(blocking, timeout)
        else:
            is_acquired = self._real.acquire(False) or self._wait(thread, timeout)
        if is_acquired and thread:
            take(thread, self)
        return is_acquired

    __enter__ = acquire

    def release(self) -> None:
        if not self._real.locked():
            raise RuntimeError("release unlocked lock")
        if thread := calling_thread():
            give(thread, self)
        while not self._pass_to_next_ticket():
            self._real.release()
            if not (self._tickets and self._real.acquire(False)):  # One may have come just now.
                return

    def __exit__(self, *raised: object) -> None:
        self.release()

    def locked(self) -> bool:
        return self._real.locked()

    def _at_fork_reinit(self) -> None:
        """`threading` calls this in a forked child."""
        self._real = allocate_lock()
        self._tickets.clear()

    def __repr__(self) -> str:
        return repr(self._real)

    def _pass_to_next_ticket(self) -> bool:
        try:
            ticket = self._tickets.popleft()
        except IndexError:
            return False
        ticket.is_granted = True
        ticket.thread.runtime.baton.wake(ticket.thread)
        return True

    def _wait(self, thread: HostThread, timeout: float) -> bool:
        runtime = thread.runtime
        until_s = None if timeout == -1 else monotonic() + timeout
        if thread.is_parked or runtime.lock._is_owned():
            return self._wait_inside_the_runtime(thread, until_s)
        start_ns = runtime.clock.now
        self._tickets.append(ticket := _Ticket(thread))
        is_acquired = False
        try:
            is_acquired = self._real.acquire(False)  # It may have been released just now.
            if not is_acquired:
                _wait_for_ticket(ticket, timeout, until_s)
        except BaseException:
            if self._withdraw(ticket):
                self.release()
            raise
        if self._withdraw(ticket) or is_acquired:
            self._record_wait(thread, start_ns, is_acquired=True)
            return True
        if calling_thread() is thread:
            self._record_wait(thread, start_ns, is_acquired=False)
            return False
        # The simulation has ended, so the rest of the wait is real.
        return self._real.acquire(timeout=-1 if until_s is None else max(until_s - monotonic(), 0))

    def _withdraw(self, ticket: _Ticket) -> bool:
        """Leave the queue. Return whether the lock had been passed to the ticket already."""
        try:
            self._tickets.remove(ticket)
        except ValueError:
            return True
        return False

    def _wait_inside_the_runtime(self, thread: HostThread, until_s: float | None) -> bool:
        """A stream callback or a signal handler cannot hand the baton on. It waits for real."""
        while until_s is None or monotonic() < until_s:
            if self._real.acquire(timeout=_STALL_S):
                return True
            if thread.runtime.lock._is_owned():
                thread.runtime.baton.release_ready()
        return False

    def _record_wait(self, thread: HostThread, start_ns: int, is_acquired: bool) -> None:
        runtime, now = thread.runtime, thread.runtime.clock.now
        if now == start_ns or not thread.strand.has_lane or thread.has_left:
            return
        if not is_acquired:
            wake = Wake("timer", (), start_ns, now)
        elif stamp := channel_of(thread, self).latest:
            wake = Wake("task" if stamp.giver else "device", stamp.after, start_ns, now)
        else:
            wake = Wake("outside", (), start_ns, now)
        with runtime.lock:
            runtime.record_span("thread wait", "blocked", runtime.sites.caller(1), start_ns, wake)


def _wait_for_ticket(ticket: _Ticket, timeout: float, until_s: float | None) -> None:
    thread, runtime = ticket.thread, ticket.thread.runtime
    baton = runtime.baton

    def is_over() -> bool:
        return ticket.is_granted or thread.has_left or baton.foreign_loop is not None

    if until_s is not None and runtime.patches_time:
        with runtime.lock:
            baton.take()
            until_ns = runtime.clock.now + max(round(timeout * 1e9), 1)
            baton.block(thread, is_over, Wait("a wait", runtime.sites.caller(1), until_ns, True))
    elif until_s is not None:
        while not is_over() and monotonic() < until_s:
            baton.real_time.timed_park(thread, is_over, until_s)
    else:
        while not is_over():
            baton.park(thread, is_over)
    if ticket.is_granted and not thread.is_background and not thread.has_left:
        thread.waited_s = 0


def _is_for_the_standard_library() -> bool:
    """The standard library holds its own locks only briefly, and never over a host call."""
    return calling_package(3) in sys.stdlib_module_names


def _new_lock() -> Any:
    return allocate_lock() if _is_for_the_standard_library() else Lock()


def _rlock_factory(original: Any) -> Any:
    def RLock(*args: Any, **named: Any) -> Any:
        # `Condition()` makes its lock in `threading`, but the program may hold that one for long.
        package = calling_package(1)
        if package in sys.stdlib_module_names and package != "threading":
            return original(*args, **named)
        return threading._PyRLock()  # type: ignore[attr-defined]

    return RLock


def _simple_queue_class(original: Any) -> type:
    in_python = queue._PySimpleQueue  # type: ignore[attr-defined]

    def create() -> Any:
        return original() if _is_for_the_standard_library() else in_python()

    return stand_in_class(original, create, in_python)


def patches() -> list[Patch]:
    return [
        (threading, "_allocate_lock", lambda _: Lock),
        (threading, "Lock", lambda _: stand_in_class(LockType, _new_lock, Lock)),
        (threading, "RLock", _rlock_factory),
        (queue, "SimpleQueue", _simple_queue_class),
    ]
