"""Measures npuloop's own speed against SimPy, numpy and the time that it simulates."""

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import simpy

from ... import ops
from ...device.dtypes import Array
from ...kernels import library
from ...scheduler.api.functions import get_device
from ...scheduler.api.simulation import Simulation
from ..demos import llm, transformer
from .measure import Figure, Timed, medians, timed

_STREAMS = 8
_STEPS = 5000
_TILES = 2048
TILE = 8192
_TOKENS = 200
_MATRIX_SIDE = 2048


def _duration_us(step: int, stream: int) -> int:
    return 100 + 7 * stream + step % 13


def _simpy_queues() -> None:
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
    """Queue tasks that take time and touch no memory."""
    device = get_device()
    streams = [device.stream() for _ in range(_STREAMS)]
    for step in range(_STEPS):
        for index, stream in enumerate(streams):
            stream.task("work", _duration_us(step, index))
    await device


async def tasks_that_write(count: int) -> None:
    """Queue `count` tasks, each of which writes its own row of one tensor."""
    device = get_device()
    streams = [device.stream() for _ in range(_STREAMS)]
    rows = device.empty((count, 64), "float32")
    for step in range(count // _STREAMS):
        for index, stream in enumerate(streams):
            stream.task("work", _duration_us(step, index), writes=[rows[step * _STREAMS + index]])
    await device


def _scheduling(rounds: int) -> Iterator[Figure]:
    count = _STREAMS * _STEPS
    bare, traced, checked, writing = medians(
        rounds,
        timed(_simpy_queues),
        timed(lambda: Simulation(check="off").run(_opaque_tasks)),
        timed(lambda: Simulation().run(_opaque_tasks)),
        timed(lambda: Simulation().run(tasks_that_write, count)),
    )
    yield Figure(f"{count:,} tasks, trace on / SimPy's queues", bare, traced, 0.8)
    yield Figure("  with checks on", bare, checked, 1.5)
    yield Figure("  and a row written by each", bare, writing, 1.5)


def _on_device(launch: Callable[..., object], *arrays: Array) -> Timed:
    """Time `launch` on device copies of `arrays`. The launch and its task count; uploads do not."""

    def seconds() -> float:
        with Simulation():
            device = get_device()
            tensors = [device.tensor(array) for array in arrays]
            return timed(lambda: (launch(*tensors), device.synchronize()))()

    return seconds


def _tile_add(rounds: int) -> Iterator[Figure]:
    """Compare a tile kernel with numpy. Both write to used memory, so page faults hide nothing."""
    x, y, z = np.ones((3, _TILES * TILE), np.float32)
    launch = functools.partial(library.add[48], tile=TILE)
    plain, tiled = medians(rounds, timed(lambda: np.add(x, y, out=z)), _on_device(launch, x, y, z))
    yield Figure(f"A tile kernel adds {_TILES:,} tiles / np.add", plain, tiled, 28)


def _softmax(x: Array, y: Array) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _operators(rounds: int) -> Iterator[Figure]:
    tall = np.random.default_rng(0).standard_normal((2, 8 * _MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    cases: dict[str, tuple[Callable[..., Any], Callable[..., Any], Array]] = {
        "add": (np.add, ops.add, tall),
        "add with out": (lambda x, y: np.add(x, y, out=x), lambda x, y: ops.add(x, y, out=x), tall),
        "exp": (lambda x, _: np.exp(x), lambda x, _: ops.exp(x), tall),
        "softmax": (_softmax, lambda x, _: ops.softmax(x), tall),
        "reduce_sum": (lambda x, _: x.sum(-1), lambda x, _: ops.reduce_sum(x, -1), tall),
        "matmul": (np.matmul, ops.matmul, tall[:, :_MATRIX_SIDE]),
    }
    for name, (plain, ours, arrays) in cases.items():
        baseline, measured = medians(
            rounds, timed(functools.partial(plain, *arrays)), _on_device(ours, *arrays)
        )
        shape = " x ".join(map(str, arrays.shape[1:]))
        yield Figure(f"ops.{name}, {shape} / numpy", baseline, measured, 1.2)


def _decoding(rounds: int) -> Iterator[Figure]:
    """Compare wall time with simulated time for a small model.

    Its kernels are short, so the host's launches decide the simulated time.
    """
    config = dataclasses.replace(transformer.TINY, layers=8, context=_TOKENS)
    weights = transformer.random_weights(config)
    simulated = []

    def wall_seconds() -> float:
        sim = Simulation(values=False)
        start = time.perf_counter()
        sim.run(llm.decode, config, weights, range(_TOKENS), "eager")
        simulated.append(sim.now_ns / 1e9)
        return time.perf_counter() - start

    [wall] = medians(rounds, wall_seconds)
    yield Figure(f"{_TOKENS} tokens, no values: wall / simulated", simulated[0], wall, 2)


def _importing(rounds: int) -> Iterator[Figure]:
    """Time each import in a new process, with bytecode cached as in an installed package."""

    def cpu_seconds(statement: str) -> float:
        script = (
            f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
        )
        return float(subprocess.check_output([sys.executable, "-c", script], env=environment))

    statements = "import numpy, anyio, msgspec", "import npuloop", "from npuloop import Simulation"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        cpu_seconds("; ".join(statements))
        works = (functools.partial(cpu_seconds, each) for each in statements)
        dependencies, ours, with_simulation = medians(rounds, *works)
    yield Figure("import npuloop / numpy, anyio and msgspec", dependencies, ours, 1.5)
    yield Figure("  and its Simulation", dependencies, with_simulation, 1.5)


def figures(rounds: int) -> Iterator[Figure]:
    for section in (_scheduling, _tile_add, _operators, _decoding, _importing):
        yield from section(rounds)
