"""Collects a trace while a simulation runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from ...device.cores import Stage
from ...device.errors import TraceError
from .file import SPANS_IN_BLOCK, Spool
from .model import Block, Header, Lane, MemoryChange, Report, Site, Span


class Recorder:
    """Callers test `on` before they build a span, which keeps a run without a trace cheap."""

    def __init__(self, on: bool, pipes: bool) -> None:
        self.on = on
        self.pipes = on and pipes
        self.next_id = itertools.count(1).__next__
        """Ids rise in the order of the host's calls, so they also tell which was queued first."""
        self.spans: list[Span] = []
        self.memory: list[MemoryChange] = []
        self.notes: list[str] = []
        """What a reader of the trace should know."""
        self.flush_at = 0
        """The number of spans at which a host call must `flush` them, or 0 for never."""
        self.spool: Spool | None = None
        """The file that the trace is being written to."""
        self._lanes: list[Lane] = []
        self._pipe_lanes: dict[Lane, int] = {}
        self._readers = 0
        self._flushed_lanes = 0
        self._flushed_sites = 0

    def write_to_disk(self, path: Callable[[], Path], header: Header, sites: list[Site]) -> None:
        """Keep the trace in a file, not in memory. The first host call asks for the `path`."""
        self._path = path
        self._header = header
        self._sites = sites
        self.flush_at = 1

    def flush(self, findings: list[Report] | None = None, notes: list[str] | None = None) -> Spool:
        """Move all that has been recorded to the file, as one block."""
        spool = self.spool = self.spool or Spool(self._path(), self._header)
        sites = self._sites[self._flushed_sites :]
        block = Block(self._lanes, sites, self.spans, self.memory, findings or [], notes or [])
        try:
            self._flushed_lanes += len(self._lanes)
            self._flushed_sites += len(sites)
            self._lanes, self.spans, self.memory = [], [], []
            self.flush_at = SPANS_IN_BLOCK
            spool.add(block)
        except KeyboardInterrupt:  # A block after a missing one would spoil the whole file.
            spool.failure = TraceError(f"cannot write {spool.path}: it was interrupted")
            raise
        return spool

    def leave_file_to_parent(self) -> None:
        """In a forked child: write nothing. If part of the trace is in the file, record nothing."""
        if self.spool:
            self.on = self.pipes = False
        self.spool = None
        self.flush_at = 0

    def flush_if_full(self) -> None:
        """Call this after adding spans that can pile up with no host call between them."""
        if self.flush_at and len(self.spans) >= SPANS_IN_BLOCK:
            self.flush()

    @contextlib.contextmanager
    def keeping_all(self) -> Iterator[None]:
        """Make `discard` do nothing within a scope, because someone will read these spans."""
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1

    def discard(self) -> None:
        """Forget the spans so far, so that a trace in memory does not grow without end."""
        if not (self._readers or self.flush_at):
            self.spans.clear()
            self.memory.clear()

    def lane(self, lane: Lane) -> int:
        """Add a lane, and return its number."""
        if self.on:
            self._lanes.append(lane)
        return self._flushed_lanes + len(self._lanes) - 1

    def rename(self, lane: int, name: str) -> None:
        if self.on and (at := lane - self._flushed_lanes) >= 0:
            self._lanes[at] = replace(self._lanes[at], name=name)

    def add_pipes(
        self,
        task: Span,
        nominal_ns: int,
        device: int | None,
        cores: dict[str, list[int]],
        stages: Iterable[Stage],
        marks: Iterable[tuple[str, Stage]],
    ) -> None:
        """Add the stages and the timestamps of a task to the lanes of its cores' pipes.

        If the task took longer than `nominal_ns`, because it shared the memory, they stretch too.
        """
        stretch = task.duration_ns / max(nominal_ns, 1)

        def add(name: str, kind: str, stage: Stage) -> None:
            unit, core, pipe, *times, site = stage
            lane = self._pipe_lane(Lane(f"{unit}{cores[unit][core]}.{pipe}", "pipe", device))
            start, end = (min(task.start_ns + round(ns * stretch), task.end_ns) for ns in times)
            fields = (self.next_id(), name, kind, lane, start, end, site or task.site)
            self.spans.append(Span(*fields, parent=task.id))

        for stage in stages:
            add(stage[2], "pipe", stage)
        for name, stage in marks:
            add(name, "mark", stage)
        self.flush_if_full()

    def _pipe_lane(self, lane: Lane) -> int:
        if lane not in self._pipe_lanes:
            self._pipe_lanes[lane] = self.lane(lane)
        return self._pipe_lanes[lane]

    def snapshot(self, sites: list[Site], findings: list[Report]) -> Block:
        """Return all that has been recorded so far."""
        if self.spool:
            _, body = self.flush().read()
            return replace(body, findings=findings)
        memory = sorted(self.memory, key=attrgetter("ns"))
        return Block(list(self._lanes), list(sites), list(self.spans), memory, findings)
