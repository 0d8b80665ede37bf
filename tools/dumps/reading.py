"""Finds and opens dump files, whether npuloop or the vendor wrote them."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...device.errors import ArgumentError, DumpError
from ...scheduler.debug.dumps.format import DumpFile
from ...scheduler.debug.dumps.sinks import RUN_FOLDER, MemorySink
from ...scheduler.debug.dumps.statistics import COLUMNS, format_name, statistics
from ...scheduler.io.csvs import key, read_csv
from ...scheduler.io.files import read_within_limit

Source = str | os.PathLike[str] | MemorySink
# TYPE.NAME.TASK.STREAM.TIME, then any further numbers, and ".csv" if it has only statistics.
_OPERATOR_DUMP = re.compile(r"([^.]*)\.([^.]*)\.(\d+)\.(\d+)\.(\d+)(\.\d+)*(\.csv)?")
# exception_info.STREAM.TASK.TIME
_ARGS_EXCEPTION_DUMP = re.compile(r"exception_info\.(\d+)\.(\d+)\.(\d+)")
# TYPE.NAME.TASK.TIME
_EXCEPTION_DUMP = re.compile(r"([^.]*)\.([^.]*)\.(\d+)\.(\d+)")


@dataclass
class Dumped:
    """One dump file that `read_dumps` found. The fields come from its path; `read` opens it.

    Attributes:
        path: The file's path, or its name in a `MemorySink`.
        type: The operator's type, such as "matmul", or "exception_info" for an "args_exception"
            or "detail" dump.
        name: The operator's name, such as "matmul4", or "" for an "exception_info" file.
        task_id: The number of the task.
        stream_id: The number of the stream, or None if the path does not give it.
        time_us: The timestamp in the file's name. In npuloop's operator dumps it is the simulated
            time in microseconds. In an exception dump it is the real date and time, as digits.
        device: The index of the device, or None if the path does not give it.
        is_fault: Whether this is an exception dump.
    """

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
        """Whether this is a binary dump, which `read` can open, and not a CSV of statistics."""
        return not self.path.endswith(".csv")

    def read(self) -> DumpFile:
        """Read and parse the file.

        Returns:
            The file's tensors and attributes.

        Raises:
            DumpError: The file has only statistics, is damaged or cannot be read, or protobuf is
                not installed.
        """
        if not self.has_tensors:
            raise DumpError(f"{self.path} has only statistics")
        file: DumpFile = self._parse_with(lambda data: DumpFile.decode(data, self.is_fault))
        return file

    def statistics(self) -> list[dict[str, Any]]:
        """Compute the statistics of the file's tensors, or read them if the file is a CSV.

        Returns:
            A dict for each tensor, with "role" ("input" or "output"), "index", "dtype", "format"
            and "shape". It also has those of "Max", "Min", "Avg", "L2norm", "Nan", "Negative Inf"
            and "Positive Inf" that are known. The last three are counts.

        Raises:
            DumpError: The file is damaged or cannot be read, or it needs protobuf, which is not
                installed.
        """
        if not self.has_tensors:
            rows: list[dict[str, Any]] = self._parse_with(_parse_statistics)
            return rows
        file = self.read()
        return [
            {"role": role, "index": index, "dtype": str(each.dtype)}
            | {"format": format_name(each.format), "shape": each.array.shape, **statistics(each)}
            for role, tensors in (("input", file.inputs), ("output", file.outputs))
            for index, each in enumerate(tensors)
        ]

    def _parse_with(self, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse(self._bytes())
        except ValueError as error:
            raise DumpError(f"cannot read {self.path}: {error}") from None


def read_dumps(source: Source) -> list[Dumped]:
    """List the dumps in a file, a folder or a `MemorySink`.

    Args:
        source: Where to look. If several runs have dumped into a folder, only the latest counts.

    Returns:
        The dumps in the order in which they were taken, with the exception dumps last.

    Raises:
        ArgumentError: `source` is neither a path nor a `MemorySink`.
        DumpError: The path does not exist or cannot be read, or it is a file that has neither the
            name nor the contents of a dump.
    """
    if isinstance(source, MemorySink):
        found = [
            _from_path(name, functools.partial(bytes, data)) for name, data in source.files.items()
        ]
    elif not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"expected a path or a MemorySink, found {source!r}")
    elif (path := Path(source)).is_file():
        return [_single_file(path)]
    elif not path.is_dir():
        raise DumpError(f"cannot read {path}: there is no such file or folder")
    else:
        try:
            found = list(_latest_run(path))
        except OSError as error:
            raise DumpError(f"cannot read {error.filename}: {error.strerror}") from None
    return sorted(filter(None, found), key=lambda e: (e.is_fault, e.time_us, e.task_id, e.path))


def _reader(path: Path) -> Callable[[], bytes]:
    return lambda: read_within_limit(path, "a table" if path.suffix == ".csv" else "a dump")


def _single_file(path: Path) -> Dumped:
    """Describe a file that the user named. It may have been renamed, if its contents are a dump."""
    if dumped := _from_path(str(path), _reader(path)):
        return dumped
    renamed = Dumped(str(path), "", path.name, 0, None, 0, None, False, _reader(path))
    renamed.statistics()  # raises if the file is not a dump
    return renamed


def _latest_run(folder: Path, run: str = "") -> Iterator[Dumped]:
    """Yield the dumps below a folder, but skip every run's subfolder except the latest.

    `run` names the latest run found higher up. An exception dump from before it is skipped too.
    """
    paths = sorted(folder.iterdir())
    runs = [path.name for path in paths if RUN_FOLDER.fullmatch(path.name)]
    for path in paths:
        if path.is_dir() and not path.is_symlink() and path.name not in runs[:-1]:
            yield from _latest_run(path, runs[-1] if runs else run)
        elif path.is_file() and (dumped := _from_path(str(path), _reader(path))):
            is_stale = dumped.is_fault and str(dumped.time_us) < run
            if not is_stale:
                yield dumped


def _from_path(path: str, read: Callable[[], bytes]) -> Dumped | None:
    """Describe a dump by its path, or return None if the file is not named like a dump."""
    *folders, file_name = PurePosixPath(path.replace(os.sep, "/")).parts
    device = _device_index(folders)
    if match := _ARGS_EXCEPTION_DUMP.fullmatch(file_name):
        stream, task, time = map(int, match.groups())
        return Dumped(path, "exception_info", "", task, stream, time, device, True, read)
    if match := _OPERATOR_DUMP.fullmatch(file_name):
        task, stream, time = map(int, match.groups()[2:5])
        return Dumped(path, match[1], match[2], task, stream, time, device, False, read)
    if match := _EXCEPTION_DUMP.fullmatch(file_name):
        task, time = map(int, match.groups()[2:])
        return Dumped(path, match[1], match[2], task, None, time, device, True, read)
    return None


def _device_index(folders: list[str]) -> int | None:
    """Find the device in a dump's folders: they end in DEVICE, or in DEVICE/GRAPH/NUMBER/STEP."""
    if not folders:
        return None
    in_graph = (
        len(folders) > 3
        and (folders[-4] + folders[-2] + folders[-1]).isdigit()
        and not RUN_FOLDER.fullmatch(folders[-2])
    )
    name = folders[-4] if in_graph else folders[-1]
    return int(name) if name.isascii() and name.isdigit() else None


def _parse_statistics(data: bytes) -> list[dict[str, Any]]:
    """Read a CSV of statistics into the rows that `Dumped.statistics` returns."""
    columns, records = read_csv(data)
    for needed in ("Input/Output", "Index", "Data Type", "Shape"):
        if key(needed) not in map(key, columns):
            raise ValueError(f"expected a column {needed!r}")
    rows = []
    for line, _, fields in records:
        if not (fields["shape"] and fields["datatype"]):
            raise ValueError(f"line {line}: expected a type and a shape; it may be cut short")
        try:
            rows.append(_parse_row(fields))
        except ValueError as error:
            raise ValueError(f"line {line}: expected a number ({error})") from None
    return rows


def _parse_row(fields: dict[str, str]) -> dict[str, Any]:
    sizes = fields["shape"].strip("-").lower().split("x")  # "2x3", or "-" for a scalar
    shape = tuple(int(size) for size in sizes if size)
    row = {
        "role": fields["input/output"].lower(),
        "index": int(fields["index"]),
        "dtype": fields["datatype"],
        "format": fields.get("format", ""),
        "shape": shape,
    }
    for name, column in COLUMNS.items():
        text = fields.get(key(column), "")
        if text.upper() not in ("", "NA", "N/A"):
            row[name] = float(text)
    return row
