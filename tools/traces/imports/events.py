"""Files of Chrome trace events, which both profilers write."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ....scheduler.io.files import json_text
from .assembly import timed

Event = dict[str, Any]
# Half of a surrogate pair is valid JSON, but can be neither printed nor saved.
_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(?P<half>u[dD][89a-fA-F]\w\w))")


def parse(data: bytes) -> tuple[dict[str, Any], list[Event]]:
    """What the file says of itself, and its events. torch_npu can leave the array unclosed."""
    text = _ESCAPES.sub(
        lambda found: r"\ufffd" if found["half"] else found[0], json_text(data)
    ).strip()
    if text.startswith("[") and not text.endswith("]"):
        text = text.rstrip(",") + "]"
    try:
        whole = json.loads(text, parse_float=str, strict=False)  # a float would round a time
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON, but it is damaged or cut short: {error}") from None
    about, events = (whole, whole.get("traceEvents")) if isinstance(whole, dict) else ({}, whole)
    if not isinstance(events, list) or not all(isinstance(each, dict) for each in events):
        raise ValueError("expected a list of trace events, alone or as traceEvents")
    return about, events


def arguments(event: Event) -> dict[str, Any]:
    return found if isinstance(found := event.get("args"), dict) else {}


def metadata(events: list[Event], name: str, field: str) -> dict[Any, str]:
    """By process, or for a thread's, by process and thread."""
    return {
        (str(e.get("pid")), str(e.get("tid")))
        if name.startswith("thread")
        else str(e.get("pid")): str(arguments(e).get(field))
        for e in events
        if e.get("ph") == "M" and e.get("name") == name
    }


def slices(events: list[Event]) -> Iterator[tuple[Event, int, int]]:
    """Each complete event, and each pair of a beginning and an end, with its times."""
    opened: dict[tuple[str, str], list[Event]] = {}
    for number, event in enumerate(events):
        try:
            if (phase := event.get("ph")) == "X":
                yield event, *timed(event.get("ts"), event.get("dur", 0))
            elif phase == "B":
                opened.setdefault(thread(event), []).append(event)
            elif phase == "E" and opened.get(thread(event)):
                first = opened[thread(event)].pop()
                start, end = (timed(each.get("ts"), 0)[0] for each in (first, event))
                yield first, start, max(start, end)
        except ValueError as error:
            raise ValueError(f"event {number}, {event.get('name')!r}: {error}") from None


def thread(event: Event) -> tuple[str, str]:
    return str(event.get("pid")), str(event.get("tid"))


def whole(value: Any) -> int:
    """A count that only adds detail, so one that is missing or odd is 0."""
    return int(text) if (text := str(value)).isascii() and text.isdigit() and len(text) < 16 else 0
