"""Arranges a trace's spans as the page shows them: in groups, lanes and tracks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .....scheduler.trace.intervals import split_into_tracks
from .....scheduler.trace.model import Span
from ...analysis.causes import Causes
from ...analysis.stragglers import ranks_of_host_lanes

_ORDER = ("stream", "blocking", "memory", "host", "range", "pipe")


class PageLane(NamedTuple):
    """A lane of the page. The spans of one track do not overlap."""

    name: str
    kind: str
    device: int | None
    tracks: list[list[Span]]


def groups_of(causes: Causes) -> Iterator[tuple[str, list[PageLane]]]:
    """Yield each rank's lanes, then the pipes of its cores, and last the lanes of a shared host."""
    trace = causes.trace
    lanes = list(_lanes(causes))
    lanes += (PageLane("memory", "memory", d, []) for d in {each.device for each in trace.memory})
    has_ranks = any(lane.kind == "host" and lane.device is not None for lane in lanes)
    word = "Rank" if has_ranks or any(len(each) > 1 for each in causes.meetings) else "Device"
    groups = defaultdict[tuple[float, bool], list[PageLane]](list)
    for lane in sorted(lanes, key=lambda lane: _ORDER.index(lane.kind)):
        place = float("inf") if lane.device is None else lane.device
        groups[place, lane.kind == "pipe"].append(lane)
    for (_, has_pipes), own in sorted(groups.items(), key=lambda group: group[0]):
        name = "Host" if own[0].device is None else f"{word} {own[0].device}"
        yield f"{name}: pipes" if has_pipes else name, own


def _lanes(causes: Causes) -> Iterator[PageLane]:
    """Lanes of one name, such as the forks of a graph, become the tracks of one lane."""
    trace = causes.trace
    devices = {trace.lanes[lane].device for lane in causes.tasks}
    ranks = ranks_of_host_lanes(causes) if len(devices) > 1 else {}
    by_lane = defaultdict[tuple[int, bool], list[Span]](list)
    for span in trace.spans:
        by_lane[span.lane, span.kind == "range"].append(span)
    merged = defaultdict[tuple[str, str, int | None, int], list[Span]](list)
    for (number, are_ranges), spans in sorted(by_lane.items(), key=lambda item: item[0]):
        lane = trace.lanes[number]
        if lane.kind != "host":
            merged[lane.name, lane.kind, lane.device, 0] += spans
        elif len(spans) > 1 or spans[0].kind != "await":  # Otherwise it did nothing but wait once.
            name, rank = _name_and_rank(lane.name, ranks.get(number, set()))
            merged[name, "range" if are_ranges else "host", rank, number] += spans
    for (name, kind, device, _), spans in merged.items():
        if kind == "range":
            yield PageLane(f"{name}: ranges", kind, device, _by_depth(spans))
        elif any(span.kind != "mark" for span in spans):
            yield PageLane(name, kind, device, split_into_tracks(spans))


def _name_and_rank(name: str, ranks: set[int]) -> tuple[str, int | None]:
    if found := re.fullmatch(r"(.*) \(rank (\d{1,9})\)", name, re.S):
        return found[1], int(found[2])
    return name, min(ranks) if len(ranks) == 1 else None


def _by_depth(ranges: list[Span]) -> list[list[Span]]:
    """Put each range below those around it. Of two with the same times, the outer ended last."""
    tracks: list[list[Span]] = []
    for span in sorted(ranges, key=lambda span: (span.start_ns, -span.end_ns, -span.id)):
        free = (track for track in tracks if track[-1].end_ns <= span.start_ns)
        if track := next(free, None):
            track.append(span)
        else:
            tracks.append([span])
    return tracks
