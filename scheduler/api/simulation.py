"""`Simulation`: the object by which a program sets up, enters and inspects a run."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

from ...device.chip import load_chip
from ...device.errors import ArgumentError, NpuError, expect, known_words, whole_number
from ..check.advice import BlockingCalls
from ..check.checker import Checker
from ..check.findings import ADVICE, STRICT_BY_DEFAULT, Finding, Findings
from ..check.known_values import KnownValues
from ..check.leaks import LiveDataBuffers, report_leaked_tensors
from ..debug.cancellation import Canceller
from ..debug.dumps.dumps import Dumper, DumpLike, Dumps
from ..debug.faults import FaultInjector, Faults
from ..host.runtime import Runtime
from ..loops.foreign import ForeignLoop
from ..loops.virtual import VirtualLoop
from ..memory.counters import Stats
from ..trace.recorder import Recorder
from ..trace.trace import Trace
from .context import launcher, running
from .device import Device, Devices
from .handles import Handle
from .lifecycle import Lifecycle
from .ranks import run_ranks
from .trace_store import TraceStore

_Result = TypeVar("_Result")
_Init = TypeVar("_Init", bound=Callable[..., None])
_MAX_DEVICES = 128


@dataclass(frozen=True)
class EngineSettings:
    """The engine plugins that the program passed. `kernels` finds them in `runtime.slots`."""

    engines: tuple[Any, ...]
    options: dict[str, Any]


def _with_launcher_defaults(init: _Init) -> _Init:
    """Make the flags of `npuloop run` stand in for the arguments that a program leaves out."""
    names = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def with_defaults(*args: Any, **options: Any) -> None:
        if command := launcher.get():
            given = dict(zip(names, args, strict=False)) | options
            for name in given.keys() & command.defaults.keys():
                if str(given[name]).lower() != str(command.defaults[name]).lower():
                    command.overruled.add(name)
            options |= {k: v for k, v in command.defaults.items() if k not in given}
        init(*args, **options)

    return cast(_Init, with_defaults)


class Simulation(Handle):
    """Simulated devices, and the clock that they share with the host. A simulation runs once.

    Run an async program with `sim.run(main)`, a blocking one under `with sim:`, or use
    `async with sim:` inside a loop that someone else runs.

    Args:
        chip: The name of a built-in chip, or the path of a profile.
        devices: How many devices there are, from 1 to 128.
        seed: 0 gives the nominal schedule. Any other seed perturbs it, repeatably.
        values: False computes only what is small, such as indices. The rest reads as zeros.
        pipes: Whether to trace the pipes of every core.
        check: Whether errors fail the run ("raise"), are only listed in `findings` ("collect"),
            or are not looked for ("off").
        trace: True keeps the trace in memory, and False keeps none. A path has the trace written
            there during the run.
        dump: What to dump: a `Dump`, a folder, a sink, or the vendor's JSON file.
        strict: The kinds of advice that fail the run, or True for all but "hidden-race".
        cancel_at: A number k, to cancel the task that makes the k-th await.
        watchdog_s: For how many real seconds a thread may seem stuck.
        engines: Engine plugins, in addition to the built-in and the installed ones.
        patch_time: Whether `time.sleep`, `time.monotonic` and `time.perf_counter` follow the
            simulated clock in the program's threads.
        engine_options: What every engine's `initialize` gets.

    Attributes:
        seed: The seed of this run.
        faults: Injects failures, hangs and delays.
        dump: Controls the dumps during the run.

    Raises:
        ArgumentError: An argument is not valid.
        DumpError: The dump configuration cannot be read.
    """

    @_with_launcher_defaults
    def __init__(
        self,
        chip: str | os.PathLike[str] = "910B2",
        devices: int = 1,
        seed: int = 0,
        values: bool = True,
        pipes: bool = False,
        check: Literal["raise", "collect", "off"] = "raise",
        trace: bool | str | os.PathLike[str] = True,
        dump: DumpLike = None,
        *,
        strict: bool | str | Iterable[str] = False,
        cancel_at: int | None = None,
        watchdog_s: float = 10,
        engines: Iterable[object] = (),
        engine_options: Mapping[str, Any] | None = None,
        patch_time: bool = False,
    ) -> None:
        count = whole_number(devices, "devices", 1, _MAX_DEVICES)
        self.seed = whole_number(seed, "seed", 0, 2**63 - 1)
        path = Path(trace).absolute() if isinstance(trace, str | os.PathLike) else None
        expect(values, bool, "values")
        expect(pipes, bool, "pipes")
        expect(patch_time, bool, "patch_time")
        expect(bool(path) or trace, bool, "trace")
        known_words([check], ("raise", "collect", "off"), "check")
        if isinstance(strict, bool):
            strict = STRICT_BY_DEFAULT if strict else ()
        strict_kinds = known_words(strict, ADVICE, "strict")
        if not isinstance(watchdog_s, int | float) or not watchdog_s > 0:
            raise ArgumentError(f"watchdog_s: expected seconds above 0, found {watchdog_s!r}")
        expect(engines, Iterable, "engines")
        expect(engine_options or {}, Mapping, "engine_options")

        runtime = Runtime(load_chip(chip), count, self.seed, values, Recorder(bool(trace), pipes))
        runtime.baton.real_time.watchdog_s = watchdog_s
        runtime.patches_time = patch_time
        slots = runtime.slots
        slots[EngineSettings] = EngineSettings(tuple(engines), dict(engine_options or {}))
        slots[FaultInjector] = FaultInjector(runtime.observers)
        slots[Dumper] = Dumper(runtime, dump)
        slots[LiveDataBuffers] = LiveDataBuffers()
        if check != "off":
            slots[Findings] = Findings(strict_kinds)
            slots[Checker] = Checker(runtime, slots[Findings])
            runtime.observers.add(slots[Checker])
            runtime.observers.add(BlockingCalls(runtime))
        if not values:
            runtime.observers.add(KnownValues())
        if cancel_at is not None:
            slots[Canceller] = Canceller(whole_number(cancel_at, "cancel_at"))
            runtime.observers.add(slots[Canceller])
        slots[Devices] = Devices(Device(runtime, index) for index in range(count))

        self.faults = Faults(slots[FaultInjector])
        self.dump = Dumps(slots[Dumper])
        self._runtime = runtime
        store = TraceStore(runtime, count, self.seed, path)
        self._lifecycle = Lifecycle(runtime, store, raises_findings=check == "raise")
        self._entries: list[contextlib.ExitStack] = []

    @property
    def now_ns(self) -> int:
        """The simulated time, in nanoseconds since the run began."""
        return self._runtime.clock.now

    @property
    def trace(self) -> Trace:
        """The trace of all that has finished so far. With `trace=False`, it raises `TraceError`."""
        return self._lifecycle.store.trace()

    @property
    def findings(self) -> list[Finding]:
        """The errors and the advice so far, in the order in which they were found."""
        return self._lifecycle.findings

    @property
    def stats(self) -> Stats:
        """A snapshot of the memory in use, and of the vendor's resource counters."""
        runtime, heap = self._runtime, self._runtime.heap
        with runtime.lock:
            heap.process_dropped()
            return runtime.counters.snapshot(heap.used_bytes, heap.peak_bytes)

    def run(self, main: Callable[..., Awaitable[_Result]], *args: Any) -> _Result:
        """Run an async function in simulated time, and then let the devices finish.

        Args:
            main: The async function.
            *args: The arguments to call it with.

        Returns:
            What `main` returned.

        Raises:
            CheckError: The run has errors, or advice that `strict` forbids.
            DeadlockError: Everything waits, and nothing is left that could happen.
            TaskError: A task failed, and no wait reported it.
            NpuError: A loop is running in this thread, or the simulation has finished.
        """
        program = _to_program("sim.run", main)
        result: _Result = self._run_to_end(
            lambda: VirtualLoop(self._runtime).run_main(program(*args))
        )
        return result

    def run_ranks(self, main: Callable[..., Awaitable[_Result]], *args: Any) -> list[_Result]:
        """Run an async function once for each device, each time with its own host CPU and loop.

        The ranks share Python's objects, so they can share one `npu.group`. But a wait of one rank
        orders nothing on another.

        Args:
            main: The async function. It is called as `main(rank, *args)`.
            *args: Its further arguments.

        Returns:
            What `main` returned on each rank, in the order of the ranks.

        Raises:
            BaseException: The first error that a rank raises. The other ranks are cancelled.
            CheckError: The run has errors, or advice that `strict` forbids.
            DeadlockError: Everything waits, and nothing is left that could happen.
        """
        program = _to_program("sim.run_ranks", main)
        runtime, count = self._runtime, len(self._runtime.slots[Devices])
        return self._run_to_end(
            lambda: run_ranks(runtime, count, lambda rank: program(rank, *args))
        )

    def _run_to_end(self, run: Callable[[], _Result]) -> _Result:
        ends_the_run = not self._lifecycle.is_open
        with self:
            result = run()
            if ends_the_run:
                report_leaked_tensors(self._runtime, result)
            return result

    def __enter__(self) -> Self:
        """Run a blocking program. Entering again, as `sim.run` does, continues the same run."""
        with contextlib.ExitStack() as entry:
            entry.callback(running.reset, running.set(self))
            if not self._lifecycle.is_open:
                entry.enter_context(opened(self))
            self._entries.append(entry.pop_all())
        return self

    def __exit__(self, *raised: Any) -> None:
        self._entries.pop().__exit__(*raised)

    async def __aenter__(self) -> Self:
        """Run inside a loop that someone else runs, as fast as the machine allows."""
        self._entries.append(self._enter_foreign_loop(None))
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self.__exit__(*raised)

    @contextlib.asynccontextmanager
    async def paced(self, speed: float = 1) -> AsyncIterator[Self]:
        """Like `async with sim:`, but simulated time follows the wall clock.

        Args:
            speed: The simulated seconds that pass in each real second.

        Raises:
            ArgumentError: The speed is not above 0.
        """
        if not isinstance(speed, int | float) or not 0 < speed < math.inf:
            raise ArgumentError(f"sim.paced: expected a speed above 0, found {speed!r}")
        with self._enter_foreign_loop(speed):
            yield self

    def _enter_foreign_loop(self, speed: float | None) -> contextlib.ExitStack:
        with contextlib.ExitStack() as entry:
            entry.enter_context(self)
            if not (self._runtime.driver.has_loop or self._runtime.baton.foreign_loop):
                entry.enter_context(ForeignLoop(self._runtime, speed).driving())
            return entry.pop_all()

    @contextlib.contextmanager
    def attach(self) -> Iterator[Self]:
        """Make this the running simulation for a `with` scope.

        A thread or a task needs this if it was started outside the simulation.

        Raises:
            NpuError: The simulation is not running.
        """
        runtime = self._runtime
        if not self._lifecycle.is_open:
            raise NpuError("sim.attach: the simulation is not running")
        with contextlib.ExitStack() as scope:
            scope.callback(running.reset, running.set(self))
            scope.enter_context(runtime.baton.attached())
            yield self

    def __repr__(self) -> str:
        runtime = self._runtime
        devices = len(runtime.slots[Devices])
        return f"<Simulation of {devices} x {runtime.chip.name} at {self.now_ns} ns>"


def _to_program(
    call: str, main: Callable[..., Awaitable[_Result]]
) -> Callable[..., Coroutine[Any, Any, _Result]]:
    """Check what `run` or `run_ranks` was given. Return an async function of the same name."""
    if not callable(main):
        raise ArgumentError(f"{call}: expected a function, as in run(main), found {main!r}")
    if asyncio._get_running_loop():
        raise NpuError(f"{call}: a loop is already running here; use `async with sim:`")

    async def program(*args: Any) -> _Result:
        if not inspect.isawaitable(awaitable := main(*args)):
            raise ArgumentError(
                f"{call}: expected an async function, but {name} returned "
                f"{type(awaitable).__name__}; a blocking program runs under `with sim:`"
            )
        return await awaitable

    name = program.__name__ = getattr(main, "__name__", "main")
    return program


def lifecycle_of(simulation: Simulation) -> Lifecycle:
    return simulation._lifecycle


@contextlib.contextmanager
def opened(simulation: Simulation) -> Iterator[Simulation]:
    """Keep a simulation open for a scope, without making it the running one."""
    if simulation._runtime.finished:
        raise NpuError("this simulation has finished; make a new Simulation to run again")
    if command := launcher.get():
        command.opened.append(simulation)
    with simulation._lifecycle.opened(command):
        yield simulation


def run(main: Callable[..., Awaitable[_Result]], *args: Any, **options: Any) -> _Result:
    """Run an async function in a new simulation. This is `Simulation(**options).run(main, *args)`.

    Args:
        main: The async function.
        *args: The arguments to call it with.
        **options: The arguments of `Simulation`.

    Returns:
        What `main` returned.

    Raises:
        CheckError: The run has errors, or advice that `strict` forbids.
        DeadlockError: Everything waits, and nothing is left that could happen.
        TaskError: A task failed, and no wait reported it.
    """
    return Simulation(**options).run(main, *args)
