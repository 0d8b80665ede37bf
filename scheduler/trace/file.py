"""The trace file: a signature, a version, then checksummed MessagePack frames.

The frames are one header, any number of blocks, and an empty frame that marks the end.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from ...device.errors import TraceError
from ..files import replacing
from .model import Block, Header

VERSION = 1
_SIGNATURE = b"\x89npuloop"
_PREAMBLE = struct.Struct("<8sI")
_FRAME = struct.Struct("<II")  # length, CRC-32
_SPANS_IN_BLOCK = 16_384


def write(path: Path, header: Header, body: Block) -> None:
    with replacing(path, TraceError) as file:
        file.write(_PREAMBLE.pack(_SIGNATURE, VERSION))
        for payload in _payloads(header, body):
            file.write(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)


def _payloads(header: Header, body: Block) -> Iterator[bytes]:
    encode, spans = msgspec.msgpack.encode, body.spans
    yield encode(header)
    yield encode(msgspec.structs.replace(body, spans=spans[:_SPANS_IN_BLOCK]))
    for start in range(_SPANS_IN_BLOCK, len(spans), _SPANS_IN_BLOCK):
        yield encode(Block(spans=spans[start : start + _SPANS_IN_BLOCK]))
    yield b""


def is_ours(path: Path) -> bool:
    """What cannot be opened at all counts, so that `read` says why."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_SIGNATURE))
    except OSError:
        return not path.is_dir()
    return _SIGNATURE.startswith(start) or path.suffix == ".npt"


def read(path: Path) -> tuple[Header, Block]:
    try:
        with path.open("rb") as file:
            _check_preamble(file.read(_PREAMBLE.size))
            frames = _frames(file)
            header = msgspec.msgpack.decode(next(frames, b""), type=Header)
            body = Block()
            for frame in frames:
                block = msgspec.msgpack.decode(frame, type=Block)
                for table in Block.__struct_fields__:
                    getattr(body, table).extend(getattr(block, table))
        _check_references(body)
        return header, body
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def _check_preamble(preamble: bytes) -> None:
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_SIGNATURE):
        found = f"a file that starts {preamble!r}" if preamble else "an empty file"
        raise ValueError(f"expected an npuloop trace, found {found}")
    if (version := _PREAMBLE.unpack(preamble)[1]) != VERSION:
        raise ValueError(f"expected trace format {VERSION}, found {version}; upgrade npuloop")


def _frames(file: BinaryIO) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _FRAME.size <= size:
        length, checksum = _FRAME.unpack(file.read(_FRAME.size))
        if start + _FRAME.size + length > size:
            break
        if zlib.crc32(payload := file.read(length)) != checksum:
            raise ValueError(f"the trace is damaged: the block at byte {start} fails its checksum")
        if not payload:
            if file.tell() < size:
                raise ValueError(f"the trace is damaged: it goes on after its end at byte {start}")
            return
        yield payload
    raise ValueError(f"the trace is cut short: expected a whole block at byte {start} of {size}")


def _check_references(body: Block) -> None:
    lanes, sites = len(body.lanes), len(body.sites)
    for span in body.spans:
        if not (0 <= span.lane < lanes and 0 <= span.site < sites and span.start_ns <= span.end_ns):
            raise ValueError(
                f"span {span.id} has an unknown lane or site, or ends before it starts"
            )
