"""Drives the clock from a loop that someone else runs: asyncio's, uvloop or trio."""

import asyncio
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, sleep
from typing import Any

import anyio

from ...device.errors import NpuError
from ..core.clock import Action
from ..core.observers import Observer
from ..core.task import Task
from ..host.baton import Condition, never
from ..host.deadlock import NOTHING_LEFT, deadlock
from ..host.driver import Driver
from ..host.runtime import Runtime
from ..host.strand import Strand, Wake, task_name
from ..host.thread import HostThread, Wait

_TURNS_TO_REACT = 6
"""The turns of the loop in which the host's tasks can react, before the clock moves on."""
_STEPS_IN_A_TURN = 200
_LOOP_PATIENCE_S = 0.05
"""If the loop has not moved the clock in this real time, a blocked thread moves it instead."""


class _Asyncio:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.time = loop.time
        self.soon: Callable[[Callable[[], None]], object] = loop.call_soon_threadsafe
        self.later: Callable[[float, Callable[[], None]], object] = loop.call_later

    def running_task(self) -> tuple[Any, str]:
        task = asyncio.current_task()
        return task, task_name(task.get_name(), task.get_coro()) if task else ""


class _Trio:
    def __init__(self) -> None:
        self._trio = trio = sys.modules["trio"]
        self.time = trio.current_time
        self.soon = trio.lowlevel.current_trio_token().run_sync_soon

    def later(self, delay: float, function: Callable[[], None]) -> None:
        async def call() -> None:
            await self._trio.sleep(delay)
            function()

        self._trio.lowlevel.spawn_system_task(call)

    def running_task(self) -> tuple[Any, str]:
        task = self._trio.lowlevel.current_task()
        return task, task.coro.__name__


class ForeignLoop(Driver, Observer):
    """Moves the clock in callbacks that it puts on the running loop.

    With a `speed`, simulated time follows the loop's time. Without, it runs as fast as it can.
    Threads run freely meanwhile, and the clock does not wait for them.
    """

    has_loop = True

    def __init__(self, runtime: Runtime, speed: float | None) -> None:
        self._runtime = runtime
        self._speed = speed
        self._loop = _Asyncio() if asyncio._get_running_loop() else _Trio()
        self._began_s = self._loop.time()
        self._began_ns = runtime.clock.now
        self._strands = weakref.WeakKeyDictionary[Any, Strand]()
        self._tick_is_scheduled = False
        self._turns_to_give = 0
        self._alarm_ns: int | None = None
        self._thread = runtime.baton.take()
        self._older_threads = set(threading.enumerate())
        self._ticked = threading.Condition(runtime.lock)
        self._blocked: dict[HostThread, Condition] = {}

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        runtime, baton = self._runtime, self._runtime.baton
        outer = self._thread.driver
        with runtime.lock:
            self._thread.driver = baton.foreign_loop = self
            runtime.sees_handovers = False
            runtime.observers.add(self)
            baton.update_contention()
            baton.release_all()
        try:
            yield
        finally:
            with runtime.lock:
                self._thread.driver = outer
                baton.foreign_loop = None
                runtime.observers.remove(self)
                baton.update_contention()

    def running_strand(self) -> Strand | None:
        task, name = self._loop.running_task()
        if task and task not in self._strands:
            self._strands[task] = Strand(name, self._thread.strand.process)
            self._strands[task].add_lane(self._runtime.recorder)
        return self._strands[task] if task else None

    def spend(self, thread: HostThread, wait: Wait, ns: int) -> int:
        """Let a host call take `ns`, and return its start."""
        clock = self._runtime.clock
        if thread is self._thread:
            self._catch_up()
        start = clock.now
        if thread is self._thread:
            clock.advance(start + ns)
        else:
            wait.until_ns = start + ns
            self.block(thread, never, wait)
        self.notify_activity()
        return start

    def block(self, thread: HostThread, condition: Condition, wait: Wait) -> None:
        """Block a thread until `condition()` or `wait.until_ns`.

        Stream callbacks may touch the loop, so the loop's thread moves the clock whenever it can.
        """
        runtime, clock = self._runtime, self._runtime.clock
        if (until_ns := wait.until_ns) is not None:
            clock.at(until_ns, never)

        def is_over() -> object:
            return condition() or (until_ns is not None and clock.now >= until_ns)

        self._blocked[thread] = is_over
        thread.wait = wait
        began_s = monotonic()
        try:
            while not is_over():
                if runtime.finished:
                    raise NpuError(f"{wait.call}: its simulation has finished")
                if thread is not self._thread:
                    self.keep_clock_moving()
                    if self._ticked.wait(_LOOP_PATIENCE_S):
                        continue
                clock.run_while(lambda: not is_over())
                if thread is self._thread and not is_over():
                    self._wait_for_other_threads(monotonic() - began_s)
        finally:
            thread.wait = None
            del self._blocked[thread]
        if thread is self._thread and self._speed:  # The call takes as long in real time.
            sleep(max(clock.now - self._wall_ns(), 0) / self._speed / 1e9)

    def _wait_for_other_threads(self, waited_s: float) -> None:
        runtime = self._runtime
        if not set(threading.enumerate()) - self._older_threads:
            raise deadlock(runtime, NOTHING_LEFT, self._thread)
        if waited_s > (limit_s := runtime.baton.real_time.watchdog_s):
            why = f"for {limit_s:g} s of real time, a thread has seemed stuck"
            raise deadlock(runtime, why, self._thread)
        self._ticked.notify_all()
        self._ticked.wait(_LOOP_PATIENCE_S / 10)

    def _catch_up(self) -> None:
        """Bring the clock up to the wall clock."""
        if self._speed:
            clock = self._runtime.clock
            clock.advance(max(self._wall_ns(), clock.now))

    def notify_activity(self) -> None:
        """A thread has acted or has been woken, so the loop's tasks get time to react."""
        self._turns_to_give = _TURNS_TO_REACT
        self.keep_clock_moving()

    def task_computed(self, task: Task) -> None:
        """The task's function may have woken a task of the loop."""
        self.notify_activity()

    def keep_clock_moving(self) -> None:
        if not self._tick_is_scheduled and self._runtime.baton.foreign_loop is self:
            self._tick_is_scheduled = True
            self._loop.soon(self._tick)

    async def wait(
        self, call: str, tasks: Sequence[Task], when_done: Callable[[Action], None]
    ) -> None:
        runtime = self._runtime
        done = anyio.Event()

        def wake() -> None:
            if runtime.baton.current() is self._thread:
                self.notify_activity()
                done.set()
            else:
                self._loop.soon(done.set)

        with runtime.lock:
            start = runtime.clock.now
            when_done(wake)
            self.notify_activity()
        await done.wait()
        with runtime.lock:
            why = Wake("device", tuple([task.id for task in tasks]), start, runtime.clock.now)
            runtime.record_span("await", "await", runtime.sites.caller(1), start, why)

    def _wall_ns(self) -> int:
        """Return the simulated time that the wall clock stands at."""
        elapsed_s = self._loop.time() - self._began_s
        return self._began_ns + round(elapsed_s * 1e9 * (self._speed or 0))

    def _tick(self) -> None:
        runtime = self._runtime
        with runtime.lock:
            self._tick_is_scheduled = False
            if runtime.baton.foreign_loop is not self:
                return
            if self._speed:
                self._keep_pace(self._speed)
            elif self._turns_to_give:
                self._turns_to_give -= 1
                self.keep_clock_moving()
            else:
                self._run_ahead()
            self._ticked.notify_all()

    def _run_ahead(self) -> None:
        for _ in range(_STEPS_IN_A_TURN):
            if self._turns_to_give or any(is_over() for is_over in self._blocked.values()):
                break
            if not self._runtime.clock.step():
                return
        self.keep_clock_moving()

    def _keep_pace(self, speed: float) -> None:
        self._catch_up()
        due = self._runtime.clock.next_ns
        if due is not None and (self._alarm_ns is None or due < self._alarm_ns):
            self._alarm_ns = due
            self._loop.later(max(due - self._wall_ns(), 0) / speed / 1e9, self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm_ns = None
        self._tick()
