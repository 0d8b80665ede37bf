"""Joins the traces of a job's ranks into one, in which each rank is a device."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace

from ...scheduler.job.rank import foreign_span
from ...scheduler.trace.model import Block, Lane, Report, Site
from ...scheduler.trace.trace import Trace, body_of, header_of


def merge_ranks(traces: Mapping[int, Trace], findings: list[Report], notes: list[str]) -> Trace:
    merger = _Merger(sorted(traces))
    for rank in sorted(traces):
        merger.add(rank, body_of(traces[rank]))
    merger.body.memory.sort(key=attrgetter("ns"))
    merger.body.findings = [
        replace(each, accesses=tuple((role, merger.new_id(id, 0)) for role, id in each.accesses))
        for each in findings
    ]
    all_notes = itertools.chain(notes, *(traces[rank].notes for rank in sorted(traces)))
    header = replace(
        header_of(traces[min(traces)]),
        devices=max(traces) + 1,
        notes=list(dict.fromkeys(all_notes)),
        cut_short=any(trace.cut_short for trace in traces.values()),
    )
    return Trace(header, merger.body)


class _Merger:
    def __init__(self, ranks: list[int]) -> None:
        self.body = Block()
        self._places = {rank: place for place, rank in enumerate(ranks)}
        self._sites: dict[Site, int] = {}

    def new_id(self, id: int, rank: int) -> int:
        if id < 0:
            rank, id = foreign_span(id)
        return id * len(self._places) + self._places.get(rank, 0)

    def add(self, rank: int, part: Block) -> None:
        new_id = functools.partial(self.new_id, rank=rank)
        lanes, sites = self._add_lanes(rank, part), self._add_sites(part)
        self.body.spans += (
            replace(
                span, id=new_id(span.id), lane=lanes[span.lane], site=sites[span.site],
                after=tuple(map(new_id, span.after)), parent=span.parent and new_id(span.parent),
            )
            for span in part.spans
        )  # fmt: skip
        self.body.memory += (replace(change, device=rank) for change in part.memory)

    def _add_lanes(self, rank: int, part: Block) -> dict[int, int]:
        """A rank sees all the devices of its machine. Lanes that it never used are left out."""
        used = Counter(span.lane for span in part.spans)
        by_device = Counter[int]()
        for number, count in used.items():
            if (device := part.lanes[number].device) is not None:
                by_device[device] += count
        own_device = max(by_device, key=by_device.__getitem__, default=None)
        numbers = {}
        for number in sorted(used):
            numbers[number] = len(self.body.lanes)
            self.body.lanes.append(self._lane_of_rank(part.lanes[number], rank, own_device))
        return numbers

    def _lane_of_rank(self, lane: Lane, rank: int, own_device: int | None) -> Lane:
        if lane.device is None:
            loop = lane.loop * len(self._places) + self._places[rank]
            return replace(lane, name=f"{lane.name} (rank {rank})", loop=loop)
        suffix = "" if lane.device == own_device else f" (on npu:{lane.device})"
        return replace(lane, name=lane.name + suffix, device=rank)

    def _add_sites(self, part: Block) -> dict[int, int]:
        def number_of(index: int) -> int:
            site = part.sites[index]
            if site.replayed_at:
                site = replace(site, replayed_at=number_of(site.replayed_at))
            if site not in self._sites:
                self._sites[site] = len(self.body.sites)
                self.body.sites.append(site)
            return self._sites[site]

        return {index: number_of(index) for index in sorted({0, *(s.site for s in part.spans)})}
