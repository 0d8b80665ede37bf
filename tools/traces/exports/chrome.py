"""Pieces of the Chrome trace event format, which the Perfetto and Ascend exports both write."""

from decimal import Decimal
from typing import Any

import msgspec

Event = dict[str, Any]

encode_json = msgspec.json.Encoder(decimal_format="number").encode


def microseconds(ns: int) -> Decimal:
    """Convert a time exactly, which a float could not."""
    return Decimal(ns).scaleb(-3)


def metadata_event(what: str, text: str, pid: int, tid: int = 0, field: str = "name") -> Event:
    """Return an event that names or labels a process or a thread."""
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {field: text}}
