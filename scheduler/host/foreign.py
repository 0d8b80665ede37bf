"""Drives the clock from a loop that someone else runs: asyncio's, uvloop or trio."""

import asyncio
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from ..core.clock import Action
from ..core.observers import Observer
from ..core.task import Task
from .driver import Driver
from .runtime import Runtime
from .strand import Strand, Wake, task_name

_TURNS_TO_REACT = 6
"""The turns of the loop in which the host's tasks can react, before the clock moves on."""
_STEPS_IN_A_TURN = 200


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
    """

    has_loop = True
    follows_real_time = True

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

    def running_strand(self) -> Strand | None:
        task, name = self._loop.running_task()
        if task and task not in self._strands:
            self._strands[task] = Strand(name, self._runtime.process, self._runtime.recorder)
        return self._strands[task] if task else None

    def before_call(self) -> None:
        """Bring the clock up to the wall clock."""
        if self._speed:
            clock = self._runtime.clock
            clock.advance(max(self._wall_ns(), clock.now))

    def after_blocking(self) -> None:
        """Make a blocking call take as long in real time as it did in simulated time."""
        if self._speed:
            time.sleep(max(self._runtime.clock.now - self._wall_ns(), 0) / self._speed / 1e9)

    def notify_activity(self) -> None:
        self._turns_to_give = _TURNS_TO_REACT
        self.keep_clock_moving()

    def task_computed(self, task: Task) -> None:
        """The task's function may have woken a task of the loop."""
        self.notify_activity()

    def keep_clock_moving(self) -> None:
        if not self._tick_is_scheduled:
            self._tick_is_scheduled = True
            self._loop.soon(self._tick)

    async def wait(
        self, call: str, tasks: Sequence[Task], when_done: Callable[[Action], None]
    ) -> None:
        runtime = self._runtime
        done = anyio.Event()

        def wake() -> None:
            if runtime.on_main_thread:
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
            if runtime.process.driver is not self:
                return
            if self._speed:
                self._keep_pace(self._speed)
            elif self._turns_to_give:
                self._turns_to_give -= 1
                self.keep_clock_moving()
            else:
                self._run_ahead()
            runtime.threads.notify()

    def _run_ahead(self) -> None:
        for _ in range(_STEPS_IN_A_TURN):
            if self._turns_to_give or self._runtime.threads.has_runnable():
                break
            if not self._runtime.clock.step():
                return
        self.keep_clock_moving()

    def _keep_pace(self, speed: float) -> None:
        self.before_call()
        due = self._runtime.clock.next_ns
        if due is not None and (self._alarm_ns is None or due < self._alarm_ns):
            self._alarm_ns = due
            self._loop.later(max(due - self._wall_ns(), 0) / speed / 1e9, self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm_ns = None
        self._tick()
