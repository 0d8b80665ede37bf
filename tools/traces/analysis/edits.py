"""What a what-if changes, and what it gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from ....device.cost import Cost


@dataclass
class Edits:
    """The changes of a what-if. The keys are the ids of spans."""

    costs: dict[int, Cost] = field(default_factory=dict)
    host_ns: dict[int, int] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    """The waits, of a stream or of the host, that no longer wait."""
    gap_factors: dict[int, float] = field(default_factory=dict)
    """For a call in a profile, the factor for the host's time before it."""
    launch_factor: float = 1
    """The factor for the time that a simulated task queue needs for each launch."""


class Remedy(NamedTuple):
    """A change to suggest. Its `what` and `at_most` become those of a `Change`."""

    what: str
    edits: Edits
    """The edits are empty if no what-if can stand for the change."""
    at_most: bool = False


class Schedule(Protocol):
    """The times that a what-if has worked out."""

    @property
    def duration_ns(self) -> int: ...

    def times_of(self, id: int) -> tuple[int, int]:
        """Return the new start and end of a call or a wait of the host."""


def scaled_cost(cost: Cost, factor: float) -> Cost:
    """Return the cost of a task that takes `factor` times as long, at the same memory bandwidth."""
    if factor == 1:
        return cost
    traffic = round(cost.memory_bytes * factor)
    return replace(cost, ns=round(cost.ns * factor), memory_bytes=traffic, basis="given")
