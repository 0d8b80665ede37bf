"""The vendor's `aclDataBuffer`."""

from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code, whole_number
from ...device.memory import Buffer, View
from ..check.findings import Findings, allowed
from ..check.leaks import LiveDataBuffers
from ..host.runtime import Runtime
from ..memory.counters import applying, releasing
from .context import current_runtime
from .handles import Handle


class DataBuffer(Handle):
    """An address and a size, which own no memory. Either end of `stream.memcpy` can be one.

    Neither is checked until a copy uses them. After `destroy`, every use raises `ArgumentError`.

    Args:
        address: A simulated address, such as `tensor.address`.
        size: The number of bytes.

    Raises:
        ArgumentError: The address or the size is not a whole number of 0 or more.
    """

    def __init__(self, address: int, size: int) -> None:
        runtime = self._runtime = current_runtime()
        self._destroyed = False
        with applying(runtime.counters.data_buffers):
            self.update(address, size)
        self._number = runtime.counters.data_buffers.apply_total
        site = runtime.sites.caller(2)
        if Findings in runtime.slots and "leak" not in allowed.get():
            runtime.slots[LiveDataBuffers][self._number] = site
        with runtime.lock:
            # A stream callback may create a data buffer too, but it has no lane of the host.
            if not runtime.refusal:
                runtime.record_span("DataBuffer", "host", site, runtime.clock.now)

    @property
    def address(self) -> int:
        """The address, as `aclGetDataBufferAddr` returns it."""
        self._expect_alive("DataBuffer.address")
        return self._address

    @property
    def size(self) -> int:
        """The size in bytes, as `aclGetDataBufferSizeV2` returns it."""
        self._expect_alive("DataBuffer.size")
        return self._size

    @property
    def size32(self) -> int:
        """The low 32 bits of the size, as `aclGetDataBufferSize` returns them."""
        return self.size & 0xFFFF_FFFF

    def update(self, address: int, size: int) -> None:
        """Point the data buffer at other memory.

        Args:
            address: A simulated address.
            size: The number of bytes.

        Raises:
            ArgumentError: The address or the size is not a whole number of 0 or more.
        """
        self._expect_alive("DataBuffer.update")
        address = whole_number(address, "DataBuffer address")
        self._size = whole_number(size, "DataBuffer size")
        self._address = address

    def destroy(self) -> None:
        """Destroy the data buffer. The memory that it points to stays as it is.

        Raises:
            ArgumentError: The data buffer has been destroyed already.
        """
        with releasing(self._runtime.counters.data_buffers):
            self._expect_alive("DataBuffer.destroy")
            self._destroyed = True
            self._runtime.slots[LiveDataBuffers].pop(self._number, None)

    def _expect_alive(self, call: str) -> None:
        if self._destroyed:
            raise ArgumentError(f"{call}: the data buffer has been destroyed", Code.INVALID_PARAM)

    def __repr__(self) -> str:
        return f"DataBuffer({self._address:#x}, {self._size})"


def bytes_of(data: DataBuffer, runtime: Runtime, device: int, call: str) -> View:
    """Return the bytes that a data buffer points to, or raise if they are not all allocated."""
    data._expect_alive(call)
    if data._runtime is not runtime:
        raise ArgumentError(f"{call}: {data!r} is of another simulation", Code.WRONG_CONTEXT)
    if not data.size:  # The vendor does not check the address of an empty copy.
        return Buffer("nothing", device, (0,), DataType.UINT8).bytes(0, 0)
    runtime.heap.process_dropped()
    if (buffer := runtime.heap.find(data.address)) is None:
        raise ArgumentError(
            f"{call}: {data!r} points into no live allocation. It owns nothing, "
            "so keep the tensor that it points into",
            Code.RT_PARAM_INVALID,
        )
    offset = data.address - buffer.address
    if offset + data.size > buffer.nbytes:
        raise ArgumentError(
            f"{call}: {data!r} runs past the end of {buffer.name!r}, "
            f"which has {buffer.nbytes - offset} bytes from there",
            Code.RT_PARAM_INVALID,
        )
    return buffer.bytes(offset, data.size)
