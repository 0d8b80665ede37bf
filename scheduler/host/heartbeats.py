"""Finds the deadlock that a heartbeat hides by keeping the clock going."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .baton import Baton
    from .runtime import Runtime

_DEADLOCK_TIMERS = 1_000_000
_TIMERS_IN_A_ROUND = 10_000
_SERVER_NOTICE = (
    "npuloop: only timers are running, and a socket is listening. Simulated time skips ahead, so "
    "clients from outside will time out. To serve them, use `npuloop run --paced`."
)


class Heartbeats:
    """Counts the timers of a quiet stretch: one in which the devices get and do no work."""

    def __init__(self, runtime: "Runtime", baton: "Baton") -> None:
        self._runtime = runtime
        self._baton = baton
        self._in_round = 0
        self._quiet_timers = 0
        self._quiet_since_ns = 0
        self._last_task_id = 0
        self._has_given_notice = False

    def add(self, turns: int) -> None:
        """The turns of a `sleep(0)` poll count as timers too."""
        self._in_round += turns

    def count(self) -> None:
        """A thread that is in `baton.waiting` waits for a timer."""
        self._in_round += 1
        if self._in_round >= _TIMERS_IN_A_ROUND:
            self._end_round()

    def _end_round(self) -> None:
        runtime, real_time = self._runtime, self._baton.real_time
        self._quiet_timers += self._in_round
        self._in_round = 0
        task_id = max((worker.last.id for worker in runtime.workers if worker.last), default=0)
        is_quiet = task_id == self._last_task_id and runtime.clock.next_ns is None
        self._last_task_id = task_id
        if is_quiet and real_time.listeners and not real_time.is_paced:
            self._give_notice()
        if is_quiet and not (real_time.listeners or real_time.away):
            if self._quiet_timers < _DEADLOCK_TIMERS:
                return
            if self._is_anyone_stuck():
                headline = f"for {_DEADLOCK_TIMERS:,} timers, only heartbeats have run"
                self._baton.report_deadlock(headline)
        self._quiet_timers = 0
        self._quiet_since_ns = runtime.clock.now

    def _is_anyone_stuck(self) -> bool:
        since_ns = self._quiet_since_ns
        return any(
            wait.loop.has_stuck_task(since_ns)
            if wait.loop
            else wait.until_ns is None and wait.start_ns <= since_ns
            for wait in list(self._baton.waiting.values())
        )

    def _give_notice(self) -> None:
        loops = self._baton.real_time.listeners
        if self._has_given_notice or any(loop.expects_answer() for loop in loops):
            return
        if any(loop.is_listening() for loop in loops):
            self._has_given_notice = True
            print(_SERVER_NOTICE, file=sys.stderr)
