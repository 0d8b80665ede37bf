"""Writes a trace's collectives as the vendor does: their names, and its two files about them."""

from collections import Counter, defaultdict
from decimal import Decimal
from typing import Any

from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, body_of, extent_of, header_of
from ..analysis.meetings import Meeting, find_meetings, group_name, modelled_traffic, transfer_ns
from ..analysis.windows import StepFinder
from .chrome import encode_json, microseconds

_VENDOR_KINDS = {
    "all_reduce": "allReduce", "all_gather": "allGather", "reduce_scatter": "reduceScatter",
    "all_to_all": "alltoall", "recv": "receive",
}  # fmt: skip


class CollectiveNames:
    """Names each collective by its kind, its group's id and its number in that group."""

    def __init__(self, trace: Trace) -> None:
        collectives = (span for span in body_of(trace).spans if span.kind == "collective")
        self.meetings = find_meetings(trace, collectives)
        self._places: dict[int, tuple[str, int]] = {}
        ids: dict[str, str] = {}
        counts = Counter[str]()
        for members in self.meetings:
            group = ids.setdefault(group_name(trace, members), f"{len(ids) + 1:03}")
            self._places |= dict.fromkeys((each.id for each in members), (group, counts[group]))
            counts[group] += 1

    def group_of(self, span: Span) -> str:
        return self._places[span.id][0]

    def name_of(self, span: Span) -> str:
        if span.name.startswith("hcom_"):
            return span.name
        group, number = self._places[span.id]
        return f"hcom_{_VENDOR_KINDS.get(span.name, span.name)}__{group}_{number}_1"


def communication_files(
    trace: Trace, names: CollectiveNames, rank: int, step_of: StepFinder
) -> dict[str, bytes]:
    """Return communication.json and communication_matrix.json for one rank of a simulated job."""
    if header_of(trace).source:
        return {}
    entries = defaultdict[str, dict[str, dict[str, Any]]](lambda: {"p2p": {}, "collective": {}})
    links = defaultdict[tuple[str, str, str, str, str], Counter[str]](Counter)
    for members in names.meetings:
        for span in (each for each in members if trace.lanes[each.lane].device == rank):
            number = step_of(span)
            step = "step" if number is None else f"step{number}"
            section = "p2p" if span.name in ("send", "recv") else "collective"
            group = names.group_of(span)
            by_kind = defaultdict[str, Counter[str]](Counter)
            for pair, kind, size in _traffic(trace, members, span):
                moved = {"bytes": size, "ns": transfer_ns(span)}
                by_kind[kind].update(moved)
                if pair:
                    total = f"{span.name.replace('_', '')}-total@{group}"
                    links[step, section, total, pair, kind].update(moved)
            entries[step][section][f"{names.name_of(span)}@{group}"] = {
                "Communication Time Info": _times(trace, span),
                "Communication Bandwidth Info": {k: _transit(m) for k, m in by_kind.items()},
            }
    matrix: dict[str, Any] = {step: {"p2p": {}, "collective": {}} for step in entries}
    for (step, section, total, pair, kind), sums in links.items():
        matrix[step][section].setdefault(total, {})[pair] = {"Transport Type": kind} | _transit(
            sums
        )
    files = {"communication.json": entries, "communication_matrix.json": matrix}
    return {name: encode_json(content) for name, content in files.items() if entries}


def _traffic(trace: Trace, members: Meeting, span: Span) -> list[tuple[str, str, int]]:
    """Return a rank's links, each as a pair such as "0-1" of the group's own numbers for ranks."""
    ranks = sorted(trace.lanes[each.lane].device or 0 for each in members)
    own = ranks.index(trace.lanes[span.lane].device or 0)
    return [
        ("" if peer is None else f"{own}-{ranks.index(peer)}", kind, size)
        for each, peer, kind, size in modelled_traffic(trace, members)
        if each is span
    ]


def _milliseconds(ns: int) -> Decimal:
    return Decimal(ns).scaleb(-6)


def _times(trace: Trace, span: Span) -> dict[str, Decimal]:
    waiting = _milliseconds(span.duration_ns - transfer_ns(span))
    return {
        "Start Timestamp(us)": microseconds(span.start_ns - extent_of(trace)[0]),
        "Elapse Time(ms)": _milliseconds(span.duration_ns),
        "Transit Time(ms)": _milliseconds(transfer_ns(span)),
        "Wait Time(ms)": waiting,
        "Synchronization Time(ms)": waiting,
        "Idle Time(ms)": Decimal(0),
    }


def _transit(moved: Counter[str]) -> dict[str, Any]:
    return {
        "Transit Size(MB)": Decimal(moved["bytes"]).scaleb(-6),
        "Transit Time(ms)": _milliseconds(moved["ns"]),
        "Bandwidth(GB/s)": round(moved["bytes"] / max(moved["ns"], 1), 4),
    }
