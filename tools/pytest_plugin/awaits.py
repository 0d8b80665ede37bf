"""Limits `cancel_at` to the awaits of a test and of the tasks that it starts."""

import weakref
from asyncio import Task
from contextvars import ContextVar
from typing import Any

from ...scheduler.core.observers import Observer
from ...scheduler.debug.cancellation import Canceller
from ...scheduler.host.runtime import Runtime

in_test: ContextVar[bool] = ContextVar("npuloop.in_test", default=False)
"""Whether the test started the calling code. Tasks and callbacks inherit the value."""


class AwaitFilter(Observer):
    """Takes the place of the run's `Canceller`, and hides the awaits of fixtures from it."""

    def __init__(self, runtime: Runtime) -> None:
        self._canceller = runtime.slots.get(Canceller)
        self._tasks = weakref.WeakSet[Task[Any]]()
        self._has_stopped = False
        if self._canceller:
            runtime.observers.remove(self._canceller)
            runtime.observers.add(self)

    @property
    def awaits(self) -> int:
        """How many awaits have counted so far."""
        return self._canceller.awaits if self._canceller else 0

    def include(self, task: Task[Any]) -> None:
        self._tasks.add(task)

    def stop(self) -> None:
        """Count no more awaits, even in tasks that outlive the test."""
        self._has_stopped = True

    def coroutine_created(self, coroutine: Task[Any]) -> None:
        if self._canceller and in_test.get():
            self.include(coroutine)
            self._canceller.coroutine_created(coroutine)

    def coroutine_stepped(self, coroutine: Task[Any]) -> None:
        if self._canceller and not self._has_stopped and coroutine in self._tasks:
            self._canceller.coroutine_stepped(coroutine)
