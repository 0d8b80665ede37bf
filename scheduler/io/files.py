"""Reads users' files within size limits, and replaces files atomically."""

import contextlib
import gzip
import io
import os
import stat
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...device.errors import NpuError
from ...device.units import show_bytes

_MAX_BYTES = {
    "a configuration": 2**24, "a table": 2**32, "a profile": 2**34, "a dump": 2**36,
}  # fmt: skip
_MAX_PIPED_BYTES = 2**28  # lower, since a pipe's size is known only after it is read into memory
_MAX_EXPANSION = 200  # a decompression bomb is near gzip's highest ratio, about 1,000
_MAX_JSON_DEPTH = 100
_PIECE_BYTES = 2**20
_ALWAYS_UNZIPPED_BYTES = 2**26  # up to this size, a gzip may expand by any ratio
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_within_limit(path: Path, what: str) -> bytes:
    """Read a file or a pipe. `what` is a key of `_MAX_BYTES`, and sets the size limit.

    Raises ValueError if the file is too large or cannot be read.
    """
    most = _MAX_BYTES[what]
    try:
        with path.open("rb") as file:
            if path.is_file():
                if (size := path.stat().st_size) > most:
                    raise _too_large(what, most, f"{size} bytes")
                return file.read()
            most = min(most, _MAX_PIPED_BYTES)
            if len(data := file.read(most + 1)) > most:
                raise _too_large(f"a pipe to give {what}", most, "more")
            return data
    except OSError as error:
        raise ValueError(error.strerror) from None


def read_unzipped(path: Path, what: str) -> bytes:
    """Read a file as `read_within_limit` does, and decompress it if it is a gzip.

    A first pass measures the contents without keeping them, because the size that a gzip states
    wraps around at 4 GiB.
    """
    if not (data := read_within_limit(path, what)).startswith(b"\x1f\x8b"):
        return data
    most = min(_MAX_BYTES[what], max(_ALWAYS_UNZIPPED_BYTES, _MAX_EXPANSION * len(data)))
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while file.read(_PIECE_BYTES):
                if file.tell() > most:
                    raise _too_large(
                        f"a gzip of {show_bytes(len(data))} to hold {what}", most, "more"
                    )
            size = file.tell()
            file.seek(0)
            return file.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is damaged: {error}") from None


def _too_large(what: str, most: int, found: str) -> ValueError:
    return ValueError(f"expected {what} of at most {show_bytes(most)}, found {found}")


def json_text(data: bytes) -> str:
    """Decode the bytes of a JSON document as text, after checking how deeply it is nested.

    Raises ValueError where a parser would recurse too far, which can crash the interpreter.
    """
    depth = 0
    quotes = 0  # an odd count means that the next piece starts inside a string
    escape = b""  # a backslash that ended the piece before
    for at in range(0, len(data), _PIECE_BYTES):
        piece = (escape + data[at : at + _PIECE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = np.frombuffer(b"".join(parts[quotes % 2 :: 2]), np.uint8)
        depths = np.cumsum(np.r_[depth, np.where(np.isin(brackets, list(b"[{")), 1, -1)])
        if depths.max() > _MAX_JSON_DEPTH:
            raise ValueError(
                f"its JSON is nested far too deeply: expected at most {_MAX_JSON_DEPTH} levels"
            )
        depth = depths[-1]
        quotes += len(parts) - 1
    return data.decode("utf-8-sig")


def is_special(path: Path) -> bool:
    """Tell whether `path` leads to a pipe or a device, which can be written but not replaced.

    So does /dev/stdout if it leads to an open file that has been deleted.
    """
    target = os.path.realpath(path)
    return os.path.exists(path) and not (os.path.isfile(target) or os.path.isdir(target))


def keep_mode(older: Path, draft: Path) -> None:
    """Give `draft` the permissions of the file it will replace, so a private file stays private."""
    with contextlib.suppress(FileNotFoundError):
        draft.chmod(older.stat().st_mode | stat.S_IWUSR)


@contextlib.contextmanager
def replacing(path: Path, failure: type[NpuError]) -> Iterator[BinaryIO]:
    """Open a user's file for writing. If the writing fails, `failure` is raised.

    A regular file, or the target of a symlink, is replaced only once the new one is complete. A
    pipe or a device is written directly.
    """
    try:
        with path.open("wb") if is_special(path) else _draft_of(path) as file:
            yield file
    except (OSError, UnicodeError) as error:
        raise failure(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        with draft.open("wb") as file:
            keep_mode(target, draft)
            yield file
        os.replace(draft, target)
    finally:
        if os.path.exists(draft):
            draft.unlink()
