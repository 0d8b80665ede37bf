"""Finds the profiles in a folder, and the files of each."""

import fnmatch
import re
from collections import defaultdict
from pathlib import Path

from ....device.errors import TraceError

KERNEL_TABLES = ("kernel_details*.csv*", "op_summary*.csv*")
TASK_FILES = (
    "trace_view.json*", "ascend_pytorch_profiler*.db", "ascend_mindspore_profiler*.db",
    "msprof_*.json*", "msprof*.db", *KERNEL_TABLES, "task_time*.csv*",
)  # fmt: skip
"""The files that hold a rank's tasks, the one that says most first."""
_ANALYSES = ("analysis.db", "communication.json*", "step_trace_time*.csv*")
_WHOLE_JOB_FILES = ("trace.json", "cluster_step_trace_time*.csv*", "cluster_analysis.db")
_RANK_FOLDER = re.compile(r".*_ascend_(pt|ms)")
_RANK_IN_NAME = (
    re.compile(r"(?:profiler_info|ascend_\w+_profiler)_(\d{1,6})\.\w+$"),
    re.compile(r"(?<![a-z])rank[_-]?(\d{1,6})(?!\d)", re.I),
)


class Profile:
    """The files that one run of a profiler wrote for one rank."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.files = files

    def find(self, *patterns: str) -> list[Path]:
        """Return the file that matches the earliest pattern, or all the slices of that file."""
        for pattern in patterns:
            found = _matching(self.files, pattern)
            is_sliced = all("_slice_" in p.name and p.parent == found[0].parent for p in found)
            if len(found) > 1 and not is_sliced:
                raise several_profiles(self.root, found)
            if found:
                return found
        return []

    @property
    def place(self) -> Path:
        """What a user would name to open this profile."""
        main_files = [] if _named_root(self.root, self.files[0]) else self.find(*TASK_FILES)
        return main_files[0] if main_files else self.root

    @property
    def rank(self) -> int | None:
        """The rank that the names of the files or of their folder give."""
        in_file, in_folder = _RANK_IN_NAME
        matches = [*(in_file.search(p.name) for p in self.files), in_folder.search(self.root.name)]
        return next((int(found[1]) for found in matches if found), None)


def several_profiles(folder: Path, found: list[Path], of: str = "") -> TraceError:
    listed = ", ".join(str(each.relative_to(folder)) for each in found[:8])
    return TraceError(f"{folder} has {len(found)} profiles{of}, so name one: {listed}")


def files_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if not path.name.startswith(("msprof_tx", ".")))
    return sorted(path for path in files if path.is_file())


def ascend_profiles(folder: Path, files: list[Path]) -> list[Profile]:
    """Return the profiles of Ascend's profilers in a folder."""
    telling = _matching(files, *TASK_FILES, *_ANALYSES)
    named_roots = {root for path in telling if (root := _named_root(folder, path))}
    loose = {path.parent for path in telling if not _named_root(folder, path)}
    roots = named_roots or {root for root in loose if loose.isdisjoint(root.parents)}
    files_by_root = defaultdict(list)
    for path in files:
        if root := next((parent for parent in path.parents if parent in roots), None):
            files_by_root[root].append(path)
    return [Profile(root, own) for root, own in files_by_root.items()]


def _named_root(folder: Path, path: Path) -> Path | None:
    """Return the outermost folder around a file that has a name which a profiler gave it."""
    parents = [parent for parent in reversed(path.parents) if parent.is_relative_to(folder)]
    for parent, child in zip(parents, [*parents[1:], path], strict=True):
        is_named = _RANK_FOLDER.fullmatch(parent.name) or parent.name.startswith("PROF_")
        if is_named or child.name == "ASCEND_PROFILER_OUTPUT":
            return parent
    return None


def single_files(folder: Path, files: list[Path]) -> list[Path]:
    """Return the files of a folder that are each a whole profile, such as Kineto's."""
    if found := _matching(files, "*.pt.trace.json*", "*rank*.json", "*rank*.json.gz"):
        return found
    for pattern in _WHOLE_JOB_FILES:
        if found := _matching(files, pattern):
            # The kernel simulator also writes a trace for each core, in a folder below.
            return [path for path in found if not re.match(r"core\d", path.parent.name)] or found
    if found := _matching(files, "*trace*.json", "*trace*.json.gz") or _matching(
        files, "*.json.gz"
    ):
        return found
    patterns = (*TASK_FILES, *_ANALYSES, "*.pt.trace.json", *_WHOLE_JOB_FILES)
    expected = ", ".join(pattern.removesuffix("*") for pattern in patterns)
    raise TraceError(f"cannot read {folder}: expected a profiler's folder, with one of {expected}")


def _matching(files: list[Path], *patterns: str) -> list[Path]:
    return [p for p in files if any(fnmatch.fnmatchcase(p.name, each) for each in patterns)]
