"""Collects a trace while a simulation runs."""

import itertools
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...device.cores import Stage
from ...device.errors import TraceError
from .file import SPANS_IN_BLOCK, Spool
from .model import Block, Header, Lane, MemoryChange, Report, Site, Span
from .trace import Trace

if TYPE_CHECKING:
    from ..core.task import Task


class Recorder:
    """Callers test `on` before they build a span, which keeps a run without a trace cheap."""

    def __init__(self, on: bool, pipes: bool) -> None:
        self.on, self.pipes = on, on and pipes
        self.next_id = itertools.count(1).__next__
        """Ids rise in the order of the host's calls, so they also tell which was queued first."""
        self.spans: list[Span] = []
        self.memory: list[MemoryChange] = []
        self._lanes: list[Lane] = []
        self._pipe_lanes: dict[Lane, int] = {}
        self.room = 0
        """How many spans it may hold before a call must `spill` them, or 0 for any number."""
        self.spool: Spool | None = None
        self._spilt_lanes = self._spilt_sites = 0

    def stream(self, paths: Callable[[], Path], header: Header, sites: list[Site]) -> None:
        """Keep the trace on disk. The first call of the host asks for a path."""
        self._paths, self._header, self._sites, self.room = paths, header, sites, 1

    def spill(self, findings: list[Report] | None = None, notes: list[str] | None = None) -> Spool:
        spool = self.spool = self.spool or Spool(self._paths(), self._header)
        sites = self._sites[self._spilt_sites :]
        block = Block(self._lanes, sites, self.spans, self.memory, findings or [], notes or [])
        try:
            self._spilt_lanes += len(self._lanes)
            self._spilt_sites += len(sites)
            self._lanes, self.spans, self.memory, self.room = [], [], [], SPANS_IN_BLOCK
            spool.add(block)
        except KeyboardInterrupt:  # a block after a missing one would spoil the whole file
            spool.failure = TraceError(f"cannot write {spool.path}: it was interrupted")
            raise
        return spool

    def keep_flat(self) -> None:
        """For spans that can pile up with no call between them."""
        if self.room and len(self.spans) >= SPANS_IN_BLOCK:
            self.spill()

    def lane(self, lane: Lane) -> int:
        if self.on:
            self._lanes.append(lane)
        return self._spilt_lanes + len(self._lanes) - 1

    def rename(self, lane: int, name: str) -> None:
        if self.on and (at := lane - self._spilt_lanes) >= 0:
            self._lanes[at] = replace(self._lanes[at], name=name)

    def add_pipes(self, span: Span, task: "Task", cores: dict[str, list[int]]) -> None:
        """They are stretched as the task was, by sharing the memory."""
        stretch, device = span.duration_ns / max(task.cost.ns, 1), task.actor.device

        def add(name: str, kind: str, stage: Stage) -> None:
            unit, core, pipe, *times, site = stage
            lane = self._pipe_lane(Lane(f"{unit}{cores[unit][core]}.{pipe}", "pipe", device))
            start, end = (min(span.start_ns + round(ns * stretch), span.end_ns) for ns in times)
            id, site = self.next_id(), site or span.site
            self.spans.append(Span(id, name, kind, lane, start, end, site, parent=span.id))

        for stage in task.stages() if self.pipes and task.stages else ():
            add(stage[2], "pipe", stage)
        for name, stage in task.marks:
            add(name, "mark", stage)
        self.keep_flat()

    def _pipe_lane(self, lane: Lane) -> int:
        if lane not in self._pipe_lanes:
            self._pipe_lanes[lane] = self.lane(lane)
        return self._pipe_lanes[lane]

    def snapshot(self, header: Header, sites: list[Site], findings: list[Report]) -> Trace:
        if self.spool:
            _, body = self.spill().read()
            return Trace(header, replace(body, findings=findings))
        memory = sorted(self.memory, key=attrgetter("ns"))
        return Trace(
            header, Block(list(self._lanes), list(sites), list(self.spans), memory, findings)
        )
