"""Leases, by which the heap learns that the program has dropped a buffer."""

import weakref
from collections.abc import Callable

from ...device.memory import Buffer


class Lease:
    """The program's hold on a buffer. Every tensor over the buffer refers to the same lease."""

    __slots__ = ("__weakref__", "_on_drop", "buffer", "sublease")
    sublease: "weakref.ref[Sublease]"

    def __init__(self, buffer: Buffer, on_drop: Callable[[Buffer], None]) -> None:
        self.buffer = buffer
        self._on_drop = on_drop

    def __del__(self) -> None:
        self._on_drop(self.buffer)


class Sublease:
    """The program's share of a lease that a graph holds too.

    When the sublease dies, the graph knows that the program can no longer see the buffer.
    """

    __slots__ = ("__weakref__", "lease")

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        lease.sublease = weakref.ref(self)
