"""Launching a kernel: running its blocks when its task starts, then timing what they issued."""

import functools
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
from msgspec.structs import replace

from ...device.cores import Stage, Step, Track, schedule
from ...device.cost import Cost
from ...device.errors import ArgumentError, NpuError, whole_number
from ...scheduler.check.findings import Finding
from ...scheduler.clock import suspend
from ...scheduler.device import Device
from ...scheduler.stream import Stream
from ...scheduler.task import Gate, Task
from ...scheduler.tensor import Tensor, view_on
from ..operator import choose_stream
from .checks import Checks
from .core import Core
from .pipes import Mark
from .profile import Profile, profile

Unit = Literal["vector", "cube", "mix"]
_Parties = Sequence[tuple[str, int]]
_MOST_BLOCKS = 65_535


class _Stopped(BaseException):
    """A fault after which the kernel cannot go on. It has been reported."""


class Run:
    """One execution of a kernel. Blocks take turns, each running until it waits for another."""

    def __init__(self, device: Device, task: Task, unit: Unit, blocks: int) -> None:
        host = self._host = device._host
        self.device, self.chip, self.values, self.sites = (
            device,
            host.chip,
            host.values,
            host.sites.table,
        )
        self.site = functools.partial(host.sites.caller, 3)
        self.checks = Checks(self) if host.checker else None
        self._task, self._mixed = task, unit == "mix"
        pair = self.chip.vector_cores // self.chip.cube_cores
        counts = {"cube": blocks, "vector": pair * blocks} if self._mixed else {unit: blocks}
        places = [(kind, index, n) for kind, n in counts.items() for index in range(n)]
        self.cores = [Core(self, *place, number) for number, place in enumerate(places)]
        self._widths = {"cube": self.chip.cube_cores, "vector": self.chip.vector_cores}
        self._pair, self._found = max(pair, 1), dict[tuple[str, int, int], Finding]()
        self._arrived: dict[Core, list[Mark]] = {}
        self._released: dict[Core, list[Mark]] = {}
        self._signals = defaultdict[tuple[Core, Core, int], deque[Mark]](deque)
        self._waits: dict[Core, tuple[str, int]] = {}
        self._progress, self.stopped = 0, False

    def execute(
        self, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """A block that has no core of its own starts when the one before it there has ended."""
        ready, active = deque(self.cores), dict[Core, Coroutine[Any, Any, None]]()
        ends: dict[tuple[str, int], list[Mark]] = {}
        try:
            while ready or active:
                before = self._progress
                while ready and (
                    self.place(ready[0]) in ends or ready[0].index < self._widths[ready[0].unit]
                ):
                    core = ready.popleft()
                    marks = ends.pop(self.place(core), [])
                    core._pipes.resume_after([Mark({}, mark.steps) for mark in marks])
                    active[core] = self._body(function, core, args, options)
                for core, body in list(active.items()):
                    try:
                        body.send(None)
                    except StopIteration:
                        ends[self.place(core)] = core._pipes.finish()
                        del active[core]
                        self._progress += 1
                        if self.checks:
                            self.checks.forget(core._pipes.label)
                if self._progress == before:
                    self._deadlock(len(ready))
        except _Stopped:
            pass
        finally:
            for body in active.values():
                body.close()

    async def _body(
        self, function: Callable[..., Any], core: Core, args: Any, options: Any
    ) -> None:
        if inspect.isawaitable(result := function(core, *args, **options)):
            await result

    def place(self, core: Core) -> tuple[str, int]:
        return core.unit, core.index % self._widths[core.unit]

    async def meet(self, core: Core, count: int | None) -> None:
        expected = len(self.cores) if count is None else whole_number(count, "sync_all count", 1)
        self._arrived[core] = core._pipes.drained()
        self._progress += 1
        if len(self._arrived) >= expected:
            scalar = core._pipes.all["s"]
            core._pipes.resume_after([mark for marks in self._arrived.values() for mark in marks])
            self._released |= dict.fromkeys(self._arrived, [scalar.mark()])  # noqa: RUF024
            self._arrived = {}
        why = f"the barrier expects {expected} blocks, and this launch has {len(self.cores)}"
        await self._until(core, lambda: core in self._released, why)
        core._pipes.resume_after(self._released.pop(core))
        core.scalar_work(self.chip.barrier_ns * self.chip.clock_mhz / 1000)

    def signal(self, core: Core, pipe: str, id: int) -> None:
        for partner in self._partners(core):
            core._pipes.when_reached(pipe, self._signals[core, partner, id].append)
        self._progress += 1

    async def wait_signal(self, core: Core, id: int) -> None:
        queues = [self._signals[partner, core, id] for partner in self._partners(core)]
        await self._until(core, lambda: all(queues), f"signal {id} never comes")
        core._pipes.resume_after([queue.popleft() for queue in queues])
        core.scalar_work(self.chip.barrier_ns * self.chip.clock_mhz / 1000)

    def _partners(self, core: Core) -> list[Core]:
        if not self._mixed:
            raise ArgumentError('signals pass between the cores of a kernel with unit="mix"')
        if core.unit == "vector":
            return [self.cores[core.index // self._pair]]
        return self.cores[core.count + core.index * self._pair :][: self._pair]

    async def _until(self, core: Core, over: Callable[[], bool], why: str) -> None:
        self._waits[core] = why, self._host.sites.caller(1)
        while not over():
            await suspend(0)
        del self._waits[core]
        self._progress += 1

    def _deadlock(self, unstarted: int) -> None:
        why, _ = next(
            iter(self._waits.values()), ("a block awaits something other than its core", 0)
        )
        late = f", of which {unstarted} have no core until others end" * bool(unstarted)
        sites = list(dict.fromkeys(site for _, site in self._waits.values())) or [self._task.site]
        self.stop(
            "flag", f"deadlock: {len(self._waits)} blocks wait for other cores; {why}{late}",
            [("wait", site) for site in sites],
            "have every block reach each wait, with no more blocks than cores",
        )  # fmt: skip

    def repeats(self, kind: str, first: int, second: int, step: int) -> bool:
        if found := self._found.get((kind, first, second)):
            found._again(step)
        return found is not None

    def fault(self, kind: str, headline: str, parties: _Parties, fix: str) -> None:
        if self._host.checker and kind not in self._task.allowed:
            named = [(role, self._task.name, self.sites[site]) for role, site in parties]
            found = self._host.checker.findings.add(kind, headline, named, fix)
            self._found[kind, parties[0][1], parties[-1][1]] = found

    def stop(self, kind: str, headline: str, parties: _Parties, fix: str) -> NoReturn:
        if not self._host.checker or kind in self._task.allowed:
            raise NpuError(f"{headline}, at {self.sites[parties[0][1]].brief}; {fix}")
        self.fault(kind, headline, parties, fix)
        self.stopped = True
        raise _Stopped

    def tracks(self) -> Iterator[tuple[tuple[str, int], str, list[Step]]]:
        for core in self.cores:
            for pipe in core._pipes.all.values():
                yield self.place(core), pipe.name, pipe.steps


class Launch:
    """A queued kernel. `profile` is set once it has started, and again by each replay."""

    profile: Profile | None = None


class _Execution(Gate):
    def __init__(
        self, kernel: "Kernel", device: Device, blocks: int, args: Any, options: Any
    ) -> None:
        self._kernel, self._device, self._blocks = kernel, device, blocks
        self._args, self._options, self.launch = args, options, Launch()

    async def enter(self, task: Task) -> Sequence[Task]:
        return ()

    def start(self, task: Task) -> None:
        host, kernel = self._device._host, self._kernel
        run, chip = Run(self._device, task, kernel.unit, self._blocks), host.chip
        outer, host.refusal = host.refusal, "a kernel must not call the runtime"
        try:
            if not task.run:  # or a fault has been injected
                with np.errstate(all="ignore"):
                    run.execute(kernel.function, self._args, self._options)
        except Exception as error:
            task.run, run.stopped = functools.partial(_raise, error), True
        finally:
            host.refusal = outer
        tracks = list(run.tracks())
        timed: list[Track] = [(place, steps) for place, _, steps in tracks]
        traffic, cores = schedule(chip, timed), len({place for place, *_ in tracks})
        lead_ns = chip.kernel_start_ns + chip.core_start_ns * (cores - 1)
        self.launch.profile = measured = profile(tracks, lead_ns)
        task.cost = replace(
            task.cost, ns=measured.task_ns * task.cost.ns // _NOMINAL, memory_bytes=traffic
        )
        task.stages = functools.partial(_stages, tracks, lead_ns) if host.recorder.pipes else None
        held = task.reads
        # One that stopped is taken to have written everything, so that one fault is one report.
        task.reads, task.writes = (
            ((), held) if run.stopped or not run.checks else run.checks.footprint()
        )
        for view in task.reads + task.writes:
            view.buffer.users += 1
        self._device.default_stream._worker.let_go(held)


_NOMINAL = 10**6
"""The duration of a kernel's task until it starts, by which an injected slow-down is carried."""


def _raise(error: Exception) -> None:
    raise error


def _stages(tracks: list[tuple[tuple[str, int], str, list[Step]]], lead_ns: int) -> Iterator[Stage]:
    for (unit, core), pipe, steps in tracks:
        free = 0.0
        for step in steps:
            if step.end > (start := max(step.start, free)):
                yield unit, core, pipe, lead_ns + start, lead_ns + step.end, step.site
                free = step.end


class Kernel:
    """`kernel[blocks](*args, stream=None)` queues it, and returns at once."""

    def __init__(self, function: Callable[..., Any], unit: Unit) -> None:
        if unit not in ("vector", "cube", "mix") or not callable(function):
            raise ArgumentError(f'kernel: expected unit="vector", "cube" or "mix", found {unit!r}')
        self.function, self.unit = function, unit
        self.__doc__ = function.__doc__

    def __getitem__(self, blocks: int) -> Callable[..., Launch]:
        return functools.partial(self._launch, whole_number(blocks, "blocks", 1, _MOST_BLOCKS))

    def _launch(
        self, blocks: int, *args: Any, stream: Stream | None = None, **options: Any
    ) -> Launch:
        name, values = self.function.__name__, (*args, *options.values())
        try:
            inspect.signature(self.function).bind(None, *args, **options)
        except TypeError as error:
            raise ArgumentError(f"{name}: {error}") from None
        stream = choose_stream(stream, values, name)
        device, chip = stream.device, stream._host.chip
        views = tuple(
            view_on(device, each, name, False) for each in values if isinstance(each, Tensor)
        )
        if self.unit == "mix":
            whole_number(blocks, f"{name}: the blocks of a mixed kernel", 1, chip.cube_cores)
        unit: Literal["cube", "vector"] = "vector" if self.unit == "vector" else "cube"
        cores = min(blocks, chip.vector_cores if unit == "vector" else chip.cube_cores)
        beside = cores * (chip.vector_cores // chip.cube_cores) * (self.unit == "mix")
        # It keeps addresses, as a task does, so that a pool or a graph sees tensors go.
        args = tuple(map(_unowned, args))
        gate = _Execution(self, device, blocks, args, {k: _unowned(v) for k, v in options.items()})
        cost = Cost(_NOMINAL, "modelled", unit, cores, vector_units=beside)
        stream._queue(
            f"launch {name}", chip.launch_call_ns, Task(name, "kernel", cost, views, gate=gate)
        )
        return gate.launch


def _unowned(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return Tensor(value._host, value.device, value._view, None, value.format)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, unit: Unit = "vector") -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, unit: Unit = "vector") -> Any:
    """Make a function of a `Core` into a kernel. It is `async def` only to wait for other cores."""
    return functools.partial(Kernel, unit=unit) if function is None else Kernel(function, unit)
