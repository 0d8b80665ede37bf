"""Child processes inherit the device, and their findings count.

A run makes a folder, and puts it on `PYTHONPATH`. It holds a `torch_npu` that torch loads by
itself, the run's flags, and a report from each child that has ended. A child that imports torch
gets a simulation of its own.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.metadata
import multiprocessing.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec

from ...device.errors import NpuError
from ...scheduler.api.context import Launcher
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import lifecycle_of
from ...scheduler.check.findings import Findings
from ..pytorch.backend.versions import is_supported
from .collecting import collect
from .reporting import Reporter
from .scope import new_launcher, providing

_FOLDER_VARIABLE = "NPULOOP_RUN"
_NOT_INHERITED = "dump", "cancel_at"
_TORCH_NPU = f"""\
from {__name__} import import_torch_npu
import_torch_npu()
"""
_AUTOLOAD = """\
import importlib.util

def load():
    if importlib.util.find_spec("npuloop"):  # The child may be another Python.
        import torch_npu
"""


@contextlib.contextmanager
def inherited_by_children(command: Launcher) -> Iterator[None]:
    """Within this scope, `import torch` loads torch_npu, here and in every child process."""
    if not (version := torch_version()):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="npuloop-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _fill(folder, command, version)
        command.collect_children = functools.partial(collect, command, folder)
        command.folder = folder
        search_path = os.pathsep.join(filter(None, [name, os.environ.get("PYTHONPATH")]))
        with (
            _environment({"PYTHONPATH": search_path, _FOLDER_VARIABLE: name}),
            mock.patch.object(sys, "path", [*sys.path[:1], name, *sys.path[1:]]),
            _reporting_forks(command, folder),
        ):
            if "torch" in sys.modules and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0":
                importlib.import_module("torch_npu")
            yield


def inherited_flags() -> dict[str, Any] | None:
    """Return the flags of the run that has started this process, if one has and is still going."""
    path = Path(os.environ.get(_FOLDER_VARIABLE, ""), "npuloop-flags.json")
    is_child = _FOLDER_VARIABLE in os.environ and path.exists()
    return msgspec.json.decode(path.read_bytes(), type=dict) if is_child else None


class Child:
    """A process that a run has started. Making this object gives it a device."""

    def __init__(self) -> None:
        self._patches = contextlib.ExitStack()
        self._simulation = contextlib.ExitStack()
        self.folder = Path(os.environ.get(_FOLDER_VARIABLE, ""))
        self.command = new_launcher(inherited_flags() or {}, self._simulation)
        self.command.folder = self.folder
        self.reporter = Reporter(self.command, self.folder)
        self._patches.enter_context(providing(self.command))
        self._patches.enter_context(_reporting_forks(self.command, self.folder))

    def finish(self, error: BaseException | None) -> None:
        with self._patches:
            self.reporter.finish(error, self._simulation.close)


def import_torch_npu() -> None:
    """A child is importing the folder's `torch_npu`. Join the run, and import the front end."""
    del sys.modules["torch_npu"]
    child, show_error = Child(), sys.excepthook

    def show_own_error(kind: Any, error: BaseException, traceback: Any) -> None:
        """Every rank raises the failure of its job, which the run reports once."""
        if not (isinstance(error, NpuError) and child.reporter.job_has_failed):
            show_error(kind, error, traceback)

    sys.excepthook = show_own_error
    atexit.register(lambda: child.finish(getattr(sys, "last_value", None)))
    importlib.import_module("torch_npu")


@contextlib.contextmanager
def _reporting_forks(command: Launcher, folder: Path) -> Iterator[None]:
    """A process that multiprocessing forks goes on in a copy of its parent's simulation."""

    def calls() -> list[int]:
        return [runtime_of(each).last_call_id for each in command.opened]

    def settle() -> None:
        for lifecycle in map(lifecycle_of, command.opened):
            if lifecycle.is_open:
                lifecycle.settle()

    def report(reporter: Reporter, calls_at_fork: list[int]) -> None:
        if calls() != calls_at_fork:
            reporter.finish(None, settle)

    def after_fork(_: object) -> None:
        command.next_path = None
        command.job_name = ""
        for runtime in map(runtime_of, command.opened):
            runtime.recorder.leave_file_to_parent()
            if findings := runtime.slots.get(Findings):
                findings.take()
        arguments = Reporter(command, folder), calls()
        multiprocessing.util.Finalize(None, report, arguments, exitpriority=0)

    multiprocessing.util.register_after_fork(owner := _Owner(), after_fork)
    yield
    del owner


class _Owner:
    """multiprocessing keeps a handler for as long as the object that it belongs to lives."""


def torch_version() -> str | None:
    """Return the version of torch without importing it, if the front end supports it."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if is_supported(version) else None


def _fill(folder: Path, command: Launcher, version: str) -> None:
    flags = {key: value for key, value in command.defaults.items() if key not in _NOT_INHERITED}
    if command.is_paced:
        flags["paced"] = True
    if "chip" in flags and Path(flags["chip"]).is_file():
        flags["chip"] = str(Path(flags["chip"]).absolute())
    (about := folder / f"torch_npu-{version}.dist-info").mkdir()
    files = {
        folder / "npuloop-flags.json": msgspec.json.encode(flags).decode(),
        folder / "torch_npu.py": _TORCH_NPU,
        folder / "npuloop_autoload.py": _AUTOLOAD,
        about / "METADATA": f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n",
        about / "entry_points.txt": "[torch.backends]\ntorch_npu = npuloop_autoload:load\n",
    }
    for path, text in files.items():
        path.write_text(text, "utf-8")


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
