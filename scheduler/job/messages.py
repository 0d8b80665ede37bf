"""What a rank and the coordinator say to each other. It travels as MessagePack, never pickled."""

import numpy as np
from msgspec import Struct

from ...device.dtypes import Array, DataType
from ...device.units import round_up
from ..comm.values import Call
from ..core.vector_clock import VectorClock
from ..trace.model import Site

Row = tuple[str, Site]
"""A row of a deadlock report: who waits for what, and at which line."""


class Job(Struct, frozen=True):
    """What every rank knows of its job."""

    name: str
    size: int
    ranks: tuple[int, ...]
    """The ranks that run. They stand for the rest."""
    node_size: int
    """How many ranks each machine has."""
    folder: str
    """Where the reports and the traces of all ranks are gathered."""

    def card_of(self, rank: int, server_cards: int) -> int:
        """Each machine of the job begins a new server."""
        node, place = divmod(rank, self.node_size)
        return node * round_up(self.node_size, server_cards) + place

    def describe_stand_ins(self) -> str:
        return (
            f"Only {len(self.ranks)} of {self.size} ranks ran. The rest are taken to keep pace and "
            "to send what the first one sends, so no time here includes a wait for them."
        )


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Values(Struct, frozen=True, array_like=True):
    dtype: DataType
    data: memoryview

    @staticmethod
    def of(array: Array | None, dtype: DataType) -> "Values | None":
        return None if array is None else Values(dtype, array.view(np.uint8).data)

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype.stored)


class Venue(Struct, frozen=True, array_like=True):
    """What all ranks know of a meeting."""

    key: str
    title: str
    ranks: tuple[int, ...]
    """The ranks of the job that take part, in the group's order. Stand-ins are left out."""
    is_soft: bool = False
    """Whether a rank is let go, rather than deadlocked, if the others never come."""
    is_key: bool = False
    """Whether this is one rank's wait for a key of the store. It has no `ranks` unless the key
    exists, and so only a `Post` can end it."""


class Arrival(_Message, frozen=True):
    """A rank has reached a meeting."""

    venue: Venue
    call: Call
    ns: int
    duration_ns: int
    span: int
    """The number by which the other ranks' traces name this rank's span."""
    who: str
    site: Site
    links: int = 0
    vector_clock: VectorClock = {}
    values: Values | None = None
    is_known: bool = True
    """Whether the rank has the true values of its input, and room for those of its result."""
    place: tuple[int, int] = 0, 0
    """The rank's position among those that take part, and their number. Stand-ins count."""


class Reached(_Message, frozen=True):
    """A rank's clock has got this far. The rank may now block in real time for a while."""

    ns: int


class Post(_Message, frozen=True):
    """A rank has set a key of the store. That ends the waits for the key."""

    key: str
    ns: int
    span: int


class Ask(_Message, frozen=True):
    """A rank's clock has reached its horizon. The rank waits for an `Answer`."""

    ns: int
    next_ns: int | None
    """When the rank has something to do, even if no meeting ends."""
    is_idle: bool = False
    """Whether the host is waiting for something that npuloop cannot see. The answer
    then comes at once."""


class Stuck(_Message, frozen=True):
    """A rank that has nothing left to do has waited for its answer for a while."""

    rows: list[Row]
    may_wake: bool
    """Whether one of its threads or sockets could still give it something to do."""
    is_ending: bool
    """Whether its program is over, and only its devices wait."""


class Leave(_Message, frozen=True):
    """A rank will come to no more meetings."""

    reason: str


class Upload(_Message, frozen=True):
    """A file from a rank on another machine, for the folder of the coordinator's run."""

    suffix: str
    data: bytes


FromRank = Arrival | Reached | Post | Ask | Stuck | Leave | Upload


class End(Struct, frozen=True, array_like=True):
    """How a meeting ends for one rank."""

    key: str
    ns: int
    duration_ns: int = 0
    """It is 0 only if a soft meeting is called off."""
    after: tuple[int, ...] = ()
    """The spans of other ranks that it comes after."""
    vector_clock: VectorClock = {}
    values: Values | None = None


class JobFailure(Struct, frozen=True, array_like=True):
    """Why the job cannot go on."""

    text: str
    is_deadlock: bool
    follows_an_exit: bool
    """Whether some rank's program has ended, which may be the true cause."""


class Answer(Struct, frozen=True, array_like=True):
    ends: list[End]
    horizon_ns: int
    """No other meeting of the rank ends before this time."""
    failure: JobFailure | None = None
