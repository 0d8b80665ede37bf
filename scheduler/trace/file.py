"""The trace file: a signature, a version, then checksummed MessagePack frames.

The frames are one header, any number of blocks, and an empty frame that marks the end.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

import msgspec

from ...device.errors import TraceError
from ..io.files import keep_mode, replacing
from .model import Block, Header

VERSION = 1
_SIGNATURE = b"\x89npuloop"
_PREAMBLE = struct.Struct("<8sI")
_FRAME = struct.Struct("<II")  # length, CRC-32
SPANS_IN_BLOCK = 4096
_CUT_SHORT = (
    "The trace was cut short: its run did not end, or not all of it was written. "
    "Later work is missing, and so may findings be."
)


def write(path: Path, header: Header, body: Block) -> None:
    """Write a whole trace. An older file is replaced only once the new one is complete."""
    spans = body.spans
    with replacing(path, TraceError) as file:
        file.write(_file_start(header))
        file.write(_frame(msgspec.structs.replace(body, spans=spans[:SPANS_IN_BLOCK])))
        for start in range(SPANS_IN_BLOCK, len(spans), SPANS_IN_BLOCK):
            file.write(_frame(Block(spans=spans[start : start + SPANS_IN_BLOCK])))
        file.write(_frame(None))


class Spool:
    """A trace file that is written block by block while its run goes on.

    If the path already holds a file, the new trace is written to PATH.part until it is complete.
    """

    def __init__(self, path: Path, header: Header) -> None:
        self._target = path = Path(os.path.realpath(path))
        self.path = path.with_name(f"{path.name}.part") if os.path.isfile(path) else path
        self.failure: TraceError | None = None
        """The error of a failed write. The file ends there, but the run goes on."""
        with self._recording_failure():
            self.path.write_bytes(_file_start(header))
            keep_mode(path, self.path)
            self._state_after_write = self._file_state()
        if self.failure:
            raise self.failure

    def add(self, block: Block | None) -> None:
        """Append a block, or the end mark if `block` is None."""
        with self._recording_failure():
            if not self.failure:
                self._expect_untouched()
                with self.path.open("ab") as file:
                    file.write(_frame(block))
                self._state_after_write = self._file_state()

    def finish(self) -> None:
        """Mark the end of the trace, and move the file to its final path."""
        self.add(None)
        if not self.failure:
            with self._recording_failure():
                self.path = self.path.replace(self._target)

    def read(self) -> tuple[Header, Block]:
        """Read back what has been written so far."""
        if self.failure:
            raise self.failure
        try:
            self._expect_untouched()
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {error.strerror}") from None
        return read(self.path)

    def _file_state(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _expect_untouched(self) -> None:
        if self._file_state() != self._state_after_write:
            raise OSError(0, "something else has written it since this run did")

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", error)
            self.failure = TraceError(f"cannot write {self.path}: {why}")


def _file_start(header: Header) -> bytes:
    return _PREAMBLE.pack(_SIGNATURE, VERSION) + _frame(header)


def _frame(content: Header | Block | None) -> bytes:
    payload = b"" if content is None else msgspec.msgpack.encode(content)
    return _FRAME.pack(len(payload), zlib.crc32(payload)) + payload


def is_npuloop_trace(path: Path) -> bool:
    """Tell whether `read` should open this path, and not an importer of profiles.

    A file that cannot be opened at all counts as a trace, so that `read` reports the reason.
    """
    try:
        with path.open("rb") as file:
            start = file.read(len(_SIGNATURE))
    except OSError:
        return not os.path.isdir(path)
    return _SIGNATURE.startswith(start) or path.suffix == ".npt"


def read(path: Path) -> tuple[Header, Block]:
    """Read a trace file, with all its blocks joined into one."""
    try:
        with path.open("rb") as file:
            _check_preamble(file.read(_PREAMBLE.size))
            return _join_frames(_read_frames(file))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def _join_frames(frames: Iterator[bytes]) -> tuple[Header, Block]:
    if (frame := next(frames, None)) is None:
        raise ValueError("the trace is cut short: expected a whole header")
    header = msgspec.msgpack.decode(frame, type=Header)
    body = Block()
    for frame in frames:
        if frame:
            block = msgspec.msgpack.decode(frame, type=Block)
            for table in Block.__struct_fields__:
                getattr(body, table).extend(getattr(block, table))
    _check_references(body)
    body.memory.sort(key=attrgetter("ns"))
    notes = header.notes + body.notes
    body.notes = []
    lacks_end_mark = bool(frame)
    if lacks_end_mark:
        notes.append(_CUT_SHORT)
    cut_short = header.cut_short or lacks_end_mark
    return msgspec.structs.replace(header, notes=notes, cut_short=cut_short), body


def _check_preamble(preamble: bytes) -> None:
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_SIGNATURE):
        found = f"a file that starts {preamble!r}" if preamble else "an empty file"
        raise ValueError(f"expected an npuloop trace, found {found}")
    if (version := _PREAMBLE.unpack(preamble)[1]) != VERSION:
        raise ValueError(f"expected trace format {VERSION}, found {version}; upgrade npuloop")


def _read_frames(file: BinaryIO) -> Iterator[bytes]:
    """Yield the payload of each whole frame. The last is empty, unless the file was cut short."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _FRAME.size <= size:
        length, checksum = _FRAME.unpack(file.read(_FRAME.size))
        if start + _FRAME.size + length > size:
            break
        if zlib.crc32(payload := file.read(length)) != checksum:
            raise ValueError(f"the trace is damaged: the block at byte {start} fails its checksum")
        if not payload and file.tell() < size:
            raise ValueError(f"the trace is damaged: it goes on after its end at byte {start}")
        yield payload


def _check_references(body: Block) -> None:
    lanes = len(body.lanes)
    sites = len(body.sites)
    for span in body.spans:
        if not (0 <= span.lane < lanes and 0 <= span.site < sites and span.start_ns <= span.end_ns):
            raise ValueError(
                f"span {span.id} has an unknown lane or site, or ends before it starts"
            )
