"""Ceilings on the calls of each hot path. Unlike a time, a count is the same on any machine."""

import importlib.util
import sys

import pytest

import npuloop as npu
from npuloop.kernels import library
from npuloop.tools.bench import programs


def calls_in(work):
    """Count the calls of Python functions, and of built-in ones."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def calls_for_each(program, size, **options):
    """Return what one more unit of work costs at this size, so that starting up does not count."""
    _, once, twice = (
        calls_in(lambda count=count: npu.Simulation(**options).run(program, count))
        for count in (8, size, 2 * size)
    )
    return (twice - once) / size


@pytest.mark.parametrize(
    ("program", "options", "ceiling"),
    [
        (programs.opaque_tasks, {}, 30),
        (programs.tasks_that_write, {}, 40),
        (programs.small_operators, {"values": False}, 100),
        (programs.small_operators, {}, 120),
        (programs.tiles, {}, 320),
    ],
    ids=["a task", "a task that writes", "an operator", "an operator with values", "a tile"],
)
def test_the_calls_of_a_hot_path(program, options, ceiling):
    assert calls_for_each(program, 200, **options) <= ceiling


async def moving_windows(count):
    """One stream appends to a strided cache, and another reads windows of it that grow."""
    dev = npu.get_device()
    writer, reader = dev.stream(), dev.stream()
    cache = dev.empty((count, 2, 64), "float16")
    writer.fill(cache, 0)
    for step in range(count):
        writer.task("append", 5, writes=[cache[step, 0]])
        reader.wait(writer)
        reader.task("attend", 50, reads=[cache[: step + 1, 0], cache[step // 2 : step + 1, 1]])
    await dev


@pytest.mark.parametrize(
    "program",
    [programs.growing_sequences, programs.scattered_pages, programs.racing_steps, moving_windows],
)
def test_a_step_costs_no_more_in_a_longer_loop(program):
    short, long = (
        calls_for_each(program, size, values=False, check="collect") for size in (100, 600)
    )
    assert long < 1.3 * short


def test_a_later_replay_of_a_tile_kernel_does_not_grow_with_its_tiles():
    with npu.Simulation(values=False):
        dev = npu.get_device()
        stream, x, y = dev.stream(), dev.empty(2**22, "float32"), dev.empty(2**22, "float32")
        stream.fill(x, 1)
        with stream.capture() as graph:
            library.add[48](x, x, y, 8192, stream=stream)
        first, later = (
            calls_in(lambda: (stream.replay(graph), stream.synchronize())) for _ in range(2)
        )
    assert later < first / 200


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs torch")
@pytest.mark.npu(values=False)
def test_the_calls_of_a_torch_operator(sim):
    import torch
    import torch_npu  # noqa: F401

    from npuloop.tools.bench.llama import Llama

    with torch.device("npu"):
        model = Llama(layers=2)
    model.step()
    torch.npu.synchronize()
    operators = len(sim.trace.select(kind="host"))
    calls = calls_in(lambda: (model.step(), torch.npu.synchronize()))
    assert calls / (len(sim.trace.select(kind="host")) - operators) <= 300
