"""Drives the clock from a loop that someone else runs: asyncio's, uvloop or trio."""

import asyncio
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .strand import Strand, task_name

if TYPE_CHECKING:
    from .runtime import Host

# Turns of the loop that the host's tasks get to react, before time moves on without them.
_TURNS_TO_REACT = 6
_STEPS_IN_A_TURN = 200


class _Asyncio:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.time = loop.time
        self.soon: Callable[[Callable[[], None]], object] = loop.call_soon_threadsafe
        self.later: Callable[[float, Callable[[], None]], object] = loop.call_later

    def task(self) -> tuple[Any, str]:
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

    def task(self) -> tuple[Any, str]:
        task = self._trio.lowlevel.current_task()
        return task, task.coro.__name__


class ForeignLoop:
    """With a `speed`, simulated time follows the loop's own. Without, it runs as fast as it can."""

    def __init__(self, host: "Host", speed: float | None) -> None:
        self._host, self._speed = host, speed
        self._loop = _Asyncio() if asyncio._get_running_loop() else _Trio()
        self.soon = self._loop.soon
        self._began_s, self._began_ns = self._loop.time(), host.clock.now
        self._strands = weakref.WeakKeyDictionary[Any, Strand]()
        self._poked, self._turns_to_give = False, 0
        self._alarm_ns: int | None = None

    def strand(self) -> Strand | None:
        task, name = self._loop.task()
        if task and task not in self._strands:
            self._strands[task] = self._host.new_strand(name)
        return self._strands[task] if task else None

    def stirred(self) -> None:
        """The host has acted, or has been woken."""
        self._turns_to_give = _TURNS_TO_REACT
        self.poke()

    def poke(self) -> None:
        if not self._poked:
            self._poked = True
            self._loop.soon(self._tick)

    def catch_up(self) -> None:
        if self._speed:
            self._host.clock.advance(max(self._wall_ns(), self._host.clock.now))

    def sleep_off_lead(self) -> None:
        """A blocking call takes as long in real time."""
        if self._speed:
            time.sleep(max(self._host.clock.now - self._wall_ns(), 0) / self._speed / 1e9)

    def _wall_ns(self) -> int:
        return self._began_ns + round(
            (self._loop.time() - self._began_s) * 1e9 * (self._speed or 0)
        )

    def _tick(self) -> None:
        host = self._host
        with host.lock:
            self._poked = False
            if host.foreign is not self:
                return
            if self._speed:
                self._keep_pace(self._speed)
            elif self._turns_to_give:
                self._turns_to_give -= 1
                self.poke()
            else:
                self._hurry()
            host.threads.nudge()

    def _hurry(self) -> None:
        for _ in range(_STEPS_IN_A_TURN):
            if self._turns_to_give or self._host.threads.has_runnable():
                break
            if not self._host.clock.step():
                return
        self.poke()

    def _keep_pace(self, speed: float) -> None:
        self.catch_up()
        due = self._host.clock.next_ns
        if due is not None and (self._alarm_ns is None or due < self._alarm_ns):
            self._alarm_ns = due
            self._loop.later(max(due - self._wall_ns(), 0) / speed / 1e9, self._ring)

    def _ring(self) -> None:
        self._alarm_ns = None
        self._tick()
