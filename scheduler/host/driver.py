"""Drivers: the three ways in which a program's main thread can be hosted.

`Driver` itself hosts a blocking program, which has no event loop. `loop.py` has the driver for
npuloop's own loop, and `foreign.py` the driver for a loop that someone else runs.
"""

from collections.abc import Callable, Iterator, Sequence

from ...device.errors import NpuError
from ..core.clock import Action
from ..core.task import Task
from .strand import Strand

Waiter = tuple[str, str, int]
"""A row of a deadlock report: who waits, for what, and at which site."""


class Driver:
    has_loop = False
    """Whether other tasks of the host could run while one of them waits."""
    follows_real_time = False
    """Whether the host's sleeps and timeouts are real. The clock then waits for no thread."""

    def running_strand(self) -> Strand | None:
        """Return the strand of the running task, if only the driver knows it."""
        return None

    def before_call(self) -> None:
        """The main thread is about to make a host call."""

    def after_blocking(self) -> None:
        """The main thread has been blocked while simulated time passed."""

    def notify_activity(self) -> None:
        """A thread has made a call, so the devices may have new work."""

    def keep_clock_moving(self) -> None:
        """A thread is blocked until simulated time passes."""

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


NO_LOOP = Driver()
