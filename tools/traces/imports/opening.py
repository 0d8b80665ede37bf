"""Opens a profiler's file or folder. A file's content, and not its name, says what it is."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ....device.errors import TraceError
from ....scheduler.io.files import read_unzipped
from ....scheduler.trace.model import Block, Header
from ..analysis.collector import collector_paused
from . import chrome, database, folders
from .ascend import read_timeline
from .assembly import assemble
from .capture import Capture
from .communication import read_communication, read_matrix
from .folders import KERNEL_TABLES, TASK_FILES, Profile
from .instructions import read_instructions
from .joining import join
from .kineto import TASK_CATEGORIES, read_kineto
from .memory import read_memory_table
from .tables import read_table

_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*([\[\]{"\d]|$)|\{\s*(["}]|$))')
"""The start of a JSON file. A table's title may start with a bracket too."""
_COMMUNICATION = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"step\d*"\s*:')

_Trace = tuple[Header, Block]


@collector_paused()
def open_profile(path: Path) -> _Trace:
    """Import a profiler's file or folder, or raise `TraceError`."""
    if not path.is_dir():
        return _open_files(path, [path])
    files = folders.files_in(path)
    if profiles := folders.ascend_profiles(path, files):
        return _assemble(path, {each.place: _read_profile(each) for each in profiles})
    return _open_files(path, folders.single_files(path, files))


def _open_files(path: Path, files: list[Path]) -> _Trace:
    captures = {}
    for file in files:
        found = _read([file])
        if not isinstance(found, Capture):
            if len(files) > 1:
                raise folders.several_profiles(path, files)
            return found
        if found.rank is None:
            found.rank = Profile(file, [file]).rank
        captures[file] = found
    return _assemble(path, captures)


def _assemble(path: Path, captures: dict[Path, Capture]) -> _Trace:
    """Number the ranks and join them. A capture that names no rank takes its device's number."""
    by_rank = defaultdict(list)
    for place, capture in captures.items():
        if capture.rank is None:
            devices = (each.lane.device for each in capture.slices if each.lane.kind == "stream")
            capture.rank = next(devices, None) or 0
        by_rank[capture.rank].append(place)
    for rank, places in by_rank.items():
        if len(places) > 1:
            of_rank = f" of rank {rank}" if len(by_rank) > 1 else ""
            raise folders.several_profiles(path, places, of_rank)
    with _naming(path):
        return assemble([captures[by_rank[rank][0]] for rank in sorted(by_rank)])


def _read_profile(profile: Profile) -> Capture:
    """Read the best record of a rank's tasks, and add what its other files say."""
    main_files = profile.find(*TASK_FILES)
    capture = _read_capture(main_files) if main_files else Capture("")

    @contextlib.contextmanager
    def optional() -> Iterator[None]:
        """A file that only adds detail does not keep the profile from opening."""
        try:
            yield
        except TraceError as error:
            if not capture.source:
                raise
            capture.notes.append(f"A file is left out: {error}.")

    if not any(each.type for each in capture.slices):
        with optional():
            if (tables := profile.find(*KERNEL_TABLES)) and tables != main_files:
                join(capture, _read_capture(tables))
    with optional():
        if found := profile.find("communication.json*", "analysis.db"):
            analysis = _read_capture(found)
            with optional():
                for path in profile.find("communication_matrix.json*"):
                    with _naming(path):
                        read_matrix(read_unzipped(path, "a profile"), analysis)
            join(capture, analysis)
    with optional():
        if found := profile.find("step_trace_time*.csv*"):
            join(capture, _read_capture(found))
    with optional():
        for path in [] if capture.memory else profile.find("memory_record.csv*"):
            with _naming(path):
                tables = profile.find("operator_memory.csv*")
                operators = read_unzipped(tables[0], "a profile") if tables else None
                capture.memory = read_memory_table(read_unzipped(path, "a profile"), operators)
    if profile.rank is not None:
        capture.rank = profile.rank
    return capture


def _read_capture(paths: list[Path]) -> Capture:
    if not isinstance(found := _read(paths), Capture):
        raise TraceError(f"cannot read {paths[0]}: expected tasks, found a kernel's instructions")
    return found


def _read(paths: list[Path]) -> Capture | _Trace:
    """Read a file, or the slices into which msprof cut one."""
    contents = []
    for path in paths:
        with _naming(path):
            contents.append(_decode(read_unzipped(path, "a profile")))
    first, *others = contents
    with _naming(paths[0]):
        for other in others:
            if isinstance(first, Capture) and isinstance(other, Capture):
                first.slices += other.slices
            elif isinstance(first, chrome.EventFile) and isinstance(other, chrome.EventFile):
                first.trace_events += other.trace_events
            else:
                raise ValueError("expected its slices to be of one format")
        return first if isinstance(first, Capture) else _read_events(first)


def _decode(data: bytes) -> Capture | chrome.EventFile:
    if data.startswith(database.SIGNATURE):
        return database.read_database(data)
    if _COMMUNICATION.match(data):
        return read_communication(data)
    return chrome.parse(data) if _JSON.match(data) else read_table(data)


def _read_events(file: chrome.EventFile) -> Capture | _Trace:
    events = file.trace_events
    if file.npuloop is not None:
        raise ValueError("this is an export for Perfetto; open the trace that it was made from")
    if {"Ascend Hardware", "CANN"} & set(chrome.metadata(events, "process_name", "name").values()):
        return read_timeline(events)
    if file.profiling_type == "op":
        return read_instructions(events)
    if any(str(event.cat).lower() in (*TASK_CATEGORIES, "cpu_op") for event in events):
        return read_kineto(file)
    raise ValueError("expected an Ascend timeline or a Kineto trace, found events of neither")


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn a reader's ValueError into a `TraceError` that names the file."""
    try:
        yield
    except TraceError:
        raise
    except ValueError as error:
        raise TraceError(f"cannot read {path}: {error}") from None
