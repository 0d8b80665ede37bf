"""The simulated clock: integer nanoseconds, a heap of due actions, and the coroutines it steps."""

import itertools
from collections.abc import Callable, Generator
from heapq import heappop, heappush
from typing import NoReturn, TypeVar

Action = Callable[[], object]
Suspension = int | Callable[[Action], object]
"""What a coroutine yields to the clock: a delay in nanoseconds, or a function. The clock calls
the function with the action that resumes the coroutine."""

_Result = TypeVar("_Result")
Steps = Generator[Suspension, None, _Result]
"""A coroutine of the clock. It is a plain generator, because `await` would be slower."""

PHASE = 1 << 100
"""One instant has phases: all of phase 0 runs before `PHASE`, then `2 * PHASE`, and so on."""
END_OF_INSTANT = PHASE
"""The phase after every task has done what it can do in the instant."""


def forever() -> Steps[NoReturn]:
    """Suspend the calling coroutine, and never resume it."""
    while True:
        yield _never


def _never(resume: Action) -> None:
    pass


class Clock:
    """Runs actions by time, then by phase, then in the order in which they were scheduled.

    A fuzzer can replace that last order through `tie_breaker`. The clock steps the devices'
    coroutines itself, which costs an eighth of what asyncio tasks would.
    """

    __slots__ = ("_due", "_order", "now", "target_ns")

    def __init__(self, tie_breaker: Callable[[], int] | None = None) -> None:
        self.now = 0
        self.target_ns = -1
        """The time at which the latest `advance` stops."""
        self._due: list[tuple[int, int, Action]] = []
        self._order = tie_breaker or itertools.count().__next__

    @property
    def next_ns(self) -> int | None:
        """The time of the next action, or None if no action is scheduled."""
        return self._due[0][0] if self._due else None

    def at(self, ns: int, action: Action, phase: int = 0) -> None:
        heappush(self._due, (ns, phase + self._order(), action))

    def at_place(self, ns: int, place: int, action: Action) -> None:
        """Like `at`, but before all else in the instant. `place` is negative and unique."""
        heappush(self._due, (ns, place, action))

    def soon(self, action: Action, phase: int = 0) -> None:
        """Run `action` later in the present instant."""
        heappush(self._due, (self.now, phase + self._order(), action))

    def advance(self, ns: int) -> None:
        """Run every action that is due up to the time `ns`, and stop at that time."""
        due = self._due
        self.target_ns = ns
        while due and due[0][0] <= ns:
            self.now, _, action = heappop(due)
            action()
        self.now = ns

    def step(self) -> bool:
        """Run the next instant at which something happens. Return whether there was one."""
        if not self._due:
            return False
        self.advance(self._due[0][0])
        return True

    def run_while(self, waiting: Action) -> None:
        """Run instant after instant, for as long as `waiting()` is true at the end of each."""
        due = self._due
        while due and (due[0][0] == self.now or waiting()):
            self.now, _, action = heappop(due)
            action()

    def start(self, coroutine: Steps[None], phase: int = 0) -> Action:
        """Start a coroutine that never returns, and return the action that stops it.

        The coroutine's delays end in `phase`.
        """
        send: Callable[[None], Suspension] = coroutine.send
        due, order = self._due, self._order

        def resume() -> None:
            until = send(None)
            if isinstance(until, int):
                heappush(due, (self.now + until, phase + order(), resume))
            else:
                until(resume)

        def stop() -> None:
            nonlocal send
            send = lambda _: _never  # noqa: E731 (a `resume` that is still due must do nothing)
            coroutine.close()

        resume()
        return stop
