"""Decides when meetings end, and how far each rank's clock may go. It does no I/O.

A rank's *floor* is the earliest time at which it could still arrive at a meeting. A meeting cannot
end before the floors of its missing ranks, plus its duration. A rank's *horizon* is the earliest
such end among its meetings, and a waiting rank is answered once it has work to do before that.
"""

import math
from collections.abc import Sequence

from ..comm.links import Links
from .meetings import Meeting, RankState
from .messages import Answer, Arrival, Ask, End, JobFailure, Leave, Post, Reached, Stuck
from .stalls import failure_of

_LEAST_STEP_NS = 100_000
_STEPS_IN_A_WAIT = 16
"""A rank that waits for a meeting with no end in sight moves on in steps of this share of its wait.
If the meeting does end after all, it may do so late by one such step."""

Floors = dict[int, float]


class Coordinator:
    def __init__(self, ranks: Sequence[int], watchdog_s: float) -> None:
        self._ranks = {rank: RankState() for rank in ranks}
        self._watchdog_s = watchdog_s
        self._meetings: dict[str, Meeting] = {}
        self._links = Links()
        self._posts: dict[str, Post] = {}
        self._failure: JobFailure | None = None
        self._stalled_since_s: float | None = None

    def receive(self, rank: int, message: Arrival | Reached | Post | Ask | Stuck | Leave) -> None:
        state = self._ranks[rank]
        if isinstance(message, Stuck):
            state.stuck = message if state.is_waiting else None
        elif isinstance(message, Leave):
            state.left = state.left or message.reason
            state.is_waiting = False
            state.ask = None
        else:
            state.ns = message.ns
            state.ask = message if isinstance(message, Ask) else None
            state.is_waiting = state.ask is not None
            state.stuck = None
            if not state.ask or state.ask.next_ns is not None:
                self._stalled_since_s = None
            if isinstance(message, Arrival):
                self._arrive(rank, message)
            elif isinstance(message, Post):
                self._post(message)

    def answers(self, now_s: float) -> dict[int, Answer]:
        """Return an answer for each waiting rank that can go on. `now_s` is the real time."""
        waiting = {rank: state for rank, state in self._ranks.items() if state.is_waiting}
        answers = self._by_floors(waiting, counts_idle=True)
        if not answers and all(state.ask or state.left for state in self._ranks.values()):
            answers = self._by_floors(waiting, counts_idle=False) or self._in_a_stall(
                waiting, now_s
            )
        for rank, state in waiting.items():
            if self._failure:
                answers[rank] = Answer([], state.ns, self._failure)
            elif rank in answers:
                state.go_on(answers[rank].horizon_ns)
            elif state.is_idle:
                answers[rank] = Answer([], state.ns)
            state.is_waiting = rank not in answers
        return answers

    def _arrive(self, rank: int, arrival: Arrival) -> None:
        venue = arrival.venue
        if venue.is_key and (post := self._posts.get(venue.key)):
            self._ranks[rank].ends.append(_end_of_wait(arrival, post))
            return
        name = f"{venue.key} for {rank}" if venue.is_key else venue.key
        meeting = self._meetings[name] = self._meetings.get(name) or Meeting(venue)
        meeting.add(rank, arrival)
        self._ranks[rank].meetings[meeting] = None

    def _post(self, post: Post) -> None:
        self._posts[post.key] = post
        for rank, state in self._ranks.items():
            if meeting := self._meetings.pop(f"{post.key} for {rank}", None):
                del state.meetings[meeting]
                state.ends.append(_end_of_wait(meeting.arrivals[rank], post))

    def _by_floors(self, waiting: dict[int, RankState], counts_idle: bool) -> dict[int, Answer]:
        """An idle host may wake at any moment, so it counts until nothing else can happen."""
        floors = self._floors(counts_idle)
        while self._end_a_meeting(floors):
            floors = self._floors(counts_idle)
        answers = {}
        for rank, state in waiting.items():
            ends = (self._earliest_end(meeting, floors) for meeting in state.meetings)
            if (horizon_ns := min(ends, default=math.inf)) > state.next_ns:
                limit_ns = _one_step_after(state) if math.isinf(horizon_ns) else horizon_ns
                answers[rank] = Answer(state.ends, int(limit_ns))
        return answers

    def _floors(self, counts_idle: bool) -> Floors:
        """The end of a meeting may give a rank work sooner than it has any by itself."""
        floors: Floors = {
            rank: state.ns if counts_idle and state.is_idle else state.next_ns
            for rank, state in self._ranks.items()
        }
        has_changed = True
        while has_changed:
            has_changed = False
            for meeting in self._meetings.values():
                end_ns = self._earliest_end(meeting, floors)
                for rank in meeting.arrivals:
                    if end_ns < floors[rank] and self._ranks[rank].ask:
                        floors[rank] = end_ns
                        has_changed = True
        return floors

    def _earliest_end(self, meeting: Meeting, floors: Floors) -> float:
        if meeting.venue.ranks:
            return meeting.earliest_start(floors) + meeting.duration_ns
        posters = (floor for rank, floor in floors.items() if rank not in meeting.arrivals)
        return max(meeting.ready_ns, min(posters, default=math.inf)) + meeting.duration_ns

    def _end_a_meeting(self, floors: Floors) -> bool:
        for name, meeting in self._meetings.items():
            if meeting.is_complete and not meeting.disagreement and self._is_next(meeting, floors):
                del self._meetings[name]
                claims = [(rank, each.links) for rank, each in meeting.arrivals.items()]
                start_ns = self._links.reserve(claims, meeting.ready_ns, meeting.duration_ns)
                for rank, end in meeting.ends(start_ns).items():
                    if meeting in (state := self._ranks[rank]).meetings:
                        del state.meetings[meeting]
                        state.ends.append(end)
                return True
        return False

    def _is_next(self, meeting: Meeting, floors: Floors) -> bool:
        """Return whether no other meeting could still take one of this one's links before it."""
        if not meeting.holds_links:
            return True
        turn = meeting.ready_ns, meeting.venue.key
        return all(floors[rank] > meeting.ready_ns for rank in meeting.arrivals) and all(
            turn <= (other.earliest_start(floors), other.venue.key)
            for rank in meeting.arrivals
            for other in self._ranks[rank].meetings
            if other.arrivals[rank].links
        )

    def _in_a_stall(self, waiting: dict[int, RankState], now_s: float) -> dict[int, Answer]:
        """No rank can go on by the rules of time."""
        states = [state for state in self._ranks.values() if not state.left]
        if self._stalled_since_s is None:
            self._stalled_since_s = now_s
        is_patient = now_s - self._stalled_since_s < self._watchdog_s
        has_idle = any(state.is_idle for state in states)
        if not (has_idle and is_patient) and (answers := self._call_off_a_soft_meeting(waiting)):
            return answers
        if not all(state.stuck or state.is_idle for state in states):
            return {}
        hopeful = {
            rank: each for rank, each in waiting.items() if each.stuck and each.stuck.may_wake
        }
        if has_idle or (hopeful and is_patient):
            return {rank: Answer([], state.ns + _LEAST_STEP_NS) for rank, state in hopeful.items()}
        if waiting:
            self._failure = self._failure or failure_of(self._ranks, self._meetings.values())
        return {}

    def _call_off_a_soft_meeting(self, waiting: dict[int, RankState]) -> dict[int, Answer]:
        for rank, state in waiting.items():
            for meeting in state.meetings:
                if meeting.venue.is_soft:
                    del state.meetings[meeting]
                    if meeting.venue.is_key:
                        del self._meetings[f"{meeting.venue.key} for {rank}"]
                    return {rank: Answer([End(meeting.venue.key, state.ns)], state.ns + 1)}
        return {}


def _end_of_wait(arrival: Arrival, post: Post) -> End:
    end_ns = max(arrival.ns, post.ns) + arrival.duration_ns
    return End(post.key, end_ns, arrival.duration_ns, (post.span,))


def _one_step_after(state: RankState) -> float:
    since_ns = min((each.ready_ns for each in state.meetings), default=state.next_ns)
    return state.next_ns + max((state.next_ns - since_ns) // _STEPS_IN_A_WAIT, _LEAST_STEP_NS)
