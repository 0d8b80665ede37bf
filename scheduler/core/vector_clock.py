"""Vector clocks, which say what is known to have happened before what.

Ids rise with the host's calls, and a stream runs its tasks in order. So one id for each actor
describes all that is known of that actor.

For errors, a whole host process is one actor, because plain Python state can order its tasks and
threads in ways that npuloop cannot see. `check/hidden_races.py` gives advice on what that hides.
"""

from collections.abc import Iterable
from types import MappingProxyType
from typing import cast

from ...device.slots import Slots

VectorClock = dict[int, int]
"""Maps the index of each actor to the id of its latest step that happened before.

Many tasks share one vector clock, so a vector clock is never changed in place.
"""

EMPTY = cast(VectorClock, MappingProxyType({}))
HOST = 0
"""The host's index in every vector clock."""


class Actor:
    """Something whose steps happen in order: a stream, the host, or a pipe of a core."""

    __slots__ = (
        "device", "host_clock", "index", "kind", "latest_id", "name", "slots", "variable",
        "vector_clock",
    )  # fmt: skip

    def __init__(self, index: int, kind: str, name: str, device: int | None) -> None:
        self.index = index
        """The actor's key in vector clocks."""
        self.kind = kind
        self.name = name
        self.device = device
        self.variable = name
        """The expression by which a suggested fix names the actor."""
        self.vector_clock: VectorClock = {}
        self.host_clock: VectorClock | None = None
        """The host's vector clock when it queued the actor's latest task."""
        self.latest_id = 0
        self.slots = Slots()

    def synchronize_with_host(self, host_clock: VectorClock) -> None:
        """Order the actor after all that the host knew when it queued the actor's next task."""
        self.host_clock = host_clock
        if host_clock.get(self.index, 0) >= self.latest_id:
            self.vector_clock = host_clock  # The host already knows all that this actor knows.
        else:
            self.vector_clock = join(self.vector_clock, host_clock)

    def synchronize_with(self, other_clock: VectorClock, index: int, id: int) -> None:
        """Order the actor after step `id` of actor `index`, whose clock was `other_clock`."""
        if self.vector_clock.get(index, 0) < id:
            self.vector_clock = joined = join(self.vector_clock, other_clock)
            joined[index] = id
            # The host queued that step, so all that the host did earlier came before it too.
            joined[HOST] = max(joined.get(HOST, 0), id)


def join(first: VectorClock, second: VectorClock) -> VectorClock:
    """Return a new vector clock that knows what either of the two knows."""
    joined = first.copy()
    for index, id in second.items():
        if joined.get(index, 0) < id:
            joined[index] = id
    return joined


def join_all(clocks: Iterable[VectorClock]) -> VectorClock:
    """Join many vector clocks. One that several actors share is read only once."""
    joined: VectorClock = {}
    for clock in {id(each): each for each in clocks}.values():
        for index, step in clock.items():
            if joined.get(index, 0) < step:
                joined[index] = step
    return joined
