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
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec

from ...device.errors import NpuError
from ...scheduler.api.context import Launcher
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import lifecycle_of
from ...scheduler.check.findings import CheckError, Findings, StoredFinding, to_stored
from ..pytorch.backend.versions import is_supported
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


class _Report(msgspec.Struct):
    findings: list[StoredFinding]
    failure: str | None
    """An error of the device that no wait of the child has reported."""


@contextlib.contextmanager
def inherited_by_children(command: Launcher) -> Iterator[None]:
    """Within this scope, `import torch` loads torch_npu, here and in every child process."""
    if not (version := _torch_version()):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="npuloop-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _fill(folder, command, version)
        command.collect_children = functools.partial(_collect, command, folder)
        search_path = os.pathsep.join(filter(None, [name, os.environ.get("PYTHONPATH")]))
        with (
            _environment({"PYTHONPATH": search_path, _FOLDER_VARIABLE: name}),
            mock.patch.object(sys, "path", [*sys.path[:1], name, *sys.path[1:]]),
            _reporting_forks(command, folder),
        ):
            if "torch" in sys.modules and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0":
                importlib.import_module("torch_npu")
            yield


def _collect(command: Launcher, folder: Path) -> None:
    paths = list(folder.glob("*.report"))
    reports = [msgspec.json.decode(path.read_bytes(), type=_Report) for path in paths]
    for path in paths:
        path.unlink()
    for stored in sorted((each for report in reports for each in report.findings), key=repr):
        if findings := runtime_of(command.provide()).slots.get(Findings):
            findings.restore(stored)
    if failures := sorted({report.failure for report in reports if report.failure}):
        raise NpuError("\n".join(f"in a child process: {each}" for each in failures))


def inherited_flags() -> dict[str, Any] | None:
    """Return the flags of the run that has started this process, if one has and is still going."""
    path = Path(os.environ.get(_FOLDER_VARIABLE, ""), "npuloop-flags.json")
    is_child = _FOLDER_VARIABLE in os.environ and path.exists()
    return msgspec.json.decode(path.read_bytes(), type=dict) if is_child else None


def import_torch_npu() -> None:
    """A child is importing the folder's `torch_npu`. Join the run, and import the front end."""
    del sys.modules["torch_npu"]
    patches, simulation = contextlib.ExitStack(), contextlib.ExitStack()
    command = new_launcher(inherited_flags() or {}, simulation)
    patches.enter_context(providing(command))
    folder = Path(os.environ.get(_FOLDER_VARIABLE, ""))
    patches.enter_context(_reporting_forks(command, folder))

    def at_exit() -> None:
        with patches:
            _report(command, folder, simulation.close)

    atexit.register(at_exit)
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

    def report(calls_at_fork: list[int]) -> None:
        if calls() != calls_at_fork:
            _report(command, folder, settle)

    def after_fork(_: object) -> None:
        for each in command.opened:
            if findings := runtime_of(each).slots.get(Findings):
                findings.take()
        multiprocessing.util.Finalize(None, report, [calls()], exitpriority=0)

    multiprocessing.util.register_after_fork(owner := _Owner(), after_fork)
    yield
    del owner


class _Owner:
    """multiprocessing keeps a handler for as long as the object that it belongs to lives."""


def _report(command: Launcher, folder: Path, finish: Callable[[], None]) -> None:
    failure = None
    try:
        finish()
    except CheckError:
        pass
    except NpuError as error:
        failure = str(error)
    findings = [to_stored(found) for each in command.opened for found in each.findings]
    if findings or failure:
        path = folder / uuid.uuid4().hex
        with contextlib.suppress(FileNotFoundError):  # The parent has ended.
            path.write_bytes(msgspec.json.encode(_Report(findings, failure)))
            path.rename(path.with_suffix(".report"))


def _torch_version() -> str | None:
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
