"""Meetings of the ranks' hosts, as in gloo or the store. They join the ranks' clocks.

They take no time to speak of, since nothing is known of the hosts' own network.
"""

from ..check.checker import Checker
from ..comm.values import Call
from ..core.clock import Action
from ..host.strand import Wake
from ..host.thread import Wait
from .messages import Arrival, End, Post, Reached, Venue
from .rank import Rank

_DURATION_NS = 1000


class HostMeeting:
    """Making one says that this rank has arrived."""

    def __init__(self, rank: Rank, venue: Venue, name: str, signature: str) -> None:
        self._rank = rank
        self._name = name
        self.end: End | None = None
        self._listeners: list[Action] = []
        runtime = rank.runtime
        with runtime.lock:
            rank.expect_member(name)
            call = runtime.call(name, 0)
            known = rank.exported(call.strand.process.actor.vector_clock)
            arrival = Arrival(
                venue, Call("barrier", signature), runtime.clock.now, _DURATION_NS,
                rank.span_number(call.id), "the host", runtime.sites.table[call.site], 0, known,
            )  # fmt: skip
            rank.arrive(arrival, self._on_end)

    def wait(self) -> End:
        """Block the calling thread until every rank has arrived."""
        runtime = self._rank.runtime
        with runtime.lock:
            call = runtime.call(self._name, 0)
            wait = Wait(self._name, call.site)
            self._rank.host_meeting_sites.append(call.site)
            runtime.block_until(lambda: self.end, wait, self._listeners.append)
            self._rank.host_meeting_sites.remove(call.site)
            assert self.end
            self._rank.send(Reached(runtime.clock.now))
            wake = Wake("task", self.end.after, call.start_ns, runtime.clock.now)
            runtime.record_span(self._name, "blocked", call.site, call.start_ns, wake)
            if checker := runtime.slots.get(Checker):
                checker.host_heard(self._rank.imported(self.end.vector_clock))
        return self.end

    def _on_end(self, end: End) -> None:
        self.end = end
        while self._listeners:
            self._listeners.pop()()


def post_key(rank: Rank, key: str) -> None:
    """Say that this rank is about to set a key of the store."""
    runtime = rank.runtime
    with runtime.lock:
        call = runtime.call("store.set", 0)
        rank.send(Post(f"the key {key!r}", runtime.clock.now, rank.span_number(call.id)))


def await_key(rank: Rank, key: str, exists: bool) -> None:
    """Block until some rank has set a key of the store, or until none can any more."""
    title = f"the key {key!r}"
    venue = Venue(title, title, (rank.number,) if exists else (), is_soft=True, is_key=True)
    HostMeeting(rank, venue, "store.wait", "").wait()
