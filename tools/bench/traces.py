"""How fast a large trace loads and is analysed, beside msgspec decoding it and nothing else."""

import statistics
import tempfile
from pathlib import Path

import msgspec
from rich.console import RenderableType

from ...scheduler.api import get_device
from ...scheduler.simulation import Simulation
from ...scheduler.trace.model import Span
from ...scheduler.trace.trace import Trace
from ..terminal import table
from .speed import cpu_seconds

_SPANS, _STREAMS = 1_000_000, 8


def trace_of(spans: int) -> Trace:
    """Each step makes a call and a task, and every tenth a record and a wait with their calls."""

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


def _loading(rounds: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        trace, path = trace_of(_SPANS), Path(folder, "large.npt")
        trace.save(path)
        encoded = msgspec.msgpack.encode(trace._body.spans)
        del trace
        works = (
            lambda: msgspec.msgpack.decode(encoded, type=list[Span]),
            lambda: Trace.load(path).summary(),
        )
        samples = [[cpu_seconds(work) for work in works] for _ in range(rounds)]
    decoding, loading = map(statistics.median, zip(*samples, strict=True))
    return decoding, loading


def report(rounds: int) -> RenderableType:
    grid, (decoding, loading) = table("traces", ">CPU", ">ratio"), _loading(rounds)
    grid.add_row(f"msgspec decodes {_SPANS:,} spans", f"{decoding:.2f} s", "1.00")
    grid.add_row("  loading and summarising them", f"{loading:.2f} s", f"{loading / decoding:.2f}")
    small, large = (cpu_seconds(trace_of(spans).explain) for spans in (20_000, 200_000))
    grid.add_row("explain, on 20,000 spans", f"{small:.2f} s", "1.00")
    grid.add_row("  on 200,000", f"{large:.2f} s", f"{large / small:.2f}")
    return grid
