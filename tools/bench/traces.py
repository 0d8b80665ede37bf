"""Measures loading and summarising a large trace, against only decoding it with msgspec."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...scheduler.api.functions import get_device
from ...scheduler.api.simulation import Simulation
from ...scheduler.trace.model import Span
from ...scheduler.trace.trace import Trace, body_of
from .measure import Figure, medians, timed

_SPANS = 1_000_000
_STREAMS = 8


def trace_of(spans: int) -> Trace:
    """Return the trace of a run with about this many spans.

    Each step makes a call and a task. Every tenth also makes a record and a wait, each with its
    call, so ten steps make 24 spans.
    """

    async def main() -> None:
        streams = [get_device().stream() for _ in range(_STREAMS)]
        for step in range(spans * 10 // 24):
            stream = streams[step % _STREAMS]
            stream.task(f"work{step % 7}", 20 + step % 50, cores=step % 3 * 8)
            if step % 10 == 0:
                stream.wait(streams[(step + 3) % _STREAMS])
        await get_device()

    sim = Simulation(check="off")
    sim.run(main)
    return sim.trace


def figures(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        trace = trace_of(_SPANS)
        path = Path(folder, "large.npt")
        trace.save(path)
        encoded = msgspec.msgpack.encode(body_of(trace).spans)
        del trace
        decoding, loading = medians(
            rounds,
            timed(lambda: msgspec.msgpack.decode(encoded, type=list[Span])),
            timed(lambda: Trace.load(path).summary()),
        )
    yield Figure(f"Summarising {_SPANS:,} saved spans / decoding", decoding, loading, 3)
