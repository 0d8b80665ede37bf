"""The format of a dump file: the header's length, the header, and then the tensors' bytes."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....device.dtypes import Array, DataType, Format, packed_bytes
from ....device.layout import Shape
from ....device.units import round_up
from .schema import header_type

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 2**24
_MAX_AXES = 32
_MAX_TENSORS = 2**16
_PADDING_BYTES = 32
# The data types, by their numbers in a dump, which differ from `DataType`'s own.
# None marks a number for which we have no type.
_TYPES = [
    "UNDEFINED", "FLOAT", "FLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64", "UINT32",
    "UINT64", "BOOL", "DOUBLE", "STRING", None, None, "COMPLEX64", "COMPLEX128", *[None] * 9,
    "BF16", "INT4", "UINT1", None, None, "COMPLEX32", "HIFLOAT8", "FLOAT8_E5M2", "FLOAT8_E4M3FN",
    "FLOAT8_E8M0", "FLOAT6_E3M2", "FLOAT6_E2M3", "FLOAT4_E2M1", "FLOAT4_E1M2",
]  # fmt: skip


@dataclass
class DumpedTensor:
    """One input or output in a dump file.

    Attributes:
        array: The values. They are raw bytes if numpy lacks the type or the file does not state it.
        dtype: The type of the elements.
        format: The number of the memory format, as in `Format`.
        original_shape: The shape before the tensor was put in that format. None means the shape
            of `array`.
    """

    array: Array
    dtype: DataType
    format: int = Format.ND
    original_shape: Shape | None = None


@dataclass
class DumpFile:
    """The contents of one dump file, as `Dumped.read` returns them.

    Attributes:
        name: The operator's name, such as "matmul4".
        time_us: When the dump was taken, in microseconds. npuloop writes the task's simulated end.
        inputs: The tensors that the task read, if they were dumped.
        outputs: The tensors that the task wrote, if they were dumped.
        attributes: Other facts, as text. npuloop writes "type", "site", "stream" and more.
        message: The description of the fault, or "" if this is not an exception dump.
        buffers: Raw memory, such as the local tensors of a core that faulted.
        workspaces: The raw bytes of the operator's workspaces.
    """

    name: str
    time_us: int
    inputs: list[DumpedTensor]
    outputs: list[DumpedTensor]
    attributes: dict[str, str] = field(default_factory=dict)
    message: str = ""
    buffers: list[bytes] = field(default_factory=list)
    workspaces: list[bytes] = field(default_factory=list)

    def encode(self) -> bytes:
        """Write the contents in the vendor's dump format.

        Returns:
            The bytes of the file.

        Raises:
            DumpError: protobuf is not installed.
        """
        header = header_type()(version="2.0", dump_time=self.time_us)
        header.op_name = _valid_utf8(self.name)
        header.dfx_message = _valid_utf8(self.message)
        payloads = []
        for entries, tensors in ((header.input, self.inputs), (header.output, self.outputs)):
            for tensor in tensors:
                payload = _packed(tensor)
                payloads.append(payload)
                entry = entries.add(data_type=_TYPES.index(tensor.dtype.name), size=len(payload))
                entry.format = tensor.format
                shape, original = tensor.array.shape, tensor.original_shape
                entry.shape.dim.extend(shape)
                entry.original_shape.dim.extend(shape if original is None else original)
        for entries, blocks in self._raw_sections(header, bool(self.message)):
            for data in blocks:
                entries.add(size=len(data))
                payloads.append(data)
        for name, value in self.attributes.items():
            header.attr.add(name=name, value=_valid_utf8(value))
        encoded = header.SerializeToString()
        return b"".join([_LENGTH.pack(len(encoded)), encoded, *payloads])

    @staticmethod
    def decode(data: bytes, of_a_fault: bool = False) -> "DumpFile":
        """Parse a dump file, whether npuloop or the vendor wrote it.

        Args:
            data: The bytes of the file.
            of_a_fault: Whether this is an exception dump, which stores its workspaces before its
                buffers. A file that has a fault's message is always read as one.

        Returns:
            The contents. The arrays may share memory with `data`.

        Raises:
            ValueError: The data is damaged, is cut short, or is not a dump.
            DumpError: protobuf is not installed.
        """
        header, position = _parse_header(data)
        sections = header.input, header.output, header.buffer, header.space
        if (count := sum(map(len, sections))) > _MAX_TENSORS:
            raise ValueError(f"expected at most {_MAX_TENSORS} tensors and buffers, found {count}")
        listed_bytes = sum(entry.size for entries in sections for entry in entries)
        if listed_bytes != len(data) - position:
            raise ValueError(
                f"its header lists {listed_bytes} bytes of data, but it has {len(data) - position}"
            )

        def take(size: int) -> memoryview:
            nonlocal position
            position += size
            return memoryview(data)[position - size : position]

        inputs, outputs = (
            [_parse_tensor(entry, take, f"{role} {index}") for index, entry in enumerate(entries)]
            for role, entries in (("input", header.input), ("output", header.output))
        )
        attributes = {each.name: each.value for each in header.attr}
        file = DumpFile(
            header.op_name, header.dump_time, inputs, outputs, attributes, header.dfx_message
        )
        for entries, blocks in file._raw_sections(header, of_a_fault or bool(file.message)):
            blocks.extend(bytes(take(entry.size)) for entry in entries)
        return file

    def _raw_sections(self, header: Any, of_a_fault: bool) -> list[tuple[Any, list[bytes]]]:
        """Return the buffers and the workspaces in the file's order, with their header entries."""
        buffers = header.buffer, self.buffers
        workspaces = header.space, self.workspaces
        return [workspaces, buffers] if of_a_fault else [buffers, workspaces]


def _valid_utf8(text: str) -> str:
    """Escape the characters that UTF-8 cannot encode, which protobuf would refuse."""
    return text.encode(errors="backslashreplace").decode()


def _parse_header(data: bytes) -> tuple[Any, int]:
    """Return the header, and the position at which the tensors' bytes begin."""
    if len(data) < _LENGTH.size:
        raise ValueError(f"expected a dump, found a file of {len(data)} bytes")
    [length] = _LENGTH.unpack_from(data)
    header = header_type()()
    if not 0 < length <= min(len(data) - _LENGTH.size, _MAX_HEADER_BYTES):
        raise ValueError(
            f"it is cut short, or no dump: it starts with a header of {length} bytes, "
            f"and has {len(data)}"
        )
    try:
        header.ParseFromString(data[_LENGTH.size : _LENGTH.size + length])
    except Exception as error:  # protobuf's error classes are imported only on demand
        raise ValueError(f"its header is damaged: {error}") from None
    return header, _LENGTH.size + length


def _packed(tensor: DumpedTensor) -> bytes:
    """Return a tensor's bytes. Elements narrower than a byte are packed, from the lowest bit up."""
    raw = tensor.array.tobytes()
    width = tensor.dtype.bits
    if not 0 < width < 8:
        return raw
    bits = np.unpackbits(np.frombuffer(raw, np.uint8)[:, None], 1, width, "little")
    return np.packbits(bits, bitorder="little").tobytes()


def _parse_tensor(entry: Any, take: Callable[[int], memoryview], what: str) -> DumpedTensor:
    """Read the tensor that a header entry describes. `take` returns the file's next bytes."""
    type_name = _TYPES[entry.data_type] if 0 <= entry.data_type < len(_TYPES) else None
    dtype = DataType(type_name or "UNDEFINED")
    shape = tuple(entry.shape.dim)
    raw = np.frombuffer(take(entry.size), np.uint8)
    if not dtype.bits:
        return DumpedTensor(raw, dtype, entry.format, shape)
    count = math.prod(shape[:_MAX_AXES])
    needed = packed_bytes(count, dtype)
    padded = round_up(needed, _PADDING_BYTES)
    if entry.size not in (needed, padded, padded + _PADDING_BYTES) or len(shape) > _MAX_AXES:
        raise ValueError(
            f"{what} is {dtype}{list(shape[:_MAX_AXES])}, which is not its {entry.size} bytes"
        )
    if dtype.bits < 8:
        bits = np.unpackbits(raw, count=count * dtype.bits, bitorder="little")
        raw = np.packbits(bits.reshape(count, dtype.bits), 1, "little").reshape(-1)
    array = raw[: count * dtype.stored_bytes].view(dtype.stored).reshape(shape)
    return DumpedTensor(array, dtype, entry.format, tuple(entry.original_shape.dim))
