"""A simulation's membership of a job. It holds the clock back until it knows when meetings end."""

import contextlib
import functools
import itertools
import multiprocessing.util
from collections.abc import Callable

from ...device.errors import DeadlockError, NpuError
from ..core.clock import Action
from ..core.task import COLLECTIVE
from ..core.vector_clock import VectorClock
from ..host.deadlock import blocked_hosts
from ..host.runtime import Runtime
from ..host.thread import Wait
from .channels import Channel
from .messages import Arrival, Ask, End, FromRank, Job, JobFailure, Leave, Row, Stuck

_PAUSE_S = 0.05
"""A rank that has waited this long saves its work so far, because it may be about to be killed."""
_RANK_BITS = 20
_INDEX_BITS = 24

# In their instant, the question comes first and then the ends, before all that a fuzzer shuffles.
_QUESTIONS = -(2 << 60)
_ENDS = -(1 << 60)


def as_foreign_span(rank: int, id: int) -> int:
    """Return the negative number that names a span of some rank until the traces are merged."""
    return -(id << _RANK_BITS | rank)


def foreign_span(number: int) -> tuple[int, int]:
    """Return the rank and the id of the span that a negative entry of `Span.after` names."""
    id, rank = divmod(-number, 1 << _RANK_BITS)
    return rank, id


class Rank:
    """The caller of each method holds the runtime's lock."""

    def __init__(self, runtime: Runtime, job: Job, number: int, channel: Channel) -> None:
        self.runtime = runtime
        self.job = job
        self.number = number
        self.channel = channel
        self.failure: JobFailure | None = None
        self.has_left = False
        self.on_pause: Action = tuple
        """Runs when the rank has been waiting for a while, and when the job has failed."""
        self.horizon_ns = 0
        self.host_meeting_sites: list[int] = []
        """The lines at which threads are waiting for a meeting on the host."""
        self._awaited: dict[str, tuple[int, Callable[[End], None]]] = {}
        """For each meeting whose end is not known: its place among the ends of one instant, and
        whom to tell."""
        self._numbers = itertools.count()
        self._arrivals = itertools.count()
        self._first_key = (2 * number + 3) << _INDEX_BITS
        """Other ranks know this rank's actors by their indexes plus this."""
        multiprocessing.util.register_after_fork(self, Rank._disown)

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def span_number(self, id: int) -> int:
        return as_foreign_span(self.number, id)

    def exported(self, vector_clock: VectorClock) -> VectorClock:
        """Order can leave a rank and come back through others, so actors have job-wide keys too."""
        return {
            index if index >> _INDEX_BITS else self._first_key + index: id
            for index, id in vector_clock.items()
            if index >= 0
        }

    def imported(self, vector_clock: VectorClock) -> VectorClock:
        first, own = self._first_key, self._first_key >> _INDEX_BITS
        return {
            key - first if key >> _INDEX_BITS == own else key: id
            for key, id in vector_clock.items()
        }

    def expect_member(self, call: str) -> None:
        if self.failure:
            raise error_of(self.failure)
        if self.has_left:
            raise NpuError(f"{call}: this rank has left its job")

    def arrive(self, arrival: Arrival, on_end: Callable[[End], None]) -> None:
        """Join a meeting. The clock calls `on_end` when the meeting ends."""
        if self.failure or self.has_left:
            return
        end_ns = arrival.ns + arrival.duration_ns
        if not self._awaited or end_ns < self.horizon_ns:
            self._set_horizon(end_ns)
        self._awaited[arrival.venue.key] = next(self._arrivals), on_end
        self.send(arrival)

    def send(self, message: FromRank) -> None:
        with contextlib.suppress(OSError):  # The next question finds that the coordinator is gone.
            self.channel.send(message)

    def leave(self, reason: str) -> None:
        if not self.has_left:
            self.has_left = True
            self._awaited.clear()
            self.send(Leave(reason))

    def ask(self, is_idle: bool = False) -> None:
        """Learn of the meetings that have ended, and get a new horizon."""
        clock = self.runtime.clock
        times = [clock.next_ns, None if is_idle else self.runtime.baton.next_host_ns()]
        next_ns = min((ns for ns in times if ns is not None), default=None)
        try:
            self.channel.send(Ask(clock.now, next_ns, is_idle))
            if not (is_idle or self.channel.has_answer(_PAUSE_S)):
                self.on_pause()
                if next_ns is None:
                    self.channel.send(self._describe_waits())
            answer = self.channel.receive()
            failure = answer.failure
        except (OSError, EOFError):
            failure = JobFailure("the job's coordinator has died", False, True)
        if failure:
            if not is_idle:
                self._fail(failure)
            return
        for end in answer.ends:
            if awaited := self._awaited.pop(end.key, None):
                place, on_end = awaited
                action = functools.partial(on_end, end)
                clock.at_place(max(end.ns, clock.now), _ENDS + place, action)
        if self._awaited and answer.horizon_ns > clock.now:
            self._set_horizon(answer.horizon_ns)

    def _set_horizon(self, ns: int) -> None:
        self.horizon_ns = ns
        self.runtime.clock.at_place(ns, _QUESTIONS + next(self._numbers), self._at_horizon)

    def _at_horizon(self) -> None:
        while self._awaited and self.runtime.clock.now >= self.horizon_ns:
            self.ask()

    def _describe_waits(self) -> Stuck:
        """The coordinator describes the meetings, since it knows who is missing."""
        runtime = self.runtime
        hosts = list(blocked_hosts(runtime))
        is_ending = not hosts
        waiters = [each for each in hosts if each[2] not in self.host_meeting_sites]
        for worker in runtime.workers:
            if worker.pending and worker.pending[0].kind is not COLLECTIVE:
                waiters.append((f"stream {worker.name!r}", *worker.describe_wait()))
        sites = runtime.sites.table
        rows: list[Row] = [(f"{who} {what}", sites[site]) for who, what, site in waiters]
        if is_ending:
            rows.append(("its program has ended", sites[0]))
        return Stuck(rows, runtime.baton.real_time.may_wake_the_program(), is_ending)

    def _fail(self, failure: JobFailure) -> None:
        self.failure = failure
        self._awaited.clear()
        self.on_pause()
        baton = self.runtime.baton
        if not (baton.holder.is_parked and baton.waiting):
            raise error_of(failure)
        baton.interrupt(error_of(failure))

    def _disown(self) -> None:
        """A forked child is no rank, and must not keep the connection of one open."""
        self.has_left = True
        self._awaited.clear()
        self.on_pause = tuple
        self.channel.close()

    def finish_collectives(self, call: str, site: int) -> None:
        """Block until this rank's queued collectives have ended."""
        runtime = self.runtime
        for worker in list(runtime.workers):
            queued = (task for task in reversed(worker.pending) if task.kind is COLLECTIVE)
            if not self.failure and (last := next(queued, None)):
                runtime.block_until(lambda: last.done, Wait(call, site), last.when_done)


def error_of(failure: JobFailure) -> NpuError:
    return (DeadlockError if failure.is_deadlock else NpuError)(failure.text)
