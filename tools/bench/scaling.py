"""Measures how time and memory grow with ten times as many tasks, tensors, streams and so on."""

import functools
import tracemalloc
from collections.abc import Callable, Iterator

from ...kernels import library
from ...scheduler.api.functions import get_device
from ...scheduler.api.group import group
from ...scheduler.api.simulation import Simulation
from .measure import Figure, medians, timed
from .speed import TILE, tasks_that_write
from .traces import trace_of

Work = Callable[[], object]


async def _live_tensors(count: int) -> None:
    device = get_device()
    tensors = [device.empty(64, "float32") for _ in range(count)]
    for tensor in tensors:
        device.default_stream.fill(tensor, 0)
    await device


async def _streams(count: int) -> None:
    """Fork `count` streams from the default one. Each writes its own rows, and then joins it."""
    device = get_device()
    main = device.default_stream
    rows = device.empty((count, 8, 64), "float32")
    sides = [device.stream() for _ in range(count)]
    for side, own in zip(sides, rows, strict=True):  # type: ignore[call-overload]
        side.wait(main)
        for row in own:
            side.task("work", 100, writes=[row], cores=1)
    for side in sides:
        main.wait(side)
    main.task("total", 100, reads=[rows])
    await device


async def _tiles(count: int) -> None:
    device = get_device()
    x, y = (device.empty(count * TILE, "float32") for _ in range(2))
    device.default_stream.fill(x, 1)
    library.add[8](x, x, y, TILE)
    await device


def _all_reducing(devices: int) -> Work:
    def work() -> None:
        with Simulation(devices=devices, values=False):
            world = group(range(devices))
            tensors = [device.empty(64, "float32") for device in world.devices]
            for device, tensor in zip(world.devices, tensors, strict=True):
                device.default_stream.fill(tensor, 0)
            for tensor in tensors * 50:
                world.all_reduce(tensor)

    return work


def _running(program: Callable[[int], object], count: int) -> Work:
    return lambda: Simulation().run(program, count)  # type: ignore[arg-type]


def _explaining(spans: int) -> Work:
    return trace_of(spans).explain


# For each case: a function that prepares the work for a given count, and the smaller count.
_CASES: dict[str, tuple[Callable[[int], Work], int]] = {
    "tasks": (functools.partial(_running, tasks_that_write), 4000),
    "live tensors": (functools.partial(_running, _live_tensors), 2000),
    "streams": (functools.partial(_running, _streams), 150),
    "devices in all-reduces": (_all_reducing, 12),
    "tiles": (functools.partial(_running, _tiles), 200),
    "spans, explained": (_explaining, 5000),
}


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def figures(rounds: int) -> Iterator[Figure]:
    for name, (prepare, count) in _CASES.items():
        works = prepare(count), prepare(10 * count)
        small, large = medians(rounds, *map(timed, works))
        yield Figure(f"{10 * count:,} {name} / a tenth", small, large, 13)
        small, large = map(_peak_bytes, works)
        yield Figure("  their peak memory", small, large, 13, in_bytes=True)
