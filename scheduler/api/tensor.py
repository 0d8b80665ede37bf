"""Tensors: typed, strided views of device or pinned memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.dtypes import BLOCKED_FORMATS, Array, Format
from ...device.errors import ArgumentError, Code, NpuError, whole_number
from ...device.known import is_small
from ...device.layout import Layout, Shape
from ...device.memory import View
from ...device.selection import along
from ...device.storage import Storage
from ..check.checker import Checker
from ..graph.capture import recordings_of
from ..host.runtime import Runtime
from ..memory.block import Block
from ..memory.counters import Counters
from ..memory.lease import Lease, Sublease
from .copies import copy_synchronously, download_task, numpy_dtype
from .handles import Handle, exclusive, runtime_of, worker_of
from .host_array import HostArray, PinnedMemory, as_read

if TYPE_CHECKING:
    from .device import Device
    from .stream import Stream

_ND = Format.ND


class Tensor(Handle):
    """A typed, strided view of device memory or of pinned host memory.

    Indexing a tensor, by numpy's basic indexing, gives another view. Dropping the last tensor over
    an allocation is safe: the memory returns once the queued work on it is done.

    Attributes:
        device: The device that holds the memory, or None for pinned memory.
        format: The `Format` that the tensor is labelled with.
    """

    __slots__ = ("__weakref__", "_lease", "_runtime", "_view", "device", "format")

    def __init__(
        self,
        runtime: Runtime,
        device: "Device | None",
        view: View,
        lease: Lease | Sublease | None,
        format: Format,
    ) -> None:
        self._runtime = runtime
        self._view = view
        self._lease = lease
        self.device = device
        self.format = format

    @property
    def name(self) -> str:
        """The name of the allocation, as findings show it."""
        return self._view.buffer.name

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._view.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis. It is counted in elements, as the vendor does."""
        return self._view.layout.strides

    @property
    def offset(self) -> int:
        """The number of elements from the start of the allocation to the first element."""
        return self._view.layout.offset

    @property
    def dtype(self) -> Any:
        """The numpy dtype, or the `DataType` where numpy has none."""
        dtype = self._view.dtype
        return dtype if dtype.numpy is None else dtype.numpy

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.layout.size

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes. Types of less than a byte count as packed."""
        return self._view.nbytes

    @property
    def address(self) -> int:
        """The simulated address of the byte that holds the first element."""
        return self._view.buffer.address + self.offset * self._view.dtype.bits // 8

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tensor":
        view = self._view
        shape, strides = view.layout.shape, view.layout.strides
        if type(key) is int and shape and 0 <= key < shape[0] and self.format is _ND:
            # This is the most common index, so it has a fast path.
            row = Layout(shape[1:], strides[1:], view.layout.offset + key * strides[0])
            part = View(view.buffer, view.dtype, row)
            return Tensor(self._runtime, self.device, part, self._lease, _ND)
        if self.format is _ND:
            part = View(view.buffer, view.dtype, view.layout.index(key))
            return Tensor(self._runtime, self.device, part, self._lease, _ND)
        return self._with(view.layout.index(key))

    def reshape(self, *shape: Any) -> "Tensor":
        """Return a view with another shape. It is never a copy.

        Args:
            *shape: The new sizes, or one sequence of them. One size may be -1.

        Raises:
            ArgumentError: The number of elements differs, or strides cannot express the shape.
        """
        return self._with(self._view.layout.reshape(*shape))

    def transpose(self, *axes: Any) -> "Tensor":
        """Return a view with its axes permuted, as numpy does.

        Args:
            *axes: The new order of all the axes. By default, they are reversed.

        Raises:
            ArgumentError: `axes` is not a permutation.
        """
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return self._with(self._view.layout.transpose(order or range(self.ndim)[::-1]), True)

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.transpose()

    def indexed(self, indices: "Tensor | Sequence[int]", dim: int = 0) -> "Indexed":
        """Name some slices of this tensor, for the `reads` or the `writes` of `stream.task`.

        Only those slices are judged. The task's `run` function still gets the whole tensor.

        Args:
            indices: Whole numbers, or an integer tensor whose values count when the task runs. The
                task reads that tensor too. An index outside the axis names nothing.
            dim: The axis that is indexed.

        Raises:
            ArgumentError: The indices are not integers, or there is no such axis.
        """
        whole_number(dim, "tensor.indexed dim", -self.ndim, self.ndim - 1)
        named = (
            indices if isinstance(indices, Tensor) else to_array(indices, "tensor.indexed").copy()
        )
        if named.size and np.dtype(named.dtype).kind not in "iu":
            raise ArgumentError(f"tensor.indexed: expected integers, found {indices!r}")
        return Indexed(self, named, dim)

    def _with(self, layout: Layout, reordered: bool = False) -> "Tensor":
        view, format = self._view, self.format
        if format is not _ND and format not in BLOCKED_FORMATS:
            format = _ND if reordered or len(layout.shape) != self.ndim else format
        view = View(view.buffer, view.dtype, layout)
        return Tensor(self._runtime, self.device, view, self._lease, format)

    @exclusive
    def numpy(self) -> Array:
        """Return the elements as an ndarray.

        For pinned memory this is a live view, whose reads and writes are checked. For device memory
        it is a blocking copy which, like the vendor's, waits for no stream.

        Raises:
            ArgumentError: numpy has no type for the elements.
            CaptureError: A capture forbids blocking copies.
        """
        runtime, buffer = self._runtime, self._view.buffer
        if self.device is not None:
            task, array = download_task(self.device, self._view, "tensor.numpy")
            copy_synchronously(self.device, "tensor.numpy", task)
            return array
        numpy_dtype(self._view, "tensor.numpy")
        if not runtime.values and not buffer.storage:
            is_kept = is_small(View(buffer, buffer.dtype, buffer.whole))
            buffer.storage = Storage.of_zeros(buffer.stored_bytes, is_writable=is_kept)
        if checker := runtime.slots.get(Checker):
            checker.mark_exposed(buffer)
        return HostArray.of(PinnedMemory(runtime, self._view, self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device is not None:
            raise ArgumentError(
                f"{self!r} is in device memory: use `await stream.download(t)` or `t.numpy()`"
            )
        return np.array(as_read(self.numpy(), "array"), dtype, copy=copy)

    @exclusive
    def record_stream(self, stream: "Stream") -> None:
        """Tell this tensor's pool that another stream uses it.

        After the tensor is released, the pool does not reuse its memory until that stream has done
        the work that it had then. A tensor from no pool needs no such call.

        Args:
            stream: The other stream.

        Raises:
            ArgumentError: `stream` is not a stream of this simulation.
        """
        self._runtime.expect_callable("record_stream")
        if not hasattr(stream, "memcpy") or runtime_of(stream) is not self._runtime:
            raise ArgumentError(f"record_stream: expected a Stream of this run, found {stream!r}")
        buffer, worker = self._view.buffer, worker_of(stream)
        if (block := buffer.slots.get(Block)) and not buffer.freed:
            block.record_stream(worker)

    @exclusive
    def free(self) -> None:
        """Give the allocation back at once. Like the vendor's call, this waits for no task.

        Raises:
            ArgumentError: The tensor is only a part of its allocation.
        """
        runtime, buffer = self._runtime, self._view.buffer
        is_pooled = Block in buffer.slots
        counters = Counters() if is_pooled else runtime.counters.memory(buffer.device)
        counters.release_total += 1
        if self.size != buffer.whole.size:
            raise ArgumentError(
                f"tensor.free: expected a whole allocation, found a part of one, {self!r}",
                Code.INVALID_PARAM,
            )
        call = runtime.call("tensor.free", 0 if is_pooled else runtime.chip.free_call_ns)
        if is_pooled and isinstance(self._lease, Sublease):
            recordings = recordings_of(call.strand.process).open
            if any(self._lease.lease in each.leases for each in recordings):
                return  # The graph keeps what its capture allocated, as if it had been dropped.
        if checker := runtime.slots.get(Checker):
            checker.check_free(buffer, call)
        elif buffer.freed:
            raise NpuError(f"tensor.free: {self.name!r} has been freed already")
        if not buffer.freed:
            runtime.heap.free(buffer, runtime.clock.now)
            counters.release_succ += 1

    def __repr__(self) -> str:
        layout = self._view.layout
        parts = [f"{self._view.dtype}[{', '.join(map(str, self.shape))}]"]
        parts.append("pinned" if self.device is None else f"on device {self.device.index}")
        if not layout.contiguous:
            parts.append(f"strides={layout.strides}")
        if layout.offset:
            parts.append(f"offset={layout.offset}")
        if self.format is not _ND:
            parts.append(self.format.name)
        if self._view.buffer.freed:
            parts.append("freed")
        return f"<Tensor {self.name!r} {' '.join(parts)}>"


@dataclass(frozen=True)
class Indexed:
    """Some slices of a tensor, as `Tensor.indexed` names them."""

    _tensor: Tensor
    _indices: Tensor | Array
    _dim: int


def slices_on(device: "Device", slices: Indexed, call: str) -> View:
    """Return the view of some slices, or raise if `device` cannot use them."""
    indices = slices._indices
    named = view_on(device, indices, call) if isinstance(indices, Tensor) else indices
    whole = view_on(device, slices._tensor, call)
    return along("indices").of(whole, {"indices": named, "dim": slices._dim})


view_of: Callable[[Tensor], View] = attrgetter("_view")
"""Returns the view behind a tensor."""


def with_view(tensor: Tensor, view: View) -> Tensor:
    """Return a tensor over other elements of the same allocation, which it keeps alive too."""
    return Tensor(tensor._runtime, tensor.device, view, tensor._lease, tensor.format)


def with_layout(tensor: Tensor, layout: Layout) -> Tensor:
    """Return a view of the same allocation with any layout."""
    return tensor._with(layout)


def unowned(device: "Device", view: View, format: Format = _ND) -> Tensor:
    """Return a tensor that, like a task, has only an address and keeps no memory alive."""
    return Tensor(runtime_of(device), device, view, None, format)


def view_on(device: "Device", tensor: Tensor, call: str, pinned: bool = True) -> View:
    """Return the view behind a tensor, or raise if `device` cannot use it.

    `pinned` says whether pinned memory is accepted too.
    """
    if not isinstance(tensor, Tensor):
        hint = "; upload it with dev.tensor(array)" if isinstance(tensor, np.ndarray) else ""
        kind = type(tensor)
        if kind.__module__.partition(".")[0] == "torch":
            found = f"a torch.Tensor on {getattr(tensor, 'device', 'no device')}"
        else:
            found = kind.__name__
        raise ArgumentError(f"{call}: expected a Tensor, found {found}{hint}", Code.INVALID_PARAM)
    if tensor.device is device:
        return tensor._view
    if tensor._runtime is not runtime_of(device):
        which = "a finished" if tensor._runtime.finished else "another"
        raise ArgumentError(f"{call}: {tensor!r} belongs to {which} simulation", Code.WRONG_CONTEXT)
    if tensor.device is None and pinned:
        return tensor._view
    raise ArgumentError(
        f"{call}: expected a tensor on device {device.index}, found {tensor!r}", Code.WRONG_CONTEXT
    )


def to_array(values: Any, call: str) -> Array:
    """Turn an argument into an ndarray. If it is pinned memory, this counts as a host read."""
    try:
        return np.asarray(as_read(values, call))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{call}: expected an array ({error})", Code.INVALID_PARAM) from None
