"""The vendor's `aclDataBuffer`."""

from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code, whole_number
from ...device.memory import Buffer, View
from ..check.findings import allowed
from ..core.counters import applying, releasing
from ..host.runtime import Host
from .context import current


class DataBuffer:
    """An (address, size) pair that owns nothing. Neither is checked until a copy uses it."""

    def __init__(self, address: int, size: int) -> None:
        self._host = current()._host
        self._destroyed = False
        with applying(self._host.tally.data_buffers):
            self.update(address, size)
        self._number = self._host.tally.data_buffers.apply_total
        if self._host.checker and "leak" not in allowed.get():
            self._host.data_buffers[self._number] = self._host.sites.caller(2)

    @property
    def address(self) -> int:
        self._check("DataBuffer.address")
        return self._address

    @property
    def size(self) -> int:
        """`aclGetDataBufferSizeV2`."""
        self._check("DataBuffer.size")
        return self._size

    @property
    def size32(self) -> int:
        """`aclGetDataBufferSize`, which keeps only the low 32 bits."""
        return self.size & 0xFFFF_FFFF

    def update(self, address: int, size: int) -> None:
        self._check("DataBuffer.update")
        self._address, self._size = (
            whole_number(address, "DataBuffer address"),
            whole_number(size, "DataBuffer size"),
        )

    def destroy(self) -> None:
        """Ends the pair. The memory stays as it is."""
        with releasing(self._host.tally.data_buffers):
            self._check("DataBuffer.destroy")
            self._destroyed = True
            self._host.data_buffers.pop(self._number, None)

    def _check(self, call: str) -> None:
        if self._destroyed:
            raise ArgumentError(f"{call}: the data buffer has been destroyed", Code.INVALID_PARAM)

    def _bytes(self, host: Host, device: int, call: str) -> View:
        self._check(call)
        if self._host is not host:
            raise ArgumentError(f"{call}: {self!r} is of another simulation", Code.WRONG_CONTEXT)
        if not self._size:  # the vendor checks no address then
            return Buffer("nothing", device, (0,), DataType.UINT8).bytes(0, 0)
        host.heap.read_notes()
        if (buffer := host.heap.find(self._address)) is None:
            raise ArgumentError(
                f"{call}: {self!r} points into no live allocation. It owns nothing, "
                "so keep the tensor that it points into",
                Code.RT_PARAM_INVALID,
            )
        offset = self._address - buffer.address
        if offset + self._size > buffer.nbytes:
            raise ArgumentError(
                f"{call}: {self!r} runs past the end of {buffer.name!r}, "
                f"which has {buffer.nbytes - offset} bytes from there",
                Code.RT_PARAM_INVALID,
            )
        return buffer.bytes(offset, self._size)

    def __repr__(self) -> str:
        return f"DataBuffer({self._address:#x}, {self._size})"
