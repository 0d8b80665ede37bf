"""Catches host writes that bypass the checker, such as those through `np.asarray`.

Once the host has a view of pinned memory, the source of each copy from it gets a fingerprint when
the copy is queued. The fingerprint must be the same when the copy runs, and when the host learns
that it has run.
"""

import functools
import zlib
from collections import defaultdict, deque

import numpy as np
from msgspec import Struct

from ...device.footprint import Footprint
from ...device.memory import Buffer, View
from ..core.vector_clock import VectorClock
from .history import History, history_of
from .index import Access
from .reports import Reporter

# The finished copies that are watched on each stream. A host that never waits needs this limit.
_MAX_DONE = 64


class _Snapshot(Struct, eq=False):
    view: View
    copy: Access
    fingerprint: int | None = None


class Snapshots:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.open: dict[Buffer, dict[int, _Snapshot]] = {}
        """The snapshots being watched, by source buffer and then by the copy's id."""
        self._done: dict[int, deque[_Snapshot]] = defaultdict(deque)
        """For each stream, the snapshots of copies that have run but have not been waited for."""

    def queued(self, view: View, copy: Access) -> None:
        snapshot = self.open.setdefault(view.buffer, {})[copy.id] = _Snapshot(view, copy)
        if history_of(view.buffer).exposed_at is not None:
            snapshot.fingerprint = _fingerprint(view)

    def exposed(self, buffer: Buffer) -> None:
        for snapshot in self.open.get(buffer, {}).values():
            snapshot.fingerprint = _fingerprint(snapshot.view)

    def refresh(self, after: int) -> None:
        """Accept what the memory holds now, for the copies that were queued `after` an id."""
        fingerprint = functools.cache(_fingerprint)
        for snapshots in self.open.values():
            for id, snapshot in snapshots.items():
                if id > after and snapshot.fingerprint is not None:
                    snapshot.fingerprint = fingerprint(snapshot.view)

    def written(self, buffer: Buffer, footprint: Footprint) -> None:
        """A write that the checker saw is judged by order, and must not be blamed here too."""
        for snapshot in list(self.open[buffer].values()):
            if snapshot.copy.footprint.overlaps(footprint):
                self._close(snapshot)

    def copy_ran(self, buffer: Buffer, id: int) -> None:
        if snapshot := self.open[buffer].get(id):
            self._compare(snapshot)
            done = self._done[snapshot.copy.actor.index]
            done.append(snapshot)
            if len(done) > _MAX_DONE:
                self._compare_and_close(done.popleft())

    def host_synchronized(self, known: VectorClock | None) -> None:
        """The host has waited for the copies that `known` covers. None means that the run ended."""
        for index, done in self._done.items():
            while done and (known is None or done[0].copy.id <= known.get(index, 0)):
                self._compare_and_close(done.popleft())

    def _compare_and_close(self, snapshot: _Snapshot) -> None:
        if snapshot.copy.id in self.open.get(snapshot.view.buffer, ()):
            self._compare(snapshot)
            self._close(snapshot)

    def _compare(self, snapshot: _Snapshot) -> None:
        buffer = snapshot.view.buffer
        if snapshot.fingerprint is None or buffer.freed:
            return
        if snapshot.fingerprint != _fingerprint(snapshot.view):
            snapshot.fingerprint = None
            exposed_at = buffer.slots[History].exposed_at or 0
            self._reporter.unseen_write(buffer, snapshot.copy, exposed_at)

    def _close(self, snapshot: _Snapshot) -> None:
        snapshots = self.open[snapshot.view.buffer]
        del snapshots[snapshot.copy.id]
        if not snapshots:
            del self.open[snapshot.view.buffer]


def _fingerprint(view: View) -> int:
    return zlib.crc32(np.ascontiguousarray(view.array()).reshape(-1).view(np.uint8).data)
