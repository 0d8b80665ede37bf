"""Collects a trace while a simulation runs."""

import itertools
from collections.abc import Iterable
from operator import attrgetter

from ...device.cores import Stage
from .model import Block, Header, Lane, MemoryChange, Report, Site, Span
from .trace import Trace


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

    def add_pipes(
        self, task: Span, stages: Iterable[Stage], cores: dict[str, list[int]], alone_ns: int
    ) -> None:
        """They are stretched as the task was, by sharing the memory."""
        stretch = task.duration_ns / max(alone_ns, 1)
        device = self._lanes[task.lane].device

        def place(ns: float) -> int:
            return min(task.start_ns + round(ns * stretch), task.end_ns)

        for unit, core, pipe, start, end, site in stages:
            lane = self._pipe_lane(Lane(f"{unit}{cores[unit][core]}.{pipe}", "pipe", device))
            times = place(start), place(end)
            self.spans.append(
                Span(self.next_id(), pipe, "pipe", lane, *times, site or task.site, parent=task.id)
            )

    def _pipe_lane(self, lane: Lane) -> int:
        if lane not in self._pipe_lanes:
            self._pipe_lanes[lane] = self.lane(lane)
        return self._pipe_lanes[lane]

    def snapshot(self, header: Header, sites: list[Site], findings: list[Report]) -> Trace:
        memory = sorted(self.memory, key=attrgetter("ns"))
        return Trace(
            header, Block(list(self._lanes), list(sites), list(self.spans), memory, findings)
        )
