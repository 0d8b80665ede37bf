"""Puts one trace together from the captures of one or more ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, cast, get_args

from msgspec.structs import replace

from ....device.cost import Basis, Cost
from ....device.units import show_time
from ....scheduler.trace.intervals import split_into_tracks
from ....scheduler.trace.model import Block, Header, Lane, MemoryChange, Site, Span, VendorFacts
from ..analysis.reported import longest_ranks_totals
from ..analysis.spans import name_ranks
from . import collectives
from .capture import Capture, Slice, SourceLine
from .groups import Groups
from .host import connect_host
from .waits import infer_host_waits, infer_stream_waits

_MAX_AT_ONCE = 1024
"""The most tasks that may overlap on one stream.

Each of them needs a track, and the time to assign tracks grows with the square of their number.
"""
_BASES = get_args(Basis)


def assemble(captures: list[Capture]) -> tuple[Header, Block]:
    """Build a trace whose time 0 is the start of the first task.

    With several captures, each has a rank, which becomes the device of its lanes.
    """
    is_job = len(captures) > 1
    ranks = {capture.rank or 0: capture for capture in captures}
    notes = [note for capture in captures for note in capture.notes]
    base_ns = captures[0].base_ns
    for capture in captures:
        _shift(capture, capture.base_ns - base_ns)
    for rank, error_ns in collectives.clock_errors(ranks).items():
        _shift(ranks[rank], -error_ns)
        notes.append(
            f"Rank {rank}'s times are moved by {show_time(abs(error_ns))}, so that its "
            "collectives end with the others'. Its clock differs from theirs."
        )
    ids = itertools.count(1)
    tasks = [task for capture in captures for task in _connect(capture, ids)]
    steps = [
        replace(step, rank=rank) if is_job else step
        for rank, capture in ranks.items()
        for step in capture.steps
    ]
    source = max(captures, key=lambda capture: len(capture.slices)).source
    if not tasks and not steps:
        raise ValueError(f"this is {source}, but it has no task of a device")
    groups = Groups(ranks, collectives.match_ranks(ranks))
    origin_ns = min((task.start_ns for task in tasks), default=0)
    builder = _BlockBuilder(origin_ns, groups)
    for rank, capture in ranks.items():
        builder.add(capture, rank if is_job else None)
    block = builder.block
    block.memory.sort(key=attrgetter("ns"))
    if not tasks:
        block = Block()
        notes.append("The file has only totals. A rank's figures are the sums over its steps.")
    devices = [lane.device or 0 for lane in block.lanes] + [step.rank for step in steps]
    is_simulated = any(each.basis != "measured" for each in tasks) or captures[0].is_simulated
    header = Header(
        chip={"name": captures[0].chip or "an unnamed chip"},
        devices=max(devices) + 1,
        seed=0,
        source=f"{source} of {len(ranks)} ranks" if is_job else source,
        times="simulated" if is_simulated else "measured",
        origin_ns=base_ns + origin_ns,
        totals={} if is_job and tasks else captures[0].totals or longest_ranks_totals(steps),
        notes=[*dict.fromkeys(notes), *_notes(ranks, tasks)],
        steps=steps,
        links=groups.links(),
    )
    return header, block


def _shift(capture: Capture, ns: int) -> None:
    if ns:
        for each in capture.slices:
            each.start_ns += ns
            each.end_ns += ns
        capture.memory = [replace(change, ns=change.ns + ns) for change in capture.memory]


def _connect(capture: Capture, ids: Iterator[int]) -> list[Slice]:
    """Number a rank's slices, link them to each other, and return its tasks."""
    capture.slices.sort(key=attrgetter("start_ns", "end_ns"))
    for each, id in zip(capture.slices, ids, strict=False):
        each.id = id
    tasks = [each for each in capture.slices if each.lane.kind == "stream" and each.kind != "mark"]
    threads = connect_host(capture.slices, tasks)
    devices = defaultdict(list)
    for task in tasks:
        devices[task.lane.device].append(task)
    for own in devices.values():
        collectives.attach_parts(own)
        infer_stream_waits([task for task in own if not task.collective])
    infer_host_waits(threads, [task for task in tasks if not task.collective])
    return tasks


def _notes(ranks: Mapping[int, Capture], tasks: list[Slice]) -> Iterator[str]:
    if guessed := sum(each.inferred for capture in ranks.values() for each in capture.slices):
        yield f"Dependencies that are inferred from times, and marked so: {guessed}."
    if early := sum(bool(t.launch and t.start_ns < t.launch.start_ns) for t in tasks):
        yield f"The host's clock disagrees: {early} tasks start before their launch."
    firsts = [own.slices[0].start_ns for own in ranks.values() if own.slices]
    lasts = (max(each.end_ns for each in own.slices) for own in ranks.values() if own.slices)
    if len(firsts) > 1 and max(firsts) > min(lasts):
        yield "Some ranks' times do not overlap at all, so these may not be profiles of one job."
    without = [r for r, own in ranks.items() if not any(s.kind == "kernel" for s in own.slices)]
    if tasks and without:
        yield f"The files have no kernels of {name_ranks(without)}."


class _BlockBuilder:
    def __init__(self, origin_ns: int, groups: Groups) -> None:
        self.block = Block(sites=[Site("<unknown>", 0, "", "")])
        self._origin_ns = origin_ns
        self._groups = groups
        self._sites: dict[SourceLine | None, int] = {None: 0}

    def add(self, capture: Capture, rank: int | None) -> None:
        """Add a capture's lanes. If `rank` is given, they become those of that rank."""
        by_lane = defaultdict[Lane, list[Slice]](list)
        for each in capture.slices:
            by_lane[each.lane].append(each)
        devices = {lane.device for lane in by_lane if lane.device is not None}
        own_device = min(devices, default=0)
        for lane in sorted(by_lane, key=lambda lane: (lane.device or 0, len(lane.name), lane.name)):
            slices = by_lane[lane]
            for track in [slices] if lane.kind == "host" else _tracks(slices):
                self.block.spans += self._spans(track, len(self.block.lanes))
                self.block.lanes.append(_lane_of_rank(lane, rank, own_device))
        for change in capture.memory:
            # An older timeline calls every device 0, although its memory records do not.
            device = change.device if change.device in devices else own_device
            ns = change.ns - self._origin_ns
            self.block.memory.append(
                MemoryChange(ns, device if rank is None else rank, change.bytes, change.name)
            )

    def _site(self, line: SourceLine) -> int:
        if line not in self._sites:
            self._sites[line] = len(self.block.sites)
            self.block.sites.append(Site(*line, "", ""))
        return self._sites[line]

    def _spans(self, slices: Iterable[Slice], lane: int) -> Iterator[Span]:
        origin_ns = self._origin_ns
        for each in slices:
            start = each.start_ns - origin_ns
            end = each.end_ns - origin_ns
            site = self._site(each.line) if each.line else 0
            if each.kind in ("range", "mark") or (each.kind == "host" and not each.after):
                yield Span(each.id, each.name, each.kind, lane, start, end, site)
                continue
            head = each.id, each.name, each.kind, lane, start, end, site
            after = tuple([other.id for other in each.after]) + each.peer_ids
            if each.kind == "host":
                yield Span(*head, after=after, inferred=each.inferred)
            elif each.kind == "blocked":
                yield Span(
                    *head,
                    None,
                    start,
                    end,
                    "device",
                    after,
                    inferred=each.inferred,
                    operator=each.operator,
                )
            else:
                parent = each.collective or each.launch
                cost = _cost(each)
                yield Span(
                    *head,
                    stream=each.lane.name,
                    queued_ns=None if each.queued_ns is None else each.queued_ns - origin_ns,
                    cause="event" if after else None,
                    after=after,
                    parent=parent.id if parent else None,
                    cost=cost,
                    detail=each.detail,
                    inferred=each.inferred,
                    operator=each.operator,
                    vendor=self._facts(each, cost),
                )

    def _facts(self, task: Slice, cost: Cost) -> VendorFacts | None:
        if task.kind == "collective":
            absent = self._groups.absent_wait(task, cost.ns)
            return VendorFacts("", "", "", task.step, collectives.group_of(task), *absent)
        if task.type or task.step is not None:
            return VendorFacts(task.type, task.dtypes, task.formats, task.step)
        return None


def _cost(task: Slice) -> Cost:
    """A task's own time leaves out any wait for an event, or for the profile's other ranks."""
    ns = task.end_ns - (task.start_ns if task.arrived_ns is None else task.arrived_ns)
    if task.kind == "wait" and task.after:
        ns = 0
    basis = cast(Basis, task.basis if task.basis in _BASES else "given")
    return Cost(ns, basis, task.resource, 0, 0, task.copied_bytes)


def _lane_of_rank(lane: Lane, rank: int | None, own_device: int) -> Lane:
    if rank is None:
        return lane
    if lane.kind == "host":
        return replace(lane, name=f"{lane.name} (rank {rank})")
    suffix = "" if lane.device == own_device else f" (on device {lane.device})"
    return replace(lane, name=lane.name + suffix, device=rank)


def _tracks(tasks: list[Slice]) -> list[list[Slice]]:
    """Split a stream's tasks into tracks in which none overlap.

    The parts of a collective overlap on one stream, and some tables name no stream.
    """
    if all(before.end_ns <= task.start_ns for before, task in itertools.pairwise(tasks)):
        return [tasks]
    ends = sorted(each.end_ns for each in tasks)
    for task, end_ns in zip(tasks[_MAX_AT_ONCE:], ends, strict=False):
        if task.start_ns < end_ns:
            raise ValueError(
                f"expected at most {_MAX_AT_ONCE} tasks at once on stream {task.lane.name}, "
                f"found more at {task.name!r}"
            )
    return cast(list[list[Slice]], split_into_tracks(cast(Any, tasks)))
