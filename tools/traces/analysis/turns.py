"""Which host task gets the event loop next, when a trace is scheduled again."""

from collections import deque
from collections.abc import Iterator

from ....scheduler.core.clock import Action
from ....scheduler.trace.model import Span

_Waiter = tuple[int, Action]
"""The turns that it has yet to take, and what resumes it."""


class Turns:
    """As in asyncio, a turn runs what was ready at its start, then the timers that were due."""

    def __init__(self) -> None:
        self.is_free, self._left = True, 0
        self._ready, self._timers, self._unheard = (
            deque[_Waiter](),
            list[_Waiter](),
            list[_Waiter](),
        )

    def ask(self, span: Span, resume: Action, waited: bool) -> None:
        if span.cause == "timer":
            self._timers.append((span.turns, resume))
        elif span.cause == "device" and not waited:
            self._unheard.append((span.turns, resume))
        else:
            self._ready.append((span.turns, resume))

    def hear(self) -> None:
        """Word of work that had already ended comes only when the clock next runs."""
        self._ready += self._unheard
        self._unheard.clear()

    def grant(self) -> None:
        while self.is_free and (self._ready or self._timers or self._unheard):
            if not self._left:
                self.hear()
                self._ready += self._timers
                self._left, self._timers = len(self._ready), []
            self._left -= 1
            turns, resume = self._ready.popleft()
            if turns > 0:
                self._ready.append((turns - 1, resume))
            else:
                self.is_free = False
                resume()


class RecordedTurns(Turns):
    def __init__(self, ids: Iterator[int]) -> None:
        super().__init__()
        self._ids, self._next, self._waiting = ids, next(ids, None), dict[int | None, Action]()

    def ask(self, span: Span, resume: Action, waited: bool) -> None:
        self._waiting[span.id] = resume

    def grant(self) -> None:
        if self.is_free and (resume := self._waiting.pop(self._next, None)):
            self.is_free, self._next = False, next(self._ids, None)
            resume()
