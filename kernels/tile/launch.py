"""Launching a kernel: running its blocks when its task starts, then timing what they issued."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np
from msgspec.structs import replace

from ...device.cores import Stage, Step, schedule
from ...device.cost import Cost
from ...device.errors import ArgumentError, whole_number
from ...scheduler.api.device import Device
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, view_on
from ...scheduler.core.task import Gate, Task
from ..placement import choose_stream
from ..recipes import to_text
from .debug import shown
from .profile import Profile, profile
from .run import Run, Unit

_Tracks = list[tuple[tuple[str, int], str, list[Step]]]
_MOST_BLOCKS = 65_535
_NOMINAL = 10**6
"""The duration of a kernel's task until it starts, by which an injected slow-down is carried."""


class Launch:
    """A queued kernel. `profile` is set once it has started, and again by each replay."""

    profile: Profile | None = None


class _Execution(Gate):
    stands_for: Sequence[str] = ()
    """The operators that it replaces in a graph."""

    def __init__(
        self, kernel: "Kernel", device: Device, blocks: int, args: Any, options: Any
    ) -> None:
        self._kernel, self._device, self._blocks = kernel, device, blocks
        self._args, self._options, self.launch = args, options, Launch()
        values = (*args, *options.values())
        self.tensors = tuple([each._view for each in values if isinstance(each, Tensor)])
        self.inputs = self.outputs = self.tensors

    def recipe(self) -> dict[str, str]:
        is_ours = self._kernel.function.__module__ == f"{__package__.rpartition('.')[0]}.library"
        arguments = to_text(
            (self._args, self._options), lambda v: isinstance(v, Tensor), self.tensors
        )
        return {
            "arguments": arguments,
            "block_dim": str(self._blocks),
            "unit": self._kernel.unit,
            "built_in": "yes" * is_ours,
        }

    async def enter(self, task: Task) -> Sequence[Task]:
        return ()

    def start(self, task: Task) -> None:
        host, kernel = self._device._host, self._kernel
        run = Run(self._device, task, kernel.unit, self._blocks)
        outer, host.refusal = host.refusal, "a kernel must not call the runtime"
        try:
            if not task.run:  # or a fault has been injected
                with np.errstate(all="ignore"):
                    run.execute(kernel.function, self._args, self._options)
        except Exception as error:
            task.run, run.stopped = functools.partial(_raise, error), repr(error)
        finally:
            host.refusal = outer
        tracks, traffic, lead_ns = _timed(run)
        self.launch.profile = measured = profile(tracks, lead_ns)
        task.cost = replace(
            task.cost, ns=measured.task_ns * task.cost.ns // _NOMINAL, memory_bytes=traffic
        )
        task.stages = functools.partial(_stages, tracks, lead_ns) if host.recorder.pipes else None
        self._show(run, task, lead_ns)
        held = task.reads
        # One that stopped is taken to have written everything, so that one fault is one report.
        task.reads, task.writes = (
            ((), held) if run.stopped or not run.checks else run.checks.footprint()
        )
        for view in task.reads + task.writes:
            view.buffer.users += 1
        host.heap.let_go(held, host.clock.now)

    def _show(self, run: Run, task: Task, lead_ns: int) -> None:
        """What it printed, its timestamps, and what a dump needs to know."""
        watch, dumps = task.watch, self._device._host.dumps
        if text := shown(task.name, ((core._pipes.label, core._area) for core in run.cores)):
            dumps._print(watch.dump if watch else None, text)
        task.marks = [
            (label, (*run.place(core), "s", lead_ns + step.end, lead_ns + step.end, step.site))
            for core in run.cores
            for label, step in core._area.timestamps
        ]
        if watch:
            watch.operands = tuple(
                [
                    [v for v in self.tensors if any(map(v.overlaps, used))]
                    for used in (run.read, run.written)
                ]
            )
            watch.fault = run.stopped
            for each in (
                run.running._memories.locals if run.stopped and run.running and run.values else ()
            ):
                watch.memories[f"{each._view.buffer.name} {each!r}"] = each._view.array().tobytes()


def _timed(run: Run) -> tuple[_Tracks, int, int]:
    """Its tracks, the bytes that reached the memory, and the time before the first instruction."""
    chip, tracks = run.chip, list(run.tracks())
    traffic = schedule(chip, [(place, steps) for place, _, steps in tracks])
    cores = len({place for place, *_ in tracks})
    return tracks, traffic, chip.kernel_start_ns + chip.core_start_ns * (cores - 1)


def _raise(error: Exception) -> None:
    raise error


def _stages(tracks: _Tracks, lead_ns: int) -> Iterator[Stage]:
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
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ArgumentError(f"kernel: {function.__name__} yields, so its body would never run")
        self.function, self.unit = function, unit
        self.__doc__ = function.__doc__

    @functools.cached_property
    def source(self) -> str:
        return inspect.getsource(self.function)

    def __str__(self) -> str:
        return self.source

    def __getitem__(self, blocks: int) -> Callable[..., Launch]:
        return functools.partial(self._launch, whole_number(blocks, "blocks", 1, _MOST_BLOCKS))

    def _launch(
        self, blocks: int, *args: Any, stream: Stream | None = None, **options: Any
    ) -> Launch:
        name = self.function.__name__
        stream = choose_stream(stream, (*args, *options.values()), name)
        task, execution = self._task(stream.device, blocks, args, options)
        stream._queue(f"launch {name}", stream._host.chip.launch_call_ns, task)
        return execution.launch

    def _dry_run(self, device: Device, blocks: int, args: tuple[Any, ...]) -> int:
        run = Run(device, self._task(device, blocks, args, {})[0], self.unit, blocks, dry=True)
        run.execute(self.function, args, {})
        tracks, _, lead_ns = _timed(run)
        return profile(tracks, lead_ns).task_ns

    def _task(
        self, device: Device, blocks: int, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[Task, _Execution]:
        name, values, chip = self.function.__name__, (*args, *options.values()), device._host.chip
        whole_number(blocks, "blocks", 1, _MOST_BLOCKS)
        try:
            inspect.signature(self.function).bind(None, *args, **options)
        except TypeError as error:
            raise ArgumentError(f"{name}: {error}") from None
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
        return Task(name, "kernel", cost, views, gate=gate, call_of=gate), gate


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
