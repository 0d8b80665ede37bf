"""Cancels whichever task makes the run's k-th await."""

import asyncio
import weakref

from ..host.internals import AnyTask, is_shielded


class Canceller:
    """An await does not count if no caller could cancel it: under a shield, in a task that was
    started under one, or in the clean-up of a task that is being cancelled already."""

    def __init__(self, cancel_at: int | None) -> None:
        self._cancel_at = cancel_at
        self._shielded = weakref.WeakSet[AnyTask]()
        self.awaits = 0
        self.victim: str | None = None
        """Who was cancelled, and where."""

    def born(self, task: AnyTask) -> None:
        parent = asyncio.current_task(task.get_loop())
        if parent and (parent in self._shielded or is_shielded(parent)):
            self._shielded.add(task)

    def chooses(self, task: AnyTask) -> bool:
        """Whether to cancel `task`, which has just taken a step."""
        if task.done() or task.cancelling() or task in self._shielded or is_shielded(task):
            return False
        self.awaits += 1
        return self.awaits == self._cancel_at
