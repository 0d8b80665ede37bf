"""The collectives of a trace, each with all its ranks, and what they moved over which links."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ....scheduler.trace.model import LinkUse, Span
from ....scheduler.trace.trace import Trace, header_of

Meeting = list[Span]
"""One collective: its span on each of the ranks that the trace has."""


class CollectiveUse(Struct, frozen=True):
    """The total of one rank's collectives of one kind.

    Attributes:
        name: The kind of collective, such as "all_reduce" or "hcom_allReduce".
        device: The rank.
        count: The number of collectives.
        bytes: Their size, or 0 if a profile does not give it.
        waiting_ns: The time in which they waited for other ranks, or for their links.
        transfer_ns: The rest of their time. In a profile that lacks both a rank and the details of
            its transfers, this includes the wait for that rank.
    """

    name: str
    device: int
    count: int
    bytes: int
    waiting_ns: int
    transfer_ns: int


@functools.lru_cache(4096)
def kind_of_collective(name: str) -> str:
    """Take the numbers off a name such as "hcom_allReduce__586_0_1", or NCCL's arguments."""
    return re.sub(r"(?<=[A-Za-z])_+\d+_\d+(_\d+)?$|(?<=\w)\(nccl.*", "", name)


def common_name(span: Span) -> str:
    """Return the name under which a span is added up with others."""
    return kind_of_collective(span.name) if span.kind == "collective" else span.name


def find_meetings(trace: Trace, collectives: Iterable[Span]) -> list[Meeting]:
    """The last rank to arrive names all the others in its `after`, and they name only it."""
    by_id = {span.id: span for span in collectives}
    peers = {
        span.id: [
            by_id[id]
            for id in span.after
            if id in by_id and trace.lanes[by_id[id].lane].device != trace.lanes[span.lane].device
        ]
        for span in by_id.values()
    }
    meetings = []
    placed: set[int] = set()
    for id in sorted(peers, key=lambda id: -len(peers[id])):
        if id not in placed:
            members = [by_id[id], *(each for each in peers[id] if each.id not in placed)]
            placed.update(each.id for each in members)
            meetings.append(members)
    return sorted(meetings, key=lambda members: (members[0].end_ns, members[0].id))


def absent_wait_ns(collective: Span) -> int:
    """Return the part of a collective's cost in which it waited for ranks outside the profile."""
    if not (collective.vendor and collective.cost):
        return 0
    return min(collective.vendor.absent_wait_ns, collective.cost.ns)


def transfer_ns(collective: Span) -> int:
    own_ns = collective.cost.ns if collective.cost else 0
    return min(own_ns - absent_wait_ns(collective), collective.duration_ns)


def group_name(trace: Trace, members: Meeting) -> str:
    """Return a profile's name for the group, or else a name that lists its ranks."""
    if (facts := members[0].vendor) and facts.group:
        return facts.group
    return ",".join(map(str, sorted(trace.lanes[each.lane].device or 0 for each in members)))


def collective_uses(trace: Trace, collectives: Iterable[Span]) -> Iterator[CollectiveUse]:
    groups = defaultdict(list)
    for span in collectives:
        groups[kind_of_collective(span.name), trace.lanes[span.lane].device or 0].append(span)
    for (name, device), spans in sorted(groups.items()):
        size = sum(span.cost.copied_bytes for span in spans if span.cost)
        transfer = sum(map(transfer_ns, spans))
        waiting = sum(span.duration_ns for span in spans) - transfer
        yield CollectiveUse(name, device, len(spans), size, waiting, transfer)


def link_uses(trace: Trace, meetings: Iterable[Meeting]) -> list[LinkUse]:
    """Return what a profiler measured on each link, or what a simulation's collectives moved."""
    if header_of(trace).source:
        return header_of(trace).links
    sums = defaultdict[tuple[int, int | None, str, str], list[int]](lambda: [0, 0, 0])
    for members in meetings:
        group = group_name(trace, members)
        for span, peer, kind, size in modelled_traffic(trace, members):
            total = sums[trace.lanes[span.lane].device or 0, peer, kind, group]
            total[0] += 1
            total[1] += size
            total[2] += transfer_ns(span)
    return [LinkUse(*key, None, *total) for key, total in sums.items()]


def modelled_traffic(trace: Trace, members: Meeting) -> Iterator[tuple[Span, int | None, str, int]]:
    """Yield each rank's span with a peer, the kind of their link, and the bytes on it.

    Inside a server, the bytes spread evenly over the links to the other ranks. If the collective
    spans servers, all of a rank's bytes are put under RDMA. A link to a switch carries the bytes
    for every peer, so it has no one peer unless there are only two ranks.
    """
    ranks = [trace.lanes[each.lane].device or 0 for each in members]
    cards = trace.chip.get("server_cards")
    servers = {rank // cards if isinstance(cards, int) and cards > 0 else 0 for rank in ranks}
    for span, rank in zip(members, ranks, strict=True):
        if not (len(members) > 1 and span.cost and (size := span.cost.copied_bytes)):
            continue
        if len(servers) > 1 or trace.chip.get("link_is_switched"):
            kind = "RDMA" if len(servers) > 1 else "HCCS"
            yield span, sum(ranks) - rank if len(ranks) == 2 else None, kind, size
        else:
            share = size // (len(ranks) - 1)
            yield from ((span, peer, "HCCS", share) for peer in ranks if peer != rank)
