"""The functions that act on the running simulation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...device.dtypes import fixed_width
from ...device.errors import ArgumentError, Code, expect, whole_number
from ...device.layout import ShapeLike, to_shape
from ...device.units import to_ns
from .context import current
from .device import Device
from .tensor import Tensor, allocate, to_array


def get_device(index: int = 0) -> Device:
    devices = current()._devices
    if not 0 <= whole_number(index, "get_device", -(2**63)) < len(devices):
        raise ArgumentError(
            f"get_device: expected an index from 0 to {len(devices) - 1}, found {index}; "
            "Simulation(devices=n) makes more",
            Code.INVALID_DEVICE,
        )
    return devices[index]


def host_work(us: float) -> None:
    """Spend host CPU time, which blocks the loop. Python's own running time is never counted."""
    ns = to_ns(us, "host_work")
    host = current()._host
    with host.lock:
        host.call("host_work", ns)


@contextlib.contextmanager
def annotate(name: str) -> Iterator[None]:
    """Mark a named range on the calling task's lane."""
    expect(name, str, "annotate")
    host = current()._host
    host.admit("annotate")
    site, start = host.sites.caller(2), host.clock.now
    try:
        yield
    finally:
        with host.lock:
            host.record(name, "range", site, start)


def pinned_empty(shape: ShapeLike, dtype: Any, name: str | None = None) -> Tensor:
    """Page-locked host memory, which streams copy without blocking the host."""
    host, sizes, kind = current()._host, to_shape(shape), fixed_width(dtype)
    return allocate(
        host, None, sizes, kind, name, lambda _: host.call("pinned", host.chip.malloc_call_ns)
    )


def pinned(array: ArrayLike, name: str | None = None) -> Tensor:
    """A page-locked copy of `array`."""
    source = to_array(array, "pinned")
    tensor = pinned_empty(source.shape, source.dtype, name)
    if checker := tensor._host.checker:
        checker.written_at_birth(tensor._view.buffer)
    if tensor._host.values:
        np.copyto(tensor._view.array(overwrite=True), source)
    return tensor
