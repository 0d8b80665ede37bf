"""Vector clocks: who is known to have done what.

Ids rise with the host's calls and a stream runs in order, so one id for each actor says it all.
The host is one actor, because plain Python state can order its tasks unseen. That can hide a race,
but never invents one.
"""

Known = dict[int, int]
"""For each actor's slot, the id of its latest step that happened before. Never changed in place."""

HOST = 0


class Actor:
    __slots__ = (
        "device",
        "from_host",
        "in_torch",
        "kind",
        "known",
        "latest",
        "name",
        "slot",
        "variable",
    )

    def __init__(self, slot: int, kind: str, name: str, device: int | None) -> None:
        self.slot, self.kind, self.name, self.device = slot, kind, name, device
        self.variable = name
        """How a fix spells it."""
        self.in_torch = False
        self.known: Known = {}
        self.from_host: Known | None = None
        """What the host knew when it queued the latest task."""
        self.latest = 0

    def inherit(self, from_host: Known) -> None:
        self.from_host = from_host
        if from_host.get(self.slot, 0) >= self.latest:
            self.known = from_host  # the host has heard of all that this actor knew
        else:
            self.known = merged(self.known, from_host)

    def follow(self, known: Known, slot: int, id: int) -> None:
        """Come after the task `id` of the actor in `slot`, which itself knew `known`."""
        if self.known.get(slot, 0) < id:
            self.known = both = merged(self.known, known)
            both[slot] = id
            both[HOST] = max(both.get(HOST, 0), id)


def merged(first: Known, second: Known) -> Known:
    both = first.copy()
    for slot, id in second.items():
        if both.get(slot, 0) < id:
            both[slot] = id
    return both
