"""The tasks and futures of npuloop's loop. Whoever sees one done is ordered after its end."""

import asyncio
import sys
from asyncio import Future, Task
from typing import TYPE_CHECKING, Any

from ..core.vector_clock import VectorClock
from ..host.handovers import Stamp, stamp_of, take_over
from ..host.strand import Strand, Wake
from ..host.thread import calling_thread
from .asyncio_internals import task_group_of

if TYPE_CHECKING:
    _Base = Future[Any]
else:
    _Base = object


class _TracksItsEnd(_Base):
    """An await that suspends gets its order from the wake-up. These methods cover the rest."""

    stamp: Stamp | None = None

    def done(self) -> bool:
        self._see_end()
        return super().done()

    def result(self) -> Any:
        self._see_end()
        return super().result()

    def exception(self) -> BaseException | None:
        self._see_end()
        return super().exception()

    def _see_end(self, is_wait: bool = False) -> None:
        thread = calling_thread() if self.stamp else None
        if thread and thread.runtime is getattr(self.get_loop(), "runtime", None):
            take_over(thread, self.stamp, is_wait)


class TrackedFuture(_TracksItsEnd, Future[Any]):
    def set_result(self, result: Any, /) -> None:
        super().set_result(result)
        self._leave_stamp()

    def set_exception(self, exception: Any, /) -> None:
        super().set_exception(exception)
        self._leave_stamp()

    def __await__(self) -> Any:
        self._see_end(is_wait=True)
        return super().__await__()

    def _leave_stamp(self) -> None:
        if thread := calling_thread():
            self.stamp = stamp_of(thread)


TrackedFuture.__name__ = "Future"  # The repr of a future shows this.


class TrackedTask(_TracksItsEnd, Task[Any]):
    """It is hashed by its number, since task groups and `asyncio.wait` walk over sets of tasks."""

    def __init__(self, number: int, inherited: VectorClock, coroutine: Any, **options: Any) -> None:
        self._number = number
        self.inherited = inherited
        """The vector clock of the task's creator."""
        self.listeners: list[Strand] = []
        """The strands that wait for the task's end. The trace needs all that each waited for."""
        self.group: object = None
        """The task group that started the task."""
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number

    def __await__(self) -> Any:
        self._join()
        return super().__await__()

    def add_done_callback(self, callback: Any, /, **options: Any) -> None:
        self._join()
        if thread := calling_thread():
            self.listeners.append(thread.strand)
        self.group = self.group or task_group_of(sys._getframe(1))
        super().add_done_callback(callback, **options)

    def _join(self) -> None:
        """An await of a task that has ended does not suspend, but in a what-if it may have to."""
        if not (self.stamp and (thread := calling_thread())):
            return
        self._see_end()
        runtime = thread.runtime
        if runtime.recorder.on and self.stamp.after and asyncio.current_task(self.get_loop()):
            now = runtime.clock.now
            wake = Wake("task", self.stamp.after, now, now)
            runtime.record_span("join", "await", runtime.sites.caller(2), now, wake)
