"""The public functions that act on the running simulation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...device.dtypes import fixed_width
from ...device.errors import ArgumentError, Code, expect, whole_number
from ...device.known import is_small
from ...device.layout import ShapeLike, to_shape
from ...device.units import to_ns
from ..check.checker import Checker
from .allocation import allocate
from .context import current_runtime
from .device import Device, Devices
from .handles import runtime_of
from .tensor import Tensor, to_array, view_of


def get_device(index: int = 0) -> Device:
    """Return a device of the running simulation.

    Args:
        index: The device's number, from 0.

    Raises:
        ArgumentError: The simulation has no such device.
        NpuError: No simulation is running.
    """
    devices = current_runtime().slots[Devices]
    if not 0 <= whole_number(index, "get_device", -(2**63)) < len(devices):
        raise ArgumentError(
            f"get_device: expected an index from 0 to {len(devices) - 1}, found {index}; "
            "Simulation(devices=n) makes more",
            Code.INVALID_DEVICE,
        )
    return devices[index]


def host_work(us: float) -> None:
    """Spend host CPU time, which blocks the event loop. Python's own running time never counts.

    Args:
        us: The time in microseconds.

    Raises:
        ArgumentError: The time is negative, or is not a number.
    """
    ns = to_ns(us, "host_work")
    runtime = current_runtime()
    with runtime.lock:
        runtime.call("host_work", ns)


@contextlib.contextmanager
def annotate(name: str) -> Iterator[None]:
    """Mark a `with` scope as a range on the calling task's lane of the trace.

    Args:
        name: The name of the range.

    Raises:
        ArgumentError: The name is not a string.
    """
    expect(name, str, "annotate")
    runtime = current_runtime()
    runtime.expect_callable("annotate")
    site = runtime.sites.caller(2)
    start_ns = runtime.clock.now
    try:
        yield
    finally:
        with runtime.lock:
            runtime.record_span(name, "range", site, start_ns)


def pinned_empty(shape: ShapeLike, dtype: Any, name: str | None = None) -> Tensor:
    """Allocate page-locked host memory, which streams can copy without blocking the host.

    Args:
        shape: A size, or a sequence of sizes.
        dtype: A numpy dtype, a `DataType`, or the name of either.
        name: The name in findings. By default, the variable that the result is assigned to.

    Returns:
        A tensor that holds poison until it is written. `tensor.numpy()` gives a live view of it.

    Raises:
        ArgumentError: An argument is not valid.
    """
    runtime = current_runtime()
    sizes = to_shape(shape)
    element = fixed_width(dtype)
    if name is not None:
        expect(name, str, "name")
    with runtime.lock:
        call = runtime.call("pinned", runtime.chip.malloc_call_ns)
        tensor = allocate(runtime, None, call, sizes, element, name)
    view = view_of(tensor)
    view.buffer.known = is_small(view)
    return tensor


def pinned(array: ArrayLike, name: str | None = None) -> Tensor:
    """Return a tensor in page-locked host memory that holds a copy of `array`.

    Args:
        array: The values, as anything that numpy can turn into an array.
        name: The name in findings. By default, the variable that the result is assigned to.

    Raises:
        ArgumentError: The values are no array, or the chip has no such dtype.
    """
    source = to_array(array, "pinned")
    tensor = pinned_empty(source.shape, source.dtype, name)
    runtime, view = runtime_of(tensor), view_of(tensor)
    if checker := runtime.slots.get(Checker):
        checker.mark_initialized(view.buffer)
    if runtime.values or view.buffer.known:
        np.copyto(view.array(overwrite=True), source)
    return tensor
