"""`cancel_at=k` cancels the asyncio task that makes the run's k-th await."""

import asyncio
import weakref
from typing import cast

from ...device.text import printable
from ..core.observers import Observer
from ..loops.asyncio_internals import AnyTask, is_shielded, owner_of
from ..loops.virtual import VirtualLoop


class Canceller(Observer):
    """Counts awaits, and cancels at the chosen one. It is kept in `runtime.slots`.

    An await does not count if no caller could cancel it. That is so under a shield, in a task that
    was started under a shield, and in the clean-up of a task that is already being cancelled.
    """

    def __init__(self, cancel_at: int) -> None:
        self._cancel_at = cancel_at
        self._started_under_shield = weakref.WeakSet[AnyTask]()
        self.awaits = 0
        self.cancelled_task: str | None = None
        """Which task was cancelled, and at which line."""

    def coroutine_created(self, coroutine: AnyTask) -> None:
        parent = asyncio.current_task(coroutine.get_loop())
        if parent and self._is_protected(parent):
            self._started_under_shield.add(coroutine)

    def coroutine_stepped(self, coroutine: AnyTask) -> None:
        loop = cast(VirtualLoop, coroutine.get_loop())
        if loop.is_shutting_down or coroutine.done() or coroutine.cancelling():
            return
        if self._is_protected(coroutine):
            return
        self.awaits += 1
        if self.awaits == self._cancel_at:
            sites = loop.runtime.sites
            site = sites.table[sites.awaiting(coroutine.get_coro())]
            owner = owner_of(coroutine)
            through = "" if owner is coroutine else f", by way of {loop.strand(owner).name!r}"
            self.cancelled_task = printable(
                f"{loop.strand(coroutine).name!r} at {site.brief}{through}  {site.text}"
            )
            owner.cancel()

    def _is_protected(self, task: AnyTask) -> bool:
        return task in self._started_under_shield or is_shielded(task)
