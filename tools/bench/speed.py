"""Measures npuloop's own speed against SimPy, numpy and the time that it simulates."""

import dataclasses
import functools
import os
import statistics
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
from . import programs
from .measure import Figure, Timed, medians, timed
from .programs import STREAMS, TILE, duration_us

_STEPS = 5000
_TILES = 2048
_OPERATORS = 10_000
_TOKENS = 200
_MATRIX_SIDE = 2048


def _simpy_queues() -> None:
    """The baseline: the same tasks in SimPy, with no host, values, checks or trace."""
    world = simpy.Environment()
    queues = [simpy.Store(world) for _ in range(STREAMS)]

    def serve(queue: simpy.Store) -> Generator[simpy.Event, Any, None]:
        while True:
            us = yield queue.get()
            yield world.timeout(us)

    for queue in queues:
        world.process(serve(queue))
    for step in range(_STEPS):
        for index, queue in enumerate(queues):
            queue.put(duration_us(step, index))
    world.run()


def _running(program: Callable[[int], Any], count: int, **options: Any) -> Timed:
    return timed(lambda: Simulation(**options).run(program, count))


def _scheduling(rounds: int) -> Iterator[Figure]:
    tasks = STREAMS * _STEPS
    x, y, z = np.ones((3, _TILES * TILE), np.float32)
    bare, traced, checked, writing, priced, computed, tiled = medians(
        rounds,
        timed(_simpy_queues),
        _running(programs.opaque_tasks, tasks, check="off"),
        _running(programs.opaque_tasks, tasks),
        _running(programs.tasks_that_write, tasks),
        _running(programs.small_operators, _OPERATORS, values=False),
        _running(programs.small_operators, _OPERATORS),
        _on_device(functools.partial(library.add[48], tile=TILE), x, y, z),
    )
    yield Figure(f"{tasks:,} tasks, trace on / SimPy's queues", bare, traced, 0.8)
    yield Figure("  with checks on", bare, checked, 1.5)
    yield Figure("  and a row written by each", bare, writing, 1.5)
    task = bare / tasks
    yield Figure("A small operator, no values / a SimPy task", task, priced / _OPERATORS, 4)
    yield Figure("  with values", task, computed / _OPERATORS, 7.5)
    yield Figure("A tile of four instructions / a SimPy task", task, tiled / _TILES, 10)


def _on_device(launch: Callable[..., object], *arrays: Array) -> Timed:
    """Time `launch` on device copies of `arrays`. The launch and its task count; uploads do not."""

    def seconds() -> float:
        with Simulation():
            device = get_device()
            tensors = [device.tensor(array) for array in arrays]
            return timed(lambda: (launch(*tensors), device.synchronize()))()

    return seconds


def _replaying(rounds: int) -> Iterator[Figure]:
    """Replay a graph of one tile kernel. The first replay runs its Python, as any launch does."""

    def both_seconds() -> list[float]:
        with Simulation(values=False):
            device = get_device()
            stream = device.stream()
            x, y = (device.empty(_TILES * TILE, "float32") for _ in range(2))
            stream.fill(x, 1)
            with stream.capture() as graph:
                library.add[48](x, x, y, TILE, stream=stream)
            replay = timed(lambda: (stream.replay(graph), stream.synchronize()))
            return [replay(), replay()]

    first, later = map(
        statistics.median, zip(*(both_seconds() for _ in range(rounds)), strict=True)
    )
    yield Figure("A tile kernel's replay, no values / its first", first, later, 0.1)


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
    yield Figure(f"{_TOKENS} tokens, no values: wall / simulated", simulated[0], wall, 2.5)


def _importing(rounds: int) -> Iterator[Figure]:
    """Time each import in a new process, with bytecode cached as in an installed package."""

    def cpu_seconds(statement: str) -> float:
        script = (
            f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
        )
        return float(subprocess.check_output([sys.executable, "-c", script], env=environment))

    statements = (
        "import asyncio, numpy, anyio, msgspec",
        "import npuloop",
        "from npuloop import Simulation",
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        cpu_seconds("; ".join(statements))
        works = (functools.partial(cpu_seconds, each) for each in statements)
        dependencies, ours, with_simulation = medians(rounds, *works)
    yield Figure("import npuloop / its dependencies", dependencies, ours, 1.5)
    yield Figure("  and its Simulation", dependencies, with_simulation, 1.5)


def figures(rounds: int) -> Iterator[Figure]:
    for section in (_scheduling, _replaying, _operators, _decoding, _importing):
        yield from section(rounds)
