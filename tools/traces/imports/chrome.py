"""Reads files of Chrome trace events, which both Ascend's profiler and Kineto write."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ....scheduler.io.files import json_text
from .times import parse_times

Thread = tuple[str, str]
"""A process id and a thread id."""

# Half of a surrogate pair is valid JSON, but can be neither printed nor saved.
_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(?P<half>u[dD][89a-fA-F]\w\w))")
_decode_any = msgspec.json.Decoder(float_hook=str).decode


class Event(Struct, gc=False):
    """One event. A field may hold any JSON, and a number with a fraction is kept as text."""

    ph: Any = None
    name: Any = None
    cat: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = 0
    id: Any = None
    raw_args: Raw = field(default=Raw(b"{}"), name="args")

    @property
    def args(self) -> dict[str, Any]:
        """The event's arguments. They are most of a file, so they are decoded only on demand."""
        found = _decode_any(self.raw_args)
        return found if isinstance(found, dict) else {}

    @property
    def thread(self) -> Thread:
        return str(self.pid), str(self.tid)


class EventFile(Struct, rename="camel"):
    """The events of a file, with the top-level fields that a reader needs."""

    trace_events: list[Event]
    base_time_nanoseconds: Any = None
    device_properties: Any = None
    distributed_info: Any = None
    profiling_type: Any = None
    npuloop: Any = None


_decode_file = msgspec.json.Decoder(EventFile | list[Event], float_hook=str).decode


def parse(data: bytes) -> EventFile:
    """Decode a file. Raises ValueError if it is not a list of trace events."""
    try:
        try:
            content = _decode_file(data)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            content = _decode_file(_repaired(data))
    except msgspec.DecodeError:
        raise ValueError("expected a list of trace events, alone or as traceEvents") from None
    return content if isinstance(content, EventFile) else EventFile(content)


def _repaired(data: bytes) -> bytes:
    """Rewrite as strict JSON what profilers really write.

    torch_npu can leave its array unclosed, and Kineto puts control characters and NaN in events.
    """
    text = _ESCAPES.sub(
        lambda found: r"\ufffd" if found["half"] else found[0], json_text(data)
    ).strip()
    if text.startswith("[") and not text.endswith("]"):
        text = text.rstrip(",") + "]"
    try:
        content = json.loads(text, parse_float=str, parse_constant=str, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON, but it is damaged or cut short: {error}") from None
    return msgspec.json.encode(content)


def metadata(events: list[Event], name: str, field: str) -> dict[Any, str]:
    """Return one field of each metadata event of this name.

    The key is the process id, or for a thread's metadata the pair of process id and thread id.
    """
    return {
        event.thread if name.startswith("thread") else str(event.pid): str(event.args.get(field))
        for event in events
        if event.ph == "M" and event.name == name
    }


def timed_events(events: list[Event]) -> Iterator[tuple[Event, int, int]]:
    """Yield each complete event, and each pair of a begin and an end, with its start and end."""
    opened: dict[Thread, list[Event]] = {}
    for number, event in enumerate(events):
        try:
            if (phase := event.ph) == "X":
                start, end = parse_times(event.ts, event.dur)
                yield event, start, end
            elif phase == "B":
                opened.setdefault(event.thread, []).append(event)
            elif phase == "E" and opened.get(event.thread):
                first = opened[event.thread].pop()
                start, end = (parse_times(each.ts, 0)[0] for each in (first, event))
                yield first, start, max(start, end)
        except ValueError as error:
            raise ValueError(f"event {number}, {event.name!r}: {error}") from None


def count_or_zero(value: Any) -> int:
    """Read a number that only adds detail, so that a missing or malformed one can count as 0."""
    if type(value) is int:
        return value if 0 <= value < 10**15 else 0
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 16 else 0
