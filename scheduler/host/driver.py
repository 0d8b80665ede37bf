"""Drivers: the three ways in which a thread can be hosted.

`Driver` itself hosts a thread that has no event loop. `loops/virtual.py` has the driver for
npuloop's own loop, and `loops/foreign.py` the driver for a loop that someone else runs.
"""

from collections.abc import Callable, Iterator, Sequence

from ...device.errors import NpuError
from ..core.clock import Action
from ..core.task import Task
from .strand import Strand, Wake

Waiter = tuple[str, str, int]
"""A row of a deadlock report: who waits, for what, and at which site."""


class Driver:
    has_loop = False
    """Whether other tasks of the thread could run while one of them waits."""
    cause: Wake | None = None
    """While the loop runs a plain callback: why that callback became ready."""

    def running_strand(self) -> Strand | None:
        """Return the strand of the running task, if only the driver knows it."""
        return None

    def bind_callback(self, function: Action) -> Action:
        """Prepare a stream callback, which any thread may come to call."""
        return function

    async def wait(
        self, call: str, tasks: Sequence[Task], when_done: Callable[[Action], None]
    ) -> None:
        """Suspend the running task until `when_done` reports that `tasks` are done."""
        raise NpuError(
            f"{call}: this loop does not drive the simulation; "
            "run it with sim.run(main), or enter it here with `async with sim:`"
        )

    def most_delayed(self, since_ns: int) -> tuple[str, int]:
        """Return the other task that has been ready for longest since `since_ns`, and how long."""
        return "", 0

    def waiting_tasks(self) -> Iterator[Waiter]:
        """Describe the suspended tasks, for a deadlock report."""
        return iter(())


class IdleLoop:
    """What the thread that moves the clock needs to know of a loop that has nothing to run."""

    def fileno(self) -> int | None:
        """Return a file that becomes readable when the loop has real input, if there is one."""
        raise NotImplementedError

    def has_input(self) -> bool:
        """Return whether a file of the loop is ready, or a signal has arrived."""
        raise NotImplementedError

    def notify(self) -> None:
        """Make the loop take another turn."""
        raise NotImplementedError

    def expects_answer(self) -> bool:
        """Return whether something outside the simulation may answer the loop at any moment."""
        raise NotImplementedError

    def is_listening(self) -> bool:
        """Return whether the loop has a socket that anyone could connect or send to."""
        raise NotImplementedError

    def has_timeout(self) -> bool:
        """Return whether a timer other than a sleep is pending."""
        raise NotImplementedError

    def has_stuck_task(self, since_ns: int) -> bool:
        """Return whether a task has waited since `since_ns` for neither a timer nor a live task."""
        raise NotImplementedError


NO_LOOP = Driver()
