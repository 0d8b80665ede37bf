"""Tensors: typed, strided views of device or pinned memory."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.allocator import MallocPolicy
from ...device.dtypes import BLOCKED_FORMATS, Array, DataType, Format
from ...device.errors import ArgumentError, Code, NpuError, expect
from ...device.layout import Layout, Shape
from ...device.memory import Buffer, View
from ...device.storage import Storage
from ..check.findings import allowed
from ..core.counters import Counters
from ..host.runtime import Host, exclusive
from ..memory.heap import Lease, Sublease
from ..memory.pool import Pool, reserve
from .host_array import HostArray, as_read

if TYPE_CHECKING:
    from .device import Device
    from .stream import Stream


class Tensor:
    """Dropping the last tensor over an allocation is safe: it returns once queued work is done."""

    __slots__ = ("__weakref__", "_host", "_lease", "_view", "device", "format")

    def __init__(
        self,
        host: Host,
        device: "Device | None",
        view: View,
        lease: Lease | Sublease | None,
        format: Format,
    ) -> None:
        self._host, self._view, self._lease = host, view, lease
        self.device = device
        """None for pinned host memory."""
        self.format = format

    @property
    def name(self) -> str:
        return self._view.buffer.name

    @property
    def shape(self) -> Shape:
        return self._view.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, as the vendor counts them."""
        return self._view.layout.strides

    @property
    def offset(self) -> int:
        """In elements, from the start of the allocation."""
        return self._view.layout.offset

    @property
    def dtype(self) -> Any:
        """The numpy dtype, or the `DataType` where numpy has none."""
        dtype = self._view.dtype
        return dtype if dtype.numpy is None else dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.layout.size

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def address(self) -> int:
        """Of the byte that holds the first element."""
        return self._view.buffer.address + self.offset * self._view.dtype.bits // 8

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tensor":
        view = self._view
        shape, strides = view.layout.shape, view.layout.strides
        if type(key) is int and shape and 0 <= key < shape[0] and self.format is _ND:
            row = Layout(shape[1:], strides[1:], view.layout.offset + key * strides[0])
            part = View(view.buffer, view.dtype, row)  # the commonest index, spelt out for speed
            return Tensor(self._host, self.device, part, self._lease, _ND)
        return self._with(view.layout.index(key))

    def reshape(self, *shape: Any) -> "Tensor":
        """A view, never a copy: a shape that the strides cannot express is refused."""
        return self._with(self._view.layout.reshape(*shape))

    def transpose(self, *axes: Any) -> "Tensor":
        """As numpy's: a permutation of all the axes, which by default reverses them."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return self._with(self._view.layout.transpose(order or range(self.ndim)[::-1]), True)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def _with(self, layout: Layout, reordered: bool = False) -> "Tensor":
        view, format = self._view, self.format
        if format is not _ND and format not in BLOCKED_FORMATS:
            format = _ND if reordered or len(layout.shape) != self.ndim else format
        view = View(view.buffer, view.dtype, layout)
        return Tensor(self._host, self.device, view, self._lease, format)

    @exclusive
    def numpy(self) -> Array:
        """Pinned: a live view. Device: a blocking copy that waits for no stream."""
        if self.device is not None:
            return self.device._read(self)
        self._numpy_dtype("tensor.numpy")
        host, buffer = self._host, self._view.buffer
        if not host.values and not buffer.storage:
            buffer.storage = Storage.of_zeros(buffer.stored_bytes)
        if host.checker:
            host.checker.expose(buffer)
        return HostArray.of(self, self._view.array())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device is not None:
            raise ArgumentError(
                f"{self!r} is in device memory: use `await stream.download(t)` or `t.numpy()`"
            )
        return np.array(as_read(self.numpy(), "array"), dtype, copy=copy)

    def _numpy_dtype(self, call: str) -> np.dtype[Any]:
        dtype = self._view.dtype
        if dtype.numpy is None:
            extra = "; install npuloop[hifloat8]" if dtype is DataType.HIFLOAT8 else ""
            raise ArgumentError(
                f"{call}: numpy has no type for {dtype}{extra}", Code.UNSUPPORTED_DATA_TYPE
            )
        return dtype.numpy

    def _zeros(self, call: str) -> Array:
        """What the host reads when there are no values."""
        return np.broadcast_to(np.zeros((), self._numpy_dtype(call)), self.shape)

    @exclusive
    def record_stream(self, stream: "Stream") -> None:
        """Keep a pool from reusing this memory until `stream` has done its work up to the release.

        Other tensors need no such care: they return only once all queued work on them is done.
        """
        self._host.admit("record_stream")
        if not hasattr(stream, "memcpy") or stream._host is not self._host:
            raise ArgumentError(f"record_stream: expected a Stream of this run, found {stream!r}")
        block = self._view.buffer.block
        if block and not self._view.buffer.freed and stream._worker is not block.pool.worker:
            block.also_used_by.append(stream._worker)

    @exclusive
    def free(self) -> None:
        """Give the allocation back at once, without waiting for the tasks that use it."""
        host, buffer = self._host, self._view.buffer
        counters = Counters() if buffer.block else host.tally.memory(buffer.device)
        counters.release_total += 1
        if self.size != buffer.whole.size:
            raise ArgumentError(
                f"tensor.free: expected a whole allocation, found a part of one, {self!r}",
                Code.INVALID_PARAM,
            )
        host.call("tensor.free", 0 if buffer.block else host.chip.free_call_ns)
        lease = self._lease.lease if isinstance(self._lease, Sublease) else None
        if buffer.block and any(lease in capture.leases for capture in host.captures):
            return  # as when it is dropped: the graph keeps what its capture allocated
        if host.checker:
            host.checker.free(buffer)
        elif buffer.freed:
            raise NpuError(f"tensor.free: {self.name!r} has been freed already")
        if not buffer.freed:
            host.heap.free(buffer, host.clock.now)
            counters.release_succ += 1

    def __repr__(self) -> str:
        layout = self._view.layout
        parts = [f"{self._view.dtype}[{', '.join(map(str, self.shape))}]"]
        parts.append("pinned" if self.device is None else f"on device {self.device.index}")
        parts += [f"strides={layout.strides}"] * (not layout.contiguous)
        parts += [f"offset={layout.offset}"] * bool(layout.offset)
        parts += [self.format.name] * (self.format is not _ND)
        parts += ["freed"] * self._view.buffer.freed
        return f"<Tensor {self.name!r} {' '.join(parts)}>"


_ND = Format.ND


def allocate(
    host: Host,
    device: "Device | None",
    shape: Shape,
    dtype: DataType,
    name: str | None,
    call: Callable[[bool], None] | None = None,
    format: Format = _ND,
    policy: MallocPolicy = MallocPolicy.HUGE_FIRST,
    pool: Pool | None = None,
) -> Tensor:
    """`call` spends the host's time, and is told whether a pool had a block ready.

    With none, it is part of a launch, which waits for memory that queued work will give back.
    """
    if name is not None:
        expect(name, str, "name")
    buffer = Buffer("", device.index if device else None, shape, dtype)
    with host.lock:
        block = pool.find(buffer.stored_bytes) if pool else None
        if call:
            call(block is not None)
        buffer.name = name or host.sites.table[host.site].variable or "tensor"
        buffer.site, buffer.made_by, buffer.format = host.site, host.call_id, format
        buffer.may_leak = "leak" in allowed.get()
        if pool:
            lease = pool.settle(buffer, block or pool.grow(buffer))
        else:
            lease = reserve(host, buffer, policy, call is None)
        for capture in host.captures:
            capture.leases.append(lease)
    held = Sublease(lease) if host.captures else lease
    return Tensor(host, device, View(buffer, dtype, buffer.whole), held, format)


def view_on(device: "Device", tensor: Tensor, call: str, pinned: bool = True) -> View:
    """The view behind a tensor, if `device` can use it."""
    if not isinstance(tensor, Tensor):
        hint = "; upload it with dev.tensor(array)" if isinstance(tensor, np.ndarray) else ""
        raise ArgumentError(
            f"{call}: expected a Tensor, found {type(tensor).__name__}{hint}", Code.INVALID_PARAM
        )
    if tensor.device is device:
        return tensor._view
    if tensor._host is not device._host:
        which = "a finished" if tensor._host.finished else "another"
        raise ArgumentError(f"{call}: {tensor!r} belongs to {which} simulation", Code.WRONG_CONTEXT)
    if tensor.device is None and pinned:
        return tensor._view
    raise ArgumentError(
        f"{call}: expected a tensor on device {device.index}, found {tensor!r}", Code.WRONG_CONTEXT
    )


def to_array(values: Any, call: str) -> Array:
    try:
        return np.asarray(as_read(values, call))
    except ValueError as error:
        raise ArgumentError(f"{call}: expected an array ({error})", Code.INVALID_PARAM) from None
