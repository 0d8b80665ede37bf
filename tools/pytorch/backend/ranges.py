"""Ranges in the trace that are opened by one call and closed by another."""

import itertools
import re
from typing import NamedTuple

from ....scheduler.api.handles import worker_of
from .state import State
from .streams import stream_with_id


class _OpenRange(NamedTuple):
    name: str
    site: int
    start_ns: int
    detail: str


class _OpenRanges(dict[int, _OpenRange]):
    def __init__(self) -> None:
        self.ids = itertools.count(1)


def open_range(state: State, name: str, domain: str = "", on: tuple[int, int] | None = None) -> int:
    """Return an id for `close_range`. A range of mstx has a domain, and may be `on` a stream."""
    runtime = state.runtime
    detail = f"mstx domain {domain}" if domain else ""
    if on:
        detail += f", stream {worker_of(stream_with_id(state, *on)).lane}"
    opened = state.objects.setdefault(_OpenRanges, _OpenRanges())
    range_id = next(opened.ids)
    opened[range_id] = _OpenRange(name, runtime.sites.caller(1), runtime.clock.now, detail)
    return range_id


def close_range(state: State, range_id: int) -> None:
    """An id that is not open is ignored, as it is by torch_npu."""
    if found := state.objects.get(_OpenRanges, {}).pop(range_id, None):
        with state.runtime.lock:
            state.runtime.record_span(
                found.name, "range", found.site, found.start_ns, detail=found.detail
            )


def domain_and_lane(detail: str) -> tuple[str, int | None]:
    """Read the `detail` of a range: its mstx domain or "", and the lane of its stream."""
    found = re.fullmatch(r"mstx domain (.*?)(?:, stream (\d+))?", detail, re.DOTALL)
    return (found[1], int(found[2]) if found[2] else None) if found else ("", None)
