"""The one clock: integer nanoseconds, a heap of what is due, and the coroutines it steps."""

import itertools
import types
from collections.abc import Callable, Generator
from heapq import heappop, heappush
from typing import TypeVar

Action = Callable[[], object]
Suspension = int | Callable[[Action], object]
"""A delay in nanoseconds, or a function that is handed the action that resumes the coroutine."""

_Result = TypeVar("_Result")
Steps = Generator[Suspension, None, _Result]

_LAST = 1 << 100


@types.coroutine
def suspend(until: Suspension) -> Generator[Suspension, None, None]:
    yield until


async def forever() -> None:
    await suspend(_never)


def _never(resume: Action) -> None:
    pass


class Clock:
    """Actions run by time, then in the order they were scheduled, unless `tie` ranks them.

    The clock steps device coroutines itself, at an eighth of what asyncio tasks would cost.
    """

    __slots__ = ("_due", "_order", "now")

    def __init__(self, tie: Callable[[], int] | None = None) -> None:
        self.now = 0
        self._due: list[tuple[int, int, Action]] = []
        self._order = tie or itertools.count().__next__

    @property
    def next_ns(self) -> int | None:
        return self._due[0][0] if self._due else None

    def at(self, ns: int, action: Action) -> None:
        heappush(self._due, (ns, self._order(), action))

    def soon(self, action: Action) -> None:
        self.at(self.now, action)

    def last(self, action: Action) -> None:
        """Run `action` at this instant, after everything else that happens in it."""
        heappush(self._due, (self.now, _LAST + self._order(), action))

    def advance(self, ns: int) -> None:
        due = self._due
        while due and due[0][0] <= ns:
            self.now, _, action = heappop(due)
            action()
        self.now = ns

    def step(self) -> bool:
        """Move to the next instant at which something happens, if there is one."""
        if not self._due:
            return False
        self.advance(self._due[0][0])
        return True

    def run_while(self, waiting: Action) -> None:
        """Take instant after instant, while `waiting` holds at the end of each."""
        due = self._due
        while due and (due[0][0] == self.now or waiting()):
            self.now, _, action = heappop(due)
            action()

    def start(self, coroutine: Steps[None]) -> Action:
        """Step a coroutine that never returns. Gives what stops it."""
        send: Callable[[None], Suspension]
        send, due, order = coroutine.send, self._due, self._order

        def resume() -> None:
            until = send(None)
            if isinstance(until, int):
                heappush(due, (self.now + until, order(), resume))
            else:
                until(resume)

        def stop() -> None:
            nonlocal send
            send = lambda _: _never  # noqa: E731 (so that what is still due resumes nothing)
            coroutine.close()

        resume()
        return stop
