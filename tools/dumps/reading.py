"""Finds dumps, ours or the vendor's, and opens them."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...device.errors import ArgumentError, DumpError
from ...scheduler.debug.dumps.format import DumpFile
from ...scheduler.debug.dumps.sinks import RUN, MemorySink
from ...scheduler.debug.dumps.statistics import COLUMNS, format_name, statistics
from ...scheduler.io.csvs import key, read_csv
from ...scheduler.io.files import read_within_limit

Source = str | os.PathLike[str] | MemorySink
_TENSORS = re.compile(r"([^.]*)\.([^.]*)\.(\d+)\.(\d+)\.(\d+)(\.\d+)*(\.csv)?")
_BRIEF = re.compile(r"exception_info\.(\d+)\.(\d+)\.(\d+)")
_NORMAL = re.compile(r"([^.]*)\.([^.]*)\.(\d+)\.(\d+)")


@dataclass
class Dumped:
    """One file. Its name gives the fields, and `read` the rest."""

    path: str
    type: str
    name: str
    task_id: int
    stream_id: int | None
    time_us: int
    device: int | None
    is_fault: bool
    _bytes: Callable[[], bytes] = field(repr=False, compare=False)

    @property
    def has_tensors(self) -> bool:
        return not self.path.endswith(".csv")

    def read(self) -> DumpFile:
        if not self.has_tensors:
            raise DumpError(f"{self.path} has only statistics")
        file: DumpFile = self._parsed(lambda data: DumpFile.decode(data, self.is_fault))
        return file

    def statistics(self) -> list[dict[str, Any]]:
        """For each tensor: its role, index, dtype, format and shape, and what is known of it."""
        if not self.has_tensors:
            rows: list[dict[str, Any]] = self._parsed(_from_csv)
            return rows
        file = self.read()
        return [
            {"role": role, "index": index, "dtype": str(each.dtype)}
            | {"format": format_name(each.format), "shape": each.array.shape, **statistics(each)}
            for role, tensors in (("input", file.inputs), ("output", file.outputs))
            for index, each in enumerate(tensors)
        ]

    def _parsed(self, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse(self._bytes())
        except ValueError as error:
            raise DumpError(f"cannot read {self.path}: {error}") from None


def read_dumps(source: Source) -> list[Dumped]:
    """Those in a file, a folder or a `MemorySink`, in the order they were taken, then the faults.

    Of a folder that several runs have dumped into, it gives the latest.
    """
    if isinstance(source, MemorySink):
        found = [
            _entry(name, functools.partial(bytes, data)) for name, data in source.files.items()
        ]
    elif not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"expected a path or a MemorySink, found {source!r}")
    elif (path := Path(source)).is_file():
        unnamed = Dumped(str(path), "", path.name, 0, None, 0, None, False, _reader(path))
        if not (named := _entry(str(path), _reader(path))):
            unnamed.statistics()  # which raises if it is no dump
        return [named or unnamed]
    elif not path.is_dir():
        raise DumpError(f"cannot read {path}: there is no such file or folder")
    else:
        try:
            found = list(_latest(path))
        except OSError as error:
            raise DumpError(f"cannot read {error.filename}: {error.strerror}") from None
    return sorted(filter(None, found), key=lambda e: (e.is_fault, e.time_us, e.task_id, e.path))


def _reader(path: Path) -> Callable[[], bytes]:
    return lambda: read_within_limit(path, "a table" if path.suffix == ".csv" else "a dump")


def _latest(folder: Path, since: str = "") -> Iterator[Dumped | None]:
    paths = sorted(folder.iterdir())
    runs = [path.name for path in paths if RUN.fullmatch(path.name)]
    for path in paths:
        if path.is_dir() and not path.is_symlink() and path.name not in runs[:-1]:
            yield from _latest(path, runs[-1] if runs else since)
        elif path.is_file() and (entry := _entry(str(path), _reader(path))):
            yield None if entry.is_fault and str(entry.time_us) < since else entry


def _entry(path: str, read: Callable[[], bytes]) -> Dumped | None:
    *folders, name = PurePosixPath(path.replace(os.sep, "/")).parts
    # A graph's files lie under its name, its number and its step.
    in_graph = (
        len(folders) > 3
        and "".join(folders[-2:] + folders[-4:-3]).isdigit()
        and not RUN.fullmatch(folders[-2])
    )
    parent = folders[-4 if in_graph else -1] if folders else ""
    device = int(parent) if parent.isascii() and parent.isdigit() else None
    if found := _BRIEF.fullmatch(name):
        stream, task, stamp = map(int, found.groups())
        return Dumped(path, "exception_info", "", task, stream, stamp, device, True, read)
    if found := _TENSORS.fullmatch(name):
        task, stream, us = map(int, found.groups()[2:5])
        return Dumped(path, found[1], found[2], task, stream, us, device, False, read)
    if found := _NORMAL.fullmatch(name):
        return Dumped(
            path, found[1], found[2], int(found[3]), None, int(found[4]), device, True, read
        )
    return None


def _from_csv(data: bytes) -> list[dict[str, Any]]:
    columns, records = read_csv(data)
    for needed in ("Input/Output", "Index", "Data Type", "Shape"):
        if key(needed) not in map(key, columns):
            raise ValueError(f"expected a column {needed!r}")
    rows = []
    for line, _, fields in records:
        if not (fields["shape"] and fields["datatype"]):
            raise ValueError(f"line {line}: expected a type and a shape; it may be cut short")
        try:
            given = {name: fields.get(key(column), "") for name, column in COLUMNS.items()}
            shape = tuple(map(int, filter(None, fields["shape"].strip("-").lower().split("x"))))
            rows.append(
                {"role": fields["input/output"].lower(), "index": int(fields["index"])}
                | {"dtype": fields["datatype"], "format": fields.get("format", ""), "shape": shape}
                | {
                    name: float(text)
                    for name, text in given.items()
                    if text.upper() not in ("", "NA", "N/A")
                }
            )
        except ValueError as error:
            raise ValueError(f"line {line}: expected a number ({error})") from None
    return rows
