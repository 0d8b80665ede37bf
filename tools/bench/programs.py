"""The small programs that the benchmarks time, and whose Python calls the tests count."""

import random

from ... import ops
from ...kernels import library
from ...scheduler.api.functions import get_device
from ...scheduler.api.group import group
from ...scheduler.api.simulation import Simulation

STREAMS = 8
TILE = 8192


def duration_us(step: int, stream: int) -> int:
    return 100 + 7 * stream + step % 13


async def opaque_tasks(count: int) -> None:
    """Queue tasks that take time and touch no memory."""
    device = get_device()
    streams = [device.stream() for _ in range(STREAMS)]
    for step in range(count // STREAMS):
        for index, stream in enumerate(streams):
            stream.task("work", duration_us(step, index))
    await device


async def tasks_that_write(count: int) -> None:
    """Queue `count` tasks, each of which writes its own row of one tensor."""
    device = get_device()
    streams = [device.stream() for _ in range(STREAMS)]
    rows = device.empty((count, 64), "float32")
    for step in range(count // STREAMS):
        for index, stream in enumerate(streams):
            stream.task("work", duration_us(step, index), writes=[rows[step * STREAMS + index]])
    await device


async def small_operators(count: int) -> None:
    """Launch a chain of small operators, each with a new output. No input is a known value."""
    device = get_device()
    stream = device.stream()
    x, y = (device.empty((16, 64), "float32") for _ in range(2))
    stream.task("load", 1, writes=[x, y], run=lambda *arrays: [each.fill(1) for each in arrays])
    for _ in range(count):
        x = ops.add(x, y, stream=stream)
    await stream


async def tiles(count: int) -> None:
    device = get_device()
    x, y = (device.empty(count * TILE, "float32") for _ in range(2))
    device.default_stream.fill(x, 1)
    library.add[8](x, x, y, TILE)
    await device


async def live_tensors(count: int) -> None:
    device = get_device()
    tensors = [device.empty(64, "float32") for _ in range(count)]
    for tensor in tensors:
        device.default_stream.fill(tensor, 0)
    await device


async def forked_streams(count: int) -> None:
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


async def growing_sequences(count: int) -> None:
    """Four sequences share one cache on two streams. Each step reads all of its sequence."""
    device = get_device()
    streams = [device.stream(), device.stream()] * 2
    cache = device.empty((4, count, 64), "float16")
    for step in range(count):
        for sequence, stream in enumerate(streams):
            stream.task("append", 5, writes=[cache[sequence, step]])
            stream.task("attend", 5, reads=[cache[sequence, : step + 1]])
    await device


async def scattered_pages(count: int) -> None:
    """Write half the pages of a cache in a random order, and read a part of each."""
    device = get_device()
    streams = [device.stream() for _ in range(4)]
    cache = device.empty((2 * count, 16, 64), "float16")
    for at, page in enumerate(random.Random(0).sample(range(2 * count), count)):
        streams[at % 4].task("write", 5, writes=[cache[page]])
        streams[at % 4].task("read", 5, reads=[cache[page, :8]])
    await device


async def racing_steps(count: int) -> None:
    """Each read races with many earlier writes, and each write with many earlier reads."""
    device = get_device()
    writer, reader = device.stream(), device.stream()
    rows = device.empty((count, 64), "float16")
    for step in range(count):
        writer.task("write", 5, writes=[rows[step]])
        reader.task("read", 5, reads=[rows[step // 2 :]])
    await device


def all_reduces(devices: int) -> None:
    with Simulation(devices=devices, values=False):
        world = group(range(devices))
        tensors = [device.empty(64, "float32") for device in world.devices]
        for device, tensor in zip(world.devices, tensors, strict=True):
            device.default_stream.fill(tensor, 0)
        for tensor in tensors * 50:
            world.all_reduce(tensor)
