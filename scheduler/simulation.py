"""A simulation's life: set up, run a program, drain the devices, keep the trace."""

import asyncio
import contextlib
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar, cast

import msgspec

from ..device.chip import load_chip
from ..device.errors import ArgumentError, NpuError, TraceError, whole_number
from .context import launcher, running
from .device import Device
from .host import Host
from .loop import VirtualLoop
from .stats import Stats
from .trace.model import Header
from .trace.recorder import Recorder
from .trace.trace import Trace
from .worker import Worker

_Result = TypeVar("_Result")
_Init = TypeVar("_Init", bound=Callable[..., None])
_MOST_DEVICES = 128


def _with_launcher_defaults(init: _Init) -> _Init:
    """The flags of `npuloop run` stand in for the arguments that a program leaves out."""
    names = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def with_defaults(*args: Any, **options: Any) -> None:
        if offer := launcher.get():
            unnamed = names[: len(args)]
            options = {k: v for k, v in offer.defaults.items() if k not in unnamed} | options
        init(*args, **options)

    return cast(_Init, with_defaults)


class Simulation:
    """Simulated devices, and the clock that they and the host share. It runs once."""

    @_with_launcher_defaults
    def __init__(
        self,
        chip: str | os.PathLike[str] = "910B2",
        devices: int = 1,
        seed: int = 0,
        values: bool = True,
        pipes: bool = False,
        *,
        trace: bool = True,
    ) -> None:
        """`chip` is a built-in name or a profile's path. `values=False` models only time and
        order. `pipes=True` traces the pipes of every core."""
        count = whole_number(devices, "devices", 1, _MOST_DEVICES)
        self.seed = whole_number(seed, "seed", 0, 2**63 - 1)
        self._host = Host(load_chip(chip), count, values, Recorder(trace, pipes))
        self._devices = [Device(self._host, index) for index in range(count)]
        self._open = False
        self._entries: list[contextlib.ExitStack] = []
        self._final_trace: Trace | None = None

    @property
    def now_ns(self) -> int:
        return self._host.clock.now

    @property
    def trace(self) -> Trace:
        """All that has finished so far."""
        if self._final_trace:
            return self._final_trace
        host = self._host
        if not host.recorder.on:
            raise TraceError("there is no trace: the simulation was made with trace=False")
        header = Header(msgspec.to_builtins(host.chip), len(self._devices), self.seed)
        return host.recorder.snapshot(header, host.sites.table)

    @property
    def stats(self) -> Stats:
        heap = self._host.heap
        heap.read_notes()
        return self._host.tally.snapshot(heap.used, heap.peak)

    def run(self, main: Callable[..., Awaitable[_Result]], *args: Any) -> _Result:
        """Run `main(*args)` in virtual time, drain the devices, and return its result."""
        if not callable(main):
            raise ArgumentError(f"sim.run: expected a function, as in run(main), found {main!r}")
        if asyncio._get_running_loop():
            raise NpuError("sim.run: an event loop is already running in this thread")

        async def program() -> _Result:
            if not inspect.isawaitable(awaitable := main(*args)):
                raise ArgumentError(
                    f"sim.run: expected an async function, but {name} returned "
                    f"{type(awaitable).__name__}; a blocking program runs under `with sim:`"
                )
            return await awaitable

        name = program.__name__ = getattr(main, "__name__", "main")
        with self:
            return cast(_Result, VirtualLoop(self._host).run_main(program(), self._drain))

    def __enter__(self) -> Self:
        """Entering again, as `sim.run` does under `with sim:`, continues the same run."""
        with contextlib.ExitStack() as entry:
            entry.callback(running.reset, running.set(self))
            if not self._open:
                entry.enter_context(self._lifetime())
            self._entries.append(entry.pop_all())
        return self

    def __exit__(self, *raised: Any) -> None:
        self._entries.pop().__exit__(*raised)

    @contextlib.contextmanager
    def _lifetime(self) -> Iterator[Self]:
        host = self._host
        if host.finished:
            raise NpuError("this simulation has finished; make a new Simulation to run again")
        if offer := launcher.get():
            offer.opened.append(self)
        self._open = True
        host.heap.open()
        try:
            try:
                yield self
            except Exception:
                self._drain()
                raise
            self._drain()
        finally:
            self._open, host.finished, host.refusal = False, True, "its simulation has finished"
            self._final_trace = self.trace if host.recorder.on else None
            host.heap.close()
        for worker in self._workers():
            worker.raise_failure()

    def _workers(self) -> list[Worker]:
        return [worker for device in self._devices for worker in device._workers]

    def _drain(self) -> None:
        for worker in self._workers():
            while worker.pending and self._host.clock.step():
                pass

    def __repr__(self) -> str:
        return f"<Simulation of {len(self._devices)} x {self._host.chip.name} at {self.now_ns} ns>"


def run(main: Callable[..., Awaitable[_Result]], *args: Any, **options: Any) -> _Result:
    """`Simulation(**options).run(main, *args)`."""
    return Simulation(**options).run(main, *args)
