"""Reads the vendor's analysis of collectives: communication.json and communication_matrix.json."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from ....scheduler.io.files import json_text
from ....scheduler.trace.model import Lane
from .capture import Capture, Slice, Traffic, step_number
from .memory import megabytes
from .times import nanoseconds, parse_times

SOURCE = "an Ascend analysis of communication"
_LINKS = ("HCCS", "RDMA", "PCIE", "SIO")
"""The kinds of link. The files also have "SDMA", which is the sum of those inside a server."""
_MOST_LINKS = 16


class Transit(Struct):
    """What crossed a link, or all the links of one kind."""

    megabytes: float = field(name="Transit Size(MB)")
    milliseconds: float = field(name="Transit Time(ms)")
    link: str = field(default="", name="Transport Type")

    @property
    def bytes(self) -> int:
        return megabytes(self.megabytes, 10**6)

    @property
    def ns(self) -> int:
        return nanoseconds(self.milliseconds * 1000, "a transit time")


class Collective(NamedTuple):
    name: str
    group: str
    step: int | None
    start_us: Any
    milliseconds: Any
    transits: dict[str, Transit]
    transit_ms: Any = 0
    """The time in which any link was busy. Some versions leave it 0."""


class _Entry(Struct):
    times: dict[str, Any] = field(name="Communication Time Info")
    links: dict[str, dict[str, Any]] = field(default={}, name="Communication Bandwidth Info")


def read_communication(data: bytes) -> Capture:
    """Read communication.json."""
    found = []
    try:
        for step, name, group, content in _entries(data):
            entry = msgspec.convert(content, _Entry)
            links = {name: each for name, each in entry.links.items() if each and name in _LINKS}
            transits = msgspec.convert(links, dict[str, Transit], strict=False)
            start = entry.times.get("Start Timestamp(us)")
            elapsed = msgspec.convert(entry.times.get("Elapse Time(ms)"), float, strict=False)
            transit = msgspec.convert(entry.times.get("Transit Time(ms)", 0), float, strict=False)
            found.append(Collective(name, group, step, start, elapsed, transits, transit))
    except msgspec.DecodeError as error:
        raise ValueError(f"expected the form of communication.json: {error}") from None
    return capture_of(found)


def capture_of(collectives: Iterable[Collective]) -> Capture:
    """Make a slice of each collective. Their traffic does not say which rank it came from."""
    capture = Capture(SOURCE)
    for each in collectives:
        times = parse_times(each.start_us, float(each.milliseconds) * 1000)
        task = Slice(each.name, "collective", Lane("communication", "stream", 0), *times)
        task.group = each.group
        task.step = each.step
        used = {link: t for link, t in each.transits.items() if link in _LINKS and t.bytes}
        if used:
            busy_ns = max(nanoseconds(float(each.transit_ms or 0) * 1000, "a transit time"), 0)
            on_links_ns = sum(transit.ns for transit in used.values())
            # Some versions count only a stray few bytes in the first, so the second checks it.
            task.transfer_ns = busy_ns if busy_ns * _MOST_LINKS >= on_links_ns else on_links_ns
            task.copied_bytes = sum(transit.bytes for transit in used.values())
        capture.slices.append(task)
        capture.traffic += (
            Traffic(each.group, each.step, None, link, 1, transit.bytes, transit.ns)
            for link, transit in used.items()
        )
    return capture


def read_matrix(data: bytes, capture: Capture) -> None:
    """Read communication_matrix.json into the capture of the communication.json beside it."""
    try:
        links = [
            (step, name, group, pair, transit)
            for step, name, group, content in _entries(data)
            for pair, transit in msgspec.convert(content, dict[str, Transit], strict=False).items()
        ]
    except msgspec.DecodeError as error:
        raise ValueError(f"expected the form of communication_matrix.json: {error}") from None
    use_matrix(capture, links)


def use_matrix(
    capture: Capture, links: Iterable[tuple[int | None, str, str, str, Transit]]
) -> None:
    """Replace the capture's traffic with that of each pair of ranks, such as "0-1".

    The matrix sums each kind of collective under a name such as "allreduce-total". It lists sends
    and receives one by one.
    """
    counts = Counter((each.step, each.group) for each in capture.slices)
    traffic = []
    for step, name, group, pair, transit in links:
        is_sample = re.search(r"-(top|middle|bottom)\d*$", name)
        if not is_sample and (ranks := re.fullmatch(r"(\d{1,6})-(\d{1,6})", pair)):
            own, peer = map(int, ranks.groups())
            capture.rank_in_group[group] = own
            count = counts[step, group] if name.endswith("-total") else 1
            if own != peer and transit.bytes:
                kind = transit.link
                traffic.append(Traffic(group, step, peer, kind, count, transit.bytes, transit.ns))
    capture.traffic = traffic or capture.traffic


def _entries(data: bytes) -> Iterator[tuple[int | None, str, str, Any]]:
    """Yield the step, name, group and content of each entry, without the vendor's grand totals."""
    decoder = msgspec.json.Decoder(dict[str, dict[str, dict[str, Any]]], float_hook=str)
    for step, sections in decoder.decode(json_text(data)).items():
        for entries in sections.values():
            for title, content in entries.items():
                name, _, group = title.partition("@")
                if not name.startswith("Total"):
                    yield step_number(step), name, group, content
