"""Which host task gets the event loop next, when a trace is scheduled again."""

from collections import deque
from collections.abc import Iterator

from ....scheduler.core.clock import Action
from ....scheduler.trace.model import Span

_Waiter = tuple[int, Action]
"""A waiting host task: the turns that it must still let pass, and the action that resumes it."""


class Turns:
    """A model of one event loop, which runs one host task at a time.

    As in asyncio, a turn runs the tasks that were ready at its start, then the timers that are due.
    """

    def __init__(self) -> None:
        self.is_free = True
        self._left_in_turn = 0
        self._ready = deque[_Waiter]()
        self._timers: list[_Waiter] = []
        self._undelivered: list[_Waiter] = []
        """Tasks that await device work which had already ended, and have not been told yet."""

    def ask(self, span: Span, resume: Action, waited: bool) -> None:
        """Queue a host task for the loop. `waited` says whether its wait took any time."""
        if span.cause == "timer":
            self._timers.append((span.turns, resume))
        elif span.cause == "device" and not waited:
            self._undelivered.append((span.turns, resume))
        else:
            self._ready.append((span.turns, resume))

    def deliver_completions(self) -> None:
        """Wake the tasks that await device work which had already ended.

        Such a task learns of the completion only when the clock next runs.
        """
        self._ready += self._undelivered
        self._undelivered.clear()

    def grant(self) -> None:
        """Resume the next host task, if the loop is free."""
        while self.is_free and (self._ready or self._timers or self._undelivered):
            if not self._left_in_turn:
                self.deliver_completions()
                self._ready += self._timers
                self._timers = []
                self._left_in_turn = len(self._ready)
            self._left_in_turn -= 1
            turns, resume = self._ready.popleft()
            if turns > 0:
                self._ready.append((turns - 1, resume))
            else:
                self.is_free = False
                resume()


class RecordedTurns(Turns):
    """An event loop that resumes host tasks in the recorded order, given as the ids of spans."""

    def __init__(self, ids: Iterator[int]) -> None:
        super().__init__()
        self._ids = ids
        self._next = next(ids, None)
        self._waiting: dict[int | None, Action] = {}

    def ask(self, span: Span, resume: Action, waited: bool) -> None:
        self._waiting[span.id] = resume

    def grant(self) -> None:
        if self.is_free and (resume := self._waiting.pop(self._next, None)):
            self.is_free = False
            self._next = next(self._ids, None)
            resume()
