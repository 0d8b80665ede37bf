"""Hand-overs: the orders that strands set up among themselves through queues, locks and the like.

The giver leaves a stamp on the object, and the taker picks it up. The stamp carries the giver's
vector clock for the checker, and its latest span for the trace.
"""

from collections import deque
from collections.abc import Hashable

from msgspec import Struct

from ..core.vector_clock import VectorClock, join
from .strand import Strand, Wake
from .thread import HostThread


class Stamp(Struct, frozen=True):
    vector_clock: VectorClock
    after: tuple[int, ...]
    """The id of the giver's latest span, if it has one."""
    ns: int
    giver: Strand | None


class Channel:
    """The stamps on one object."""

    __slots__ = ("_queued", "latest")

    def __init__(self) -> None:
        self.latest: Stamp | None = None
        """The latest stamp, with a vector clock that covers all the earlier ones too."""
        self._queued: dict[Hashable, deque[Stamp]] = {}

    def add(self, stamp: Stamp) -> None:
        if self.latest and self.latest.vector_clock is not stamp.vector_clock:
            joined = join(self.latest.vector_clock, stamp.vector_clock)
            stamp = Stamp(joined, stamp.after, stamp.ns, stamp.giver)
        self.latest = stamp

    def push(self, key: Hashable, stamp: Stamp) -> None:
        """Leave a stamp for whoever takes one particular item or permit."""
        self._queued.setdefault(key, deque()).append(stamp)

    def pop(self, key: Hashable, keep: int = 0, newest: bool = False) -> Stamp | None:
        """Take a stamp that was pushed for `key`, unless no more than `keep` are left."""
        stamps = self._queued.get(key)
        if not stamps or len(stamps) <= keep:
            return None
        stamp = stamps.pop() if newest else stamps.popleft()
        if not stamps:
            del self._queued[key]
        return stamp


def channel_of(thread: HostThread, owner: object, purpose: str = "") -> Channel:
    try:
        channels = thread.runtime.channels.setdefault(owner, {})
    except TypeError:  # A subclass has made itself unhashable. Its hand-overs go unseen.
        return Channel()
    return channels.get(purpose) or channels.setdefault(purpose, Channel())


def stamp_of(thread: HostThread) -> Stamp:
    """Return the stamp of the code that is running on `thread`."""
    runtime, strand = thread.runtime, thread.strand
    now = runtime.clock.now
    if (task := runtime.computing_task) and runtime.lock._is_owned():  # It is a stream callback.
        return Stamp(task.vector_clock, (task.id,), now, None)
    if strand.may_know_anything:
        runtime.assume_all_known(strand)
    clock, whole = strand.vector_clock, strand.process.actor.vector_clock
    if strand.process.has_peers and clock is not whole:  # Another rank may be the taker.
        clock = join(clock, {min(index, ~index): id for index, id in whole.items() if index})
    if cause := thread.driver.cause:
        return Stamp(clock, cause.after, cause.ready_ns, strand)
    return Stamp(clock, strand.last_span, now, strand)


def take_over(thread: HostThread, stamp: Stamp | None, is_wait: bool = True) -> None:
    """Order the running strand after `stamp`.

    `is_wait` says that the strand would have waited for it. The trace then gets a span, so that a
    what-if does not let the strand run ahead of the giver.
    """
    strand, runtime = thread.strand, thread.runtime
    if stamp is None or runtime.lock._is_owned():
        return
    strand.synchronize_with(stamp.vector_clock)
    is_known = stamp.after == strand.woken_after and stamp.ns <= strand.woken_ns
    is_news = stamp.giver is not strand and not is_known
    if is_wait and is_news and not strand.has_lane and stamp.ns == runtime.clock.now:
        strand.last_span = stamp.after  # A thread that has no lane passes its cause on.
    if is_wait and is_news and strand.has_lane and runtime.recorder.on and not thread.driver.cause:
        wake = Wake("task", stamp.after, stamp.ns, stamp.ns)
        with runtime.lock:
            site = runtime.sites.caller(2)
            runtime.record_span("hand-over", "await", site, runtime.clock.now, wake)


def give(thread: HostThread, owner: object, purpose: str = "") -> None:
    channel_of(thread, owner, purpose).add(stamp_of(thread))


def take(thread: HostThread, owner: object, purpose: str = "", is_wait: bool = True) -> None:
    take_over(thread, channel_of(thread, owner, purpose).latest, is_wait)
