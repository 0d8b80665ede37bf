"""Reads files of Chrome trace events, which both Ascend's profiler and Kineto write."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ....scheduler.io.files import json_text
from .assembly import parse_times

Event = dict[str, Any]
# Half of a surrogate pair is valid JSON, but can be neither printed nor saved.
_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(?P<half>u[dD][89a-fA-F]\w\w))")


def parse(data: bytes) -> tuple[dict[str, Any], list[Event]]:
    """Return the file's top-level fields, and its events."""
    text = _ESCAPES.sub(
        lambda found: r"\ufffd" if found["half"] else found[0], json_text(data)
    ).strip()
    if text.startswith("[") and not text.endswith("]"):
        text = text.rstrip(",") + "]"  # torch_npu can leave the array unclosed
    try:
        content = json.loads(text, parse_float=str, strict=False)  # a float would round a time
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON, but it is damaged or cut short: {error}") from None
    about = content if isinstance(content, dict) else {}
    events = content.get("traceEvents") if isinstance(content, dict) else content
    if not isinstance(events, list) or not all(isinstance(each, dict) for each in events):
        raise ValueError("expected a list of trace events, alone or as traceEvents")
    return about, events


def event_args(event: Event) -> dict[str, Any]:
    return found if isinstance(found := event.get("args"), dict) else {}


def metadata(events: list[Event], name: str, field: str) -> dict[Any, str]:
    """Return one field of each metadata event of this name.

    The key is the process id, or for a thread's metadata the pair of process id and thread id.
    """
    found = {}
    for event in events:
        if event.get("ph") == "M" and event.get("name") == name:
            pid, tid = thread_of(event)
            key = (pid, tid) if name.startswith("thread") else pid
            found[key] = str(event_args(event).get(field))
    return found


def timed_events(events: list[Event]) -> Iterator[tuple[Event, int, int]]:
    """Yield each complete event, and each pair of a begin and an end, with its start and end."""
    opened: dict[tuple[str, str], list[Event]] = {}
    for number, event in enumerate(events):
        try:
            if (phase := event.get("ph")) == "X":
                yield event, *parse_times(event.get("ts"), event.get("dur", 0))
            elif phase == "B":
                opened.setdefault(thread_of(event), []).append(event)
            elif phase == "E" and opened.get(thread_of(event)):
                first = opened[thread_of(event)].pop()
                start, end = (parse_times(each.get("ts"), 0)[0] for each in (first, event))
                yield first, start, max(start, end)
        except ValueError as error:
            raise ValueError(f"event {number}, {event.get('name')!r}: {error}") from None


def thread_of(event: Event) -> tuple[str, str]:
    """Return the event's process id and thread id."""
    return str(event.get("pid")), str(event.get("tid"))


def count_or_zero(value: Any) -> int:
    """Read a number that only adds detail, so that a missing or malformed one can count as 0."""
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 16 else 0
