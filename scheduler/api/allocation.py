"""Makes new tensors. The caller holds the runtime's lock."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...device.allocator import MallocPolicy
from ...device.dtypes import DataType, Format
from ...device.layout import Shape
from ...device.memory import Buffer, View
from ..check.findings import allowed
from ..graph.capture import Recordings
from ..host.runtime import Runtime
from ..host.strand import HostCall
from ..memory.lease import Lease, Sublease
from ..memory.pool import Pool
from .handles import runtime_of
from .tensor import Tensor

if TYPE_CHECKING:
    from .device import Device


def allocate(
    runtime: Runtime,
    device: "Device | None",
    call: HostCall,
    shape: Shape,
    dtype: DataType,
    name: str | None = None,
    format: Format = Format.ND,
    policy: MallocPolicy = MallocPolicy.HUGE_FIRST,
    may_wait: bool = False,
) -> Tensor:
    """Allocate a tensor as part of `call`. With no device, it is pinned.

    With `may_wait`, a full device makes the call wait for memory that queued tasks will release.
    """
    buffer = Buffer("", device.index if device else None, shape, dtype)
    label(runtime, call, buffer, name, format)
    return _to_tensor(runtime, device, call, runtime.heap.allocate(buffer, policy, may_wait))


def allocate_from_pool(
    device: "Device",
    pool: Pool,
    make_call: Callable[[bool], HostCall],
    shape: Shape,
    dtype: DataType,
    name: str | None = None,
    format: Format = Format.ND,
) -> Tensor:
    """Allocate a tensor from a stream's pool. `make_call` is told whether a block was cached."""
    runtime = runtime_of(device)
    buffer = Buffer("", device.index, shape, dtype)
    block = pool.take_cached(buffer.stored_bytes)
    call = make_call(block is not None)
    label(runtime, call, buffer, name, format)
    return _to_tensor(runtime, device, call, pool.assign(block or pool.grow(buffer), buffer))


def label(
    runtime: Runtime, call: HostCall, buffer: Buffer, name: str | None, format: Format
) -> None:
    """Say which call has made a buffer, and give it the name that findings will show."""
    buffer.name = name or runtime.sites.table[call.site].variable or "tensor"
    buffer.format = format
    buffer.site = call.site
    buffer.made_by = call.id
    buffer.may_leak = "leak" in allowed.get()


def _to_tensor(runtime: Runtime, device: "Device | None", call: HostCall, lease: Lease) -> Tensor:
    buffer = lease.buffer
    view = View(buffer, buffer.dtype, buffer.whole)
    recordings = call.strand.process.slots.get(Recordings)
    if not (recordings and recordings.open):
        return Tensor(runtime, device, view, lease, buffer.format)
    for recording in recordings.open:
        recording.allocated(lease)
    return Tensor(runtime, device, view, Sublease(lease), buffer.format)
