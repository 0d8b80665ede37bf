"""`hidden-race` advice: two accesses that only a bystander's wait puts in order.

Each strand has a vector clock, which covers its own waits and those that reached it through a
hand-over. Its process has one too, which covers the waits of all its strands. A task is queued with
both in one dict: the strand's entries under each actor's index, and under `~index` what only the
process knew. Joins then carry both along, and one search finds the accesses that the strand's
clock does not cover. Those that the process's clock covers are hidden races. The rest are races.
"""

from collections import deque

from ..core.vector_clock import VectorClock, join
from ..host.runtime import Runtime
from ..host.strand import Strand
from .index import Access

_WAITS_REMEMBERED = 256


HostWait = tuple[VectorClock, int, str]
"""The vector clock of the process after a wait, the wait's site, and the name of its strand."""


class HostWaits(deque[HostWait]):
    """The latest waits of all processes. They are in `runtime.slots`, to outlive a rank."""

    def __init__(self) -> None:
        super().__init__(maxlen=_WAITS_REMEMBERED)


def clock_for_access(runtime: Runtime, strand: Strand) -> VectorClock:
    """Return the vector clock for a task that the strand queues, or an access that it makes."""
    process = strand.process
    whole = process.actor.vector_clock
    if strand.may_know_anything or not runtime.sees_handovers:
        runtime.assume_all_known(strand)
    if strand.vector_clock is whole:
        return whole
    own, cached_whole, combined = strand.task_clock
    if own is strand.vector_clock and cached_whole is whole:
        return combined
    own = join(strand.vector_clock, process.announced)
    known = as_whole_process(whole)  # Another rank's bystander may be in it.
    unknown = {~index: id for index, id in known.items() if index > 0 and id > own.get(index, 0)}
    strand.vector_clock = own if unknown else whole
    combined = own | unknown if unknown else whole
    strand.task_clock = strand.vector_clock, whole, combined
    return combined


def as_whole_process(vector_clock: VectorClock) -> VectorClock:
    """Return all that a combined clock covers, whichever strand waited for it."""
    unknown_to_strand = {~index: id for index, id in vector_clock.items() if index < 0}
    return join(vector_clock, unknown_to_strand) if unknown_to_strand else vector_clock


def is_ordered_by_bystander(earlier: Access, vector_clock: VectorClock) -> bool:
    return earlier.id <= vector_clock.get(~earlier.actor.index, 0)


def find_bystander(
    runtime: Runtime, earlier: Access, later: Access, clock: VectorClock
) -> HostWait | None:
    """Return the first wait that covered an access, unless it has been forgotten."""
    waits = runtime.slots.get(HostWaits) or HostWaits()
    covering = (wait for wait in waits if earlier.id <= wait[0].get(earlier.actor.index, 0))
    if not (first := next(covering, None)) or (first is waits[0] and len(waits) == waits.maxlen):
        return None
    # With ranks, the first such wait may be one that never reached the later access.
    known = as_whole_process(clock) | {later.actor.index: later.id}
    for wait in (first, *covering):
        if all(id <= known.get(index, 0) for index, id in wait[0].items() if index > 0):
            return wait
    return first
