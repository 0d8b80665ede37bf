"""A dump file: the length of a header, the header, and then the tensors' bytes."""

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
_MOST_HEADER_BYTES, _MOST_AXES, _PADDING = 2**24, 32, 32
_MOST_TENSORS = 2**16
# A dump numbers the types in its own way. None marks a number that we have no type for.
_TYPES = [
    "UNDEFINED", "FLOAT", "FLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64", "UINT32",
    "UINT64", "BOOL", "DOUBLE", "STRING", None, None, "COMPLEX64", "COMPLEX128", *[None] * 9,
    "BF16", "INT4", "UINT1", None, None, "COMPLEX32", "HIFLOAT8", "FLOAT8_E5M2", "FLOAT8_E4M3FN",
    "FLOAT8_E8M0", "FLOAT6_E3M2", "FLOAT6_E2M3", "FLOAT4_E2M1", "FLOAT4_E1M2",
]  # fmt: skip


@dataclass
class DumpedTensor:
    array: Array
    """Bytes, for a type that numpy lacks or the file does not state."""
    dtype: DataType
    format: int = Format.ND
    original_shape: Shape | None = None


@dataclass
class DumpFile:
    name: str
    time_us: int
    inputs: list[DumpedTensor]
    outputs: list[DumpedTensor]
    attributes: dict[str, str] = field(default_factory=dict)
    message: str = ""
    """Of a fault."""
    buffers: list[bytes] = field(default_factory=list)
    workspaces: list[bytes] = field(default_factory=list)

    def encode(self) -> bytes:
        header = header_type()(version="2.0", dump_time=self.time_us)
        header.op_name, header.dfx_message = _text(self.name), _text(self.message)
        payloads = []
        for entries, tensors in ((header.input, self.inputs), (header.output, self.outputs)):
            for tensor in tensors:
                payloads.append(_packed(tensor))
                shape, original = tensor.array.shape, tensor.original_shape
                entry = entries.add(
                    data_type=_TYPES.index(tensor.dtype.name), size=len(payloads[-1])
                )
                entry.format = tensor.format
                entry.shape.dim.extend(shape)
                entry.original_shape.dim.extend(shape if original is None else original)
        for entries, raw in self._raw(header, bool(self.message)):
            for data in raw:
                entries.add(size=len(data))
                payloads.append(data)
        for name, value in self.attributes.items():
            header.attr.add(name=name, value=_text(value))
        encoded = header.SerializeToString()
        return b"".join([_LENGTH.pack(len(encoded)), encoded, *payloads])

    @staticmethod
    def decode(data: bytes, of_a_fault: bool = False) -> "DumpFile":
        """Raises ValueError."""
        header, at = _header(data)
        lists = header.input, header.output, header.buffer, header.space
        if (count := sum(map(len, lists))) > _MOST_TENSORS:
            raise ValueError(f"expected at most {_MOST_TENSORS} tensors and buffers, found {count}")
        sizes = [each.size for entries in lists for each in entries]
        if sum(sizes) != len(data) - at:
            raise ValueError(
                f"its header lists {sum(sizes)} bytes of data, but it has {len(data) - at}"
            )

        def take(size: int) -> memoryview:
            nonlocal at
            return memoryview(data)[at : (at := at + size)]

        inputs, outputs = (
            [_tensor(entry, take, f"{role} {number}") for number, entry in enumerate(entries)]
            for role, entries in (("input", header.input), ("output", header.output))
        )
        attributes = {each.name: each.value for each in header.attr}
        file = DumpFile(
            header.op_name, header.dump_time, inputs, outputs, attributes, header.dfx_message
        )
        for entries, raw in file._raw(header, of_a_fault or bool(file.message)):
            raw += (bytes(take(each.size)) for each in entries)
        return file

    def _raw(self, header: Any, of_a_fault: bool) -> list[tuple[Any, list[bytes]]]:
        """A fault's file has them the other way round."""
        return [(header.buffer, self.buffers), (header.space, self.workspaces)][
            :: -1 if of_a_fault else 1
        ]


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _header(data: bytes) -> tuple[Any, int]:
    if len(data) < _LENGTH.size:
        raise ValueError(f"expected a dump, found a file of {len(data)} bytes")
    [length], header = _LENGTH.unpack_from(data), header_type()()
    if not 0 < length <= min(len(data) - _LENGTH.size, _MOST_HEADER_BYTES):
        raise ValueError(
            f"it is cut short, or no dump: it starts with a header of {length} bytes, "
            f"and has {len(data)}"
        )
    try:
        header.ParseFromString(data[_LENGTH.size : _LENGTH.size + length])
    except Exception as error:  # protobuf's own kinds, which are imported only on demand
        raise ValueError(f"its header is damaged: {error}") from None
    return header, _LENGTH.size + length


def _packed(tensor: DumpedTensor) -> bytes:
    """Elements of less than a byte share bytes, the first in the lowest bits."""
    raw, bits = tensor.array.tobytes(), tensor.dtype.bits
    if not 0 < bits < 8:
        return raw
    each = np.unpackbits(np.frombuffer(raw, np.uint8)[:, None], 1, bits, "little")
    return np.packbits(each, bitorder="little").tobytes()


def _tensor(entry: Any, take: Callable[[int], memoryview], what: str) -> DumpedTensor:
    known = _TYPES[entry.data_type] if 0 <= entry.data_type < len(_TYPES) else None
    dtype, shape = DataType(known or "UNDEFINED"), tuple(entry.shape.dim)
    raw, count = np.frombuffer(take(entry.size), np.uint8), math.prod(shape[:_MOST_AXES])
    if not dtype.bits:
        return DumpedTensor(raw, dtype, entry.format, shape)
    needed = packed_bytes(count, dtype)
    padded = round_up(needed, _PADDING)
    if entry.size not in (needed, padded, padded + _PADDING) or len(shape) > _MOST_AXES:
        raise ValueError(
            f"{what} is {dtype}{list(shape[:_MOST_AXES])}, which is not its {entry.size} bytes"
        )
    if dtype.bits < 8:
        each = np.unpackbits(raw, count=count * dtype.bits, bitorder="little")
        raw = np.packbits(each.reshape(count, dtype.bits), 1, "little").reshape(-1)
    array = raw[: count * dtype.stored_bytes].view(dtype.stored).reshape(shape)
    return DumpedTensor(array, dtype, entry.format, tuple(entry.original_shape.dim))
