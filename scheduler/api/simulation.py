"""A simulation's life: set up, run a program, drain the devices, keep the trace."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

from ...device.chip import load_chip
from ...device.errors import ArgumentError, DeadlockError, NpuError, expect, whole_number
from ..check import advice
from ..check.checker import Checker
from ..check.findings import ADVICE, CheckError, Finding, report, to_kinds
from ..core.counters import Stats
from ..debug.cancellation import Canceller
from ..debug.dumps.dumps import DumpLike
from ..host.deadlock import deadlock
from ..host.foreign import ForeignLoop
from ..host.loop import VirtualLoop
from ..host.runtime import Host
from ..trace.recorder import Recorder
from ..trace.trace import Trace
from .context import launcher, running
from .device import Device
from .trace_store import Keeper

_Result = TypeVar("_Result")
_Init = TypeVar("_Init", bound=Callable[..., None])
_MOST_DEVICES = 128


def _with_launcher_defaults(init: _Init) -> _Init:
    """The flags of `npuloop run` stand in for the arguments that a program leaves out."""
    names = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def with_defaults(*args: Any, **options: Any) -> None:
        if offer := launcher.get():
            given = dict(zip(names, args, strict=False)) | options
            for name in given.keys() & offer.defaults.keys():
                if str(given[name]).lower() != str(offer.defaults[name]).lower():
                    offer.overruled.add(name)
            options |= {k: v for k, v in offer.defaults.items() if k not in given}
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
        check: Literal["raise", "collect", "off"] = "raise",
        trace: bool | str | os.PathLike[str] = True,
        dump: DumpLike = None,
        *,
        strict: bool | str | Iterable[str] = False,
        cancel_at: int | None = None,
        watchdog_s: float = 10,
        engines: Iterable[object] = (),
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`chip` is a built-in name or a profile's path. A `seed` other than 0 perturbs the
        schedule. `values=False` models only time and order. `pipes=True` traces the pipes of every
        core. A path for `trace` writes it there as the run goes, and keeps none of it in memory.
        `dump` is a `Dump`, a folder or the vendor's JSON file.
        `strict` names the advice that fails the run, or is True for all. `cancel_at=k`
        cancels the task that makes the k-th await. `watchdog_s` is how much real time a thread
        may seem stuck for. `engines` join the built-in and installed ones, and all are initialized
        with `engine_options`."""
        count = whole_number(devices, "devices", 1, _MOST_DEVICES)
        self.seed = whole_number(seed, "seed", 0, 2**63 - 1)
        path = Path(trace).absolute() if isinstance(trace, str | os.PathLike) else None
        for name, flag in {
            "values": values,
            "pipes": pipes,
            "trace": bool(path) or trace,
        }.items():
            expect(flag, bool, name)
        [self._check] = to_kinds([check], ("raise", "collect", "off"), "check")
        forbidden = to_kinds(
            ADVICE * strict if isinstance(strict, bool) else strict, ADVICE, "strict"
        )
        host = self._host = Host(
            load_chip(chip), count, self.seed, values, Recorder(bool(trace), pipes)
        )
        if not isinstance(watchdog_s, int | float) or not watchdog_s > 0:
            raise ArgumentError(f"watchdog_s: expected seconds above 0, found {watchdog_s!r}")
        host.threads.watchdog_s, self.faults = watchdog_s, host.faults
        self.dump = host.dumps
        self.dump._default = self.dump._accept(dump)
        expect(engines, Iterable, "engines")
        expect(engine_options or {}, Mapping, "engine_options")
        host.plugins = tuple(engines), dict(engine_options or {})
        if check != "off":
            host.checker = Checker(host, forbidden)
        if cancel_at is not None:
            host.canceller = Canceller(whole_number(cancel_at, "cancel_at"))
        self._devices = [Device(host, index) for index in range(count)]
        self._open = False
        self._entries: list[contextlib.ExitStack] = []
        self._keeper = Keeper(host, count, self.seed, path)

    @property
    def now_ns(self) -> int:
        return self._host.clock.now

    @property
    def trace(self) -> Trace:
        """All that has finished so far."""
        return self._keeper.trace()

    @property
    def findings(self) -> list[Finding]:
        """The errors and the advice so far, in the order they were found."""
        return list(self._host.checker.findings) if self._host.checker else []

    @property
    def stats(self) -> Stats:
        heap = self._host.heap
        with self._host.lock:
            heap.read_notes()
            return self._host.tally.snapshot(heap.used, heap.peak)

    def run(self, main: Callable[..., Awaitable[_Result]], *args: Any) -> _Result:
        """Run `main(*args)` in virtual time, drain the devices, and return its result."""
        if not callable(main):
            raise ArgumentError(f"sim.run: expected a function, as in run(main), found {main!r}")
        if asyncio._get_running_loop():
            raise NpuError("sim.run: a loop is already running here; use `async with sim:`")

        async def program() -> _Result:
            if not inspect.isawaitable(awaitable := main(*args)):
                raise ArgumentError(
                    f"sim.run: expected an async function, but {name} returned "
                    f"{type(awaitable).__name__}; a blocking program runs under `with sim:`"
                )
            return await awaitable

        name = program.__name__ = getattr(main, "__name__", "main")
        ends_the_run = not self._open
        with self:
            result: _Result = VirtualLoop(self._host).run_main(program())
            if ends_the_run:
                advice.leaks(self._host, result)
            return result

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

    async def __aenter__(self) -> Self:
        """Run inside a loop that someone else runs, as fast as the machine allows."""
        self._entries.append(self._hosted(None))
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self.__exit__(*raised)

    @contextlib.asynccontextmanager
    async def paced(self, speed: float = 1) -> AsyncIterator[Self]:
        """As `async with sim:`, but simulated time follows the wall clock, times `speed`."""
        if not isinstance(speed, int | float) or not 0 < speed < math.inf:
            raise ArgumentError(f"sim.paced: expected a speed above 0, found {speed!r}")
        with self._hosted(speed):
            yield self

    def _hosted(self, speed: float | None) -> contextlib.ExitStack:
        host = self._host
        with contextlib.ExitStack() as entry:
            entry.enter_context(self)
            if not host.loop and not host.foreign:
                host.foreign, host.shared = ForeignLoop(host, speed), True
                entry.callback(setattr, host, "foreign", None)
            return entry.pop_all()

    @contextlib.contextmanager
    def attach(self) -> Iterator[Self]:
        """Make this the running simulation in a thread or a task that did not inherit it."""
        host = self._host
        if not self._open:
            raise NpuError("sim.attach: the simulation is not running")
        with contextlib.ExitStack() as scope:
            scope.callback(running.reset, running.set(self))
            if not host.at_home:
                scope.callback(host.threads.leave)
                host.threads.take_turn()
            yield self

    @contextlib.contextmanager
    def _lifetime(self) -> Iterator[Self]:
        host = self._host
        if host.finished:
            raise NpuError("this simulation has finished; make a new Simulation to run again")
        if offer := launcher.get():
            offer.opened.append(self)
        self._keeper.open(offer)
        self._open, interrupted = True, False
        host.open()
        try:
            yield self
            self._settle()
        except KeyboardInterrupt:
            interrupted = True
            raise
        except (Exception, asyncio.CancelledError) as error:
            self._attach_findings(error)
            victim = host.canceller and host.canceller.victim
            if not (victim and isinstance(error, asyncio.CancelledError) and self._raises()):
                raise
        else:
            advice.data_buffer_leaks(host)
        finally:
            self._open, host.finished, host.refusal = False, True, "its simulation has finished"
            try:
                self._keeper.close(interrupted)
            finally:  # even after Ctrl-C, or the process would keep the run
                host.heap.close()
                with host.lock:
                    for worker in list(host.workers):
                        worker.close()
                host.threads.close()
                host.closing.close()
        if failing := self._raises():
            raise self._with_victim(CheckError(failing))
        if (spool := host.recorder.spool) and spool.failure:
            raise spool.failure

    def _settle(self) -> None:
        """Let the devices finish, and raise a failure that no wait has seen."""
        host = self._host
        with host.lock:
            drained = host.drain()
            if host.checker:
                host.checker.settle()
            for worker in host.workers:
                if worker.has_failure():
                    worker.raise_failure()
            if not drained:
                raise deadlock(host, "the program has ended, but some streams never can")
            if failure := host.dumps._failure:
                raise failure
            if unused := host.faults._unused():
                raise NpuError(f"sim.faults: nothing matched {' or '.join(unused)}")

    def _failing(self) -> list[Finding]:
        return self._host.checker.findings.failing() if self._host.checker else []

    def _raises(self) -> list[Finding]:
        return self._failing() if self._check == "raise" else []

    def _attach_findings(self, error: BaseException) -> None:
        """A race is often the cause of the program's own exception, so it travels with it."""
        try:
            self._settle()
        except NpuError as unseen:
            if not (isinstance(error, DeadlockError) and isinstance(unseen, DeadlockError)) and str(
                unseen
            ) != str(error):
                error.add_note(f"npuloop: {unseen}")
        self._with_victim(error)
        if self.findings and not hasattr(error, "findings"):
            vars(error)["findings"] = self.findings
        if failing := self._failing():
            error.add_note(f"npuloop found, in the same run:\n{report(failing)}")

    def _with_victim(self, error: BaseException) -> BaseException:
        if self._host.canceller and self._host.canceller.victim:
            error.add_note(f"This run cancelled {self._host.canceller.victim}")
        return error

    def __repr__(self) -> str:
        return f"<Simulation of {len(self._devices)} x {self._host.chip.name} at {self.now_ns} ns>"


def run(main: Callable[..., Awaitable[_Result]], *args: Any, **options: Any) -> _Result:
    """`Simulation(**options).run(main, *args)`."""
    return Simulation(**options).run(main, *args)
