"""Declaring a tile kernel, and queuing it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

from ...device.cost import Cost
from ...device.errors import ArgumentError, whole_number
from ...scheduler.api.device import Device
from ...scheduler.api.handles import runtime_of, worker_of
from ...scheduler.api.launch import launch
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, unowned, view_of, view_on
from ...scheduler.core.task import KERNEL, Task
from ..placement import choose_stream, front_end_of
from .execution import NOMINAL_NS, Execution, Launch, timed
from .profile import profile
from .run import Run, Unit

_MAX_BLOCKS = 65_535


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
    tracks, _, lead_ns = timed(run)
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
) -> tuple[Task, Execution]:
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
    execution = Execution(kernel.function, kernel.unit, device, blocks, args, options)
    cost = Cost(NOMINAL_NS, "modelled", unit, cores, vector_units=vector_units)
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
