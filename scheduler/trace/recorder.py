"""Collects a trace while a simulation runs."""

import itertools
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...device.cores import Stage
from .model import Block, Header, Lane, MemoryChange, Report, Site, Span
from .trace import Trace

if TYPE_CHECKING:
    from ..task import Task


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

    def lane(self, lane: Lane) -> int:
        if self.on:
            self._lanes.append(lane)
        return len(self._lanes) - 1

    def rename(self, lane: int, name: str) -> None:
        if self.on:
            self._lanes[lane] = replace(self._lanes[lane], name=name)

    def add_pipes(self, span: Span, task: "Task", cores: dict[str, list[int]]) -> None:
        """They are stretched as the task was, by sharing the memory."""
        stretch, device = span.duration_ns / max(task.cost.ns, 1), self._lanes[span.lane].device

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

    def _pipe_lane(self, lane: Lane) -> int:
        if lane not in self._pipe_lanes:
            self._pipe_lanes[lane] = self.lane(lane)
        return self._pipe_lanes[lane]

    def snapshot(self, header: Header, sites: list[Site], findings: list[Report]) -> Trace:
        memory = sorted(self.memory, key=attrgetter("ns"))
        return Trace(
            header, Block(list(self._lanes), list(sites), list(self.spans), memory, findings)
        )
