"""A host process."""

from ...device.slots import Slots
from ..core.vector_clock import EMPTY, HOST, Actor


class Process:
    """The host of one rank, or of the whole program if it has no ranks.

    Its slots hold its captures and a front end's state.
    """

    def __init__(self, rank: int | None = None) -> None:
        self.rank = rank
        self.actor = Actor(HOST, "host", "host", None)
        self.actor.vector_clock = EMPTY
        """The process as a whole. Its vector clock covers what any of its strands waited for."""
        self.announced = EMPTY
        """A vector clock that every strand counts as knowing, such as that of a stream callback."""
        self.has_peers = rank is not None
        """Whether the simulation has other processes, whose strands may hand over to this one's."""
        self.slots = Slots()
