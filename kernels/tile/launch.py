"""Launching a kernel: running its blocks when its task starts, then timing what they issued."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np
from msgspec.structs import replace

from ...device.cores import Stage, schedule
from ...device.cost import Cost
from ...device.errors import ArgumentError, whole_number
from ...device.memory import Partial
from ...scheduler.api.device import Device
from ...scheduler.api.handles import runtime_of, worker_of
from ...scheduler.api.launch import launch
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, unowned, view_of, view_on
from ...scheduler.check.known_values import forget
from ...scheduler.core.task import KERNEL, Body, Task
from ..placement import choose_stream, front_end_of
from ..recipes import to_text
from . import local
from .printing import printed_text
from .profile import Profile, Tracks, profile
from .run import Run, Unit

_MAX_BLOCKS = 65_535
_NOMINAL_NS = 10**6
"""The duration that a kernel's task has until it starts, when the true one is found. An injected
slow-down scales this number, and the true duration is then scaled by the same factor."""


class Launch:
    """A kernel that has been queued. `my_kernel[blocks](...)` returns one."""

    profile: Profile | None = None
    """The kernel's times. None until its task starts. Each replay of a graph sets it again."""


class _Execution(Body):
    """The body of a kernel's task: runs the blocks when the task starts, and sets its duration."""

    runs_at_start = marks_known = True

    def __init__(
        self, kernel: "Kernel", device: Device, blocks: int, args: Any, options: Any
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._blocks = blocks
        self._args = args
        self._options = options
        self.launch = Launch()
        values = (*args, *options.values())
        self.tensors = tuple([view_of(each) for each in values if isinstance(each, Tensor)])
        self.inputs = self.outputs = self.tensors

    def recipe(self) -> dict[str, str]:
        """What an exception dump must record, so that `rerun` can launch the kernel again."""
        built_in = self._kernel.function.__module__ == f"{__package__.rpartition('.')[0]}.library"
        arguments = to_text(
            (self._args, self._options), lambda v: isinstance(v, Tensor), self.tensors
        )
        return {
            "arguments": arguments,
            "block_dim": str(self._blocks),
            "unit": self._kernel.unit,
            "built_in": "yes" if built_in else "",
        }

    def prepare(self, task: Task) -> None:
        runtime = runtime_of(self._device)
        kernel = self._kernel
        run = Run(self._device, task, kernel.unit, self._blocks)
        outer = runtime.refusal
        runtime.refusal = "a kernel must not call the runtime"
        try:
            if not task.error:  # an injected fault sets it, and then the kernel does not run
                with np.errstate(all="ignore"):
                    run.execute(kernel.function, self._args, self._options)
        except Exception as error:
            task.error = error
            run.context.stopped = repr(error)
        finally:
            runtime.refusal = outer
        tracks, traffic, lead_ns = _timed(run)
        self.launch.profile = measured = profile(tracks, lead_ns)
        task.cost = replace(
            task.cost, ns=measured.task_ns * task.cost.ns // _NOMINAL_NS, memory_bytes=traffic
        )
        task.stages = (
            functools.partial(_stages, tracks, lead_ns) if runtime.recorder.pipes else None
        )
        self._report_debug_output(run, task, lead_ns)
        held = task.reads
        # A kernel that stopped counts as writing all its tensors, so one fault gives one report.
        task.reads, task.writes = (
            ((), held) if run.context.stopped or not run.checks else run.checks.footprint()
        )
        if run.context.has_guessed:  # Nobody knows where the kernel would have written.
            task.writes = tuple([Partial(view.buffer, view.dtype, view.layout) for view in held])
        if run.context.has_guessed or run.context.stopped:
            forget(held)
        runtime.retain(task.reads + task.writes)
        runtime.release(held, runtime.clock.now)

    def _report_debug_output(self, run: Run, task: Task, lead_ns: int) -> None:
        """Pass on what the kernel printed, its timestamps, and what a dump needs to know."""
        context = run.context
        watch = context.watch
        if text := printed_text(task.name, ((each.label, each.print_area) for each in run.blocks)):
            show = watch.print if watch else print
            show(text)
        task.marks = [
            (label, (*block.physical_core, "s", lead_ns + step.end, lead_ns + step.end, step.site))
            for block in run.blocks
            for label, step in block.print_area.timestamps
        ]
        if watch:
            watch.operands = tuple(
                [
                    [v for v in self.tensors if any(map(v.overlaps, used))]
                    for used in (context.read, context.written)
                ]
            )
            watch.fault = context.stopped
            if context.stopped and run.running and context.values:
                for each in run.running.memories.locals:
                    view = local.view_of(each)
                    watch.memories[f"{view.buffer.name} {each!r}"] = view.array().tobytes()


def _timed(run: Run) -> tuple[Tracks, int, int]:
    """Give every step of a run its start and end.

    Returns the tracks, the bytes that reached device memory, and the time before the first step.
    """
    chip = run.context.chip
    tracks = list(run.tracks())
    traffic = schedule(chip, [(place, steps) for place, _, steps in tracks])
    cores = len({place for place, *_ in tracks})
    return tracks, traffic, chip.kernel_start_ns + chip.core_start_ns * (cores - 1)


def _stages(tracks: Tracks, lead_ns: int) -> Iterator[Stage]:
    """The busy periods of each pipe, for the trace. Steps that overlap on a pipe are trimmed."""
    for (unit, core), pipe, steps in tracks:
        free = 0.0
        for step in steps:
            if step.end > (start := max(step.start, free)):
                yield unit, core, pipe, lead_ns + start, lead_ns + step.end, step.site
                free = step.end


class Kernel:
    """A tile kernel, as `kernel` makes it. `str()` of it is its source.

    `my_kernel[blocks](*args, stream=None, **options)` queues it and returns a `Launch` at once.
    Each block then calls `function(core, *args, **options)`. Without `stream`, the kernel goes to
    the default stream of its tensors' device, or for torch tensors to torch's current stream.

    Attributes:
        function: The Python function that each block runs.
        unit: The cores that run it: "vector", "cube" or "mix".
    """

    def __init__(self, function: Callable[..., Any], unit: Unit) -> None:
        if unit not in ("vector", "cube", "mix") or not callable(function):
            raise ArgumentError(f'kernel: expected unit="vector", "cube" or "mix", found {unit!r}')
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ArgumentError(f"kernel: {function.__name__} yields, so its body would never run")
        self.function = function
        self.unit = unit
        self.__doc__ = function.__doc__

    @functools.cached_property
    def source(self) -> str:
        """The source code of `function`."""
        return inspect.getsource(self.function)

    def __str__(self) -> str:
        return self.source

    def __getitem__(self, blocks: int) -> Callable[..., Launch]:
        """Choose the number of blocks for a launch.

        Args:
            blocks: From 1 to 65,535. Blocks beyond the number of cores run in rounds. A mixed
                kernel may have at most one block for each cube core.

        Returns:
            A function that takes the kernel's arguments and `stream`, and queues the kernel. It
            raises `ArgumentError` if the arguments do not fit the kernel, if a tensor is not on
            the stream's device, or if a mixed kernel has too many blocks.

        Raises:
            ArgumentError: `blocks` is not a whole number from 1 to 65,535.
        """
        return functools.partial(self._launch, whole_number(blocks, "blocks", 1, _MAX_BLOCKS))

    def _launch(
        self, blocks: int, *args: Any, stream: Stream | None = None, **options: Any
    ) -> Launch:
        name = self.function.__name__
        if front_end := front_end_of((*args, *options.values(), stream)):
            args = front_end.to_native(args)
            options = {key: front_end.to_native(value) for key, value in options.items()}
        stream = choose_stream(stream, (*args, *options.values()), name, front_end)
        task, execution = _make_task(self, stream.device, blocks, args, options)
        runtime = runtime_of(stream)
        with runtime.lock:
            call = runtime.call(f"launch {name}", runtime.chip.launch_call_ns)
            launch(runtime, call, worker_of(stream), task)
        return execution.launch


def dry_run_ns(kernel: Kernel, device: Device, blocks: int, args: tuple[Any, ...]) -> int:
    """How long `kernel[blocks](*args)` would take. Nothing is queued, and no memory is touched."""
    task, _ = _make_task(kernel, device, blocks, args, {})
    run = Run(device, task, kernel.unit, blocks, dry=True)
    run.execute(kernel.function, args, {})
    tracks, _, lead_ns = _timed(run)
    return profile(tracks, lead_ns).task_ns


def replacement_task(
    kernel: Kernel, device: Device, blocks: int, args: tuple[Any, ...], replaces: Sequence[str]
) -> Task:
    """A task for `kernel[blocks](*args)`, to put in a graph in the place of the named operators."""
    task, _ = _make_task(kernel, device, blocks, args, {})
    task.replaces = replaces
    return task


def _make_task(
    kernel: Kernel, device: Device, blocks: int, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Task, _Execution]:
    """Check the arguments of a launch, and make its task."""
    name = kernel.function.__name__
    values = (*args, *options.values())
    chip = runtime_of(device).chip
    whole_number(blocks, "blocks", 1, _MAX_BLOCKS)
    try:
        inspect.signature(kernel.function).bind(None, *args, **options)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    views = tuple(view_on(device, each, name, False) for each in values if isinstance(each, Tensor))
    unit: Literal["cube", "vector"] = "vector" if kernel.unit == "vector" else "cube"
    cores = min(blocks, chip.vector_cores if unit == "vector" else chip.cube_cores)
    vector_units = 0
    if kernel.unit == "mix":
        whole_number(blocks, f"{name}: the blocks of a mixed kernel", 1, chip.cube_cores)
        vector_units = cores * (chip.vector_cores // chip.cube_cores)
    args = tuple(map(_unowned, args))
    options = {key: _unowned(value) for key, value in options.items()}
    execution = _Execution(kernel, device, blocks, args, options)
    cost = Cost(_NOMINAL_NS, "modelled", unit, cores, vector_units=vector_units)
    return Task(name, KERNEL, cost, views, body=execution, invocation=execution), execution


def _unowned(value: Any) -> Any:
    """Replace a tensor with one that has the same address but does not keep the memory alive.

    Every task keeps only addresses, so that a pool or a graph sees when the program drops a tensor.
    """
    if not isinstance(value, Tensor) or value.device is None:
        return value
    return unowned(value.device, view_of(value), value.format)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, unit: Unit = "vector") -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, unit: Unit = "vector") -> Any:
    """Make a function into a tile kernel. Use it as `@kernel` or `@kernel(unit="cube")`.

    Args:
        function: What each block runs. Its first argument is a `Core`. It needs `async def` only
            to wait for other cores, with `sync_all` or `wait_signal`.
        unit: The cores that run it: "vector", "cube" or "mix". In a mixed kernel, each block is a
            cube core and its vector cores, and they all run the function.

    Returns:
        A `Kernel`, to launch as `my_kernel[blocks](*args)`. Without `function`, a decorator.

    Raises:
        ArgumentError: `unit` is unknown, or `function` is a generator or is not callable.
    """
    return functools.partial(Kernel, unit=unit) if function is None else Kernel(function, unit)
