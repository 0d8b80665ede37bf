"""npuloop's own speed, as ratios of CPU time to a baseline that is measured in the same run."""

import gc
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import simpy
from rich.console import Group, RenderableType

from ...kernels import library
from ...scheduler.api import get_device
from ...scheduler.simulation import Simulation
from ..terminal import table

_STREAMS, _STEPS = 8, 5000
_TILES, _TILE = 2048, 8192


def _duration_us(step: int, stream: int) -> int:
    return 100 + 7 * stream + step % 13


def _bare_queues() -> None:
    """The baseline: the same tasks in SimPy, with no host, values, checks or trace."""
    world = simpy.Environment()
    queues = [simpy.Store(world) for _ in range(_STREAMS)]

    def serve(queue: simpy.Store) -> Generator[simpy.Event, Any, None]:
        while True:
            us = yield queue.get()
            yield world.timeout(us)

    for queue in queues:
        world.process(serve(queue))
    for step in range(_STEPS):
        for index, queue in enumerate(queues):
            queue.put(_duration_us(step, index))
    world.run()


async def _opaque_tasks() -> None:
    device = get_device()
    streams = [device.stream() for _ in range(_STREAMS)]
    for step in range(_STEPS):
        for index, stream in enumerate(streams):
            stream.task("work", _duration_us(step, index))
    await device


async def _tasks_that_write() -> None:
    device = get_device()
    streams = [device.stream() for _ in range(_STREAMS)]
    rows = device.empty((_STEPS * _STREAMS, 64), "float32")
    for step in range(_STEPS):
        for index, stream in enumerate(streams):
            stream.task("work", _duration_us(step, index), writes=[rows[step * _STREAMS + index]])
    await device


_WORK: dict[str, Callable[[], object]] = {
    "SimPy's bare queues": _bare_queues,
    "npuloop, trace on": lambda: Simulation(check="off").run(_opaque_tasks),
    "  and checks on": lambda: Simulation().run(_opaque_tasks),
    "  and a new row written by each": lambda: Simulation().run(_tasks_that_write),
}


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def _tile_add() -> tuple[float, float]:
    """Only the launch is timed, not the uploads."""
    values = np.ones(_TILES * _TILE, np.float32)
    with Simulation():
        device = get_device()
        x, y, z = (
            device.tensor(values),
            device.tensor(values),
            device.empty(values.shape, "float32"),
        )
        kernel = cpu_seconds(lambda: (library.add[48](x, y, z, _TILE), device.synchronize()))
    other = values.copy()
    return cpu_seconds(lambda: np.add(values, other)), kernel


def report(rounds: int) -> RenderableType:
    # Interleaved, so that a machine that speeds up or slows down affects all alike.
    samples = [[cpu_seconds(work) for work in _WORK.values()] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*samples, strict=True)]
    tasks = _STREAMS * _STEPS
    grid = table(f"{tasks:,} tasks on {_STREAMS} streams", ">CPU a task", ">ratio")
    for name, seconds in zip(_WORK, medians, strict=True):
        grid.add_row(name, f"{seconds / tasks * 1e6:.2f} us", f"{seconds / medians[0]:.2f}")
    plain, tiled = map(statistics.median, zip(*(_tile_add() for _ in range(rounds)), strict=True))
    adds = table(f"{_TILES:,} tiles of {_TILE:,} float32", ">CPU", ">ratio")
    adds.add_row("one np.add", f"{plain * 1e3:.0f} ms", "1.00")
    adds.add_row(
        "the tile kernel, values and checks on", f"{tiled * 1e3:.0f} ms", f"{tiled / plain:.2f}"
    )
    return Group(grid, "", adds)
