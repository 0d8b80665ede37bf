"""What a child process leaves in its run's folder: a report, and a trace if it is a rank.

A rank may be killed at any moment, as when torchrun ends a job. So it also leaves a `.partial`
report and a `.live` trace as it goes. The `.report` and the `.npt` take their places at its end.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec

from ...device.errors import NpuError, TraceError
from ...scheduler.api.context import Launcher, current
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import Simulation, lifecycle_of
from ...scheduler.check.findings import CheckError, StoredFinding, to_stored
from ...scheduler.job.messages import JobFailure, Upload
from ...scheduler.job.rank import Rank
from .errors import describe

_LINGER_S = 2.0
_sleep = time.sleep


class Report(msgspec.Struct):
    pid: int
    findings: list[StoredFinding]
    job: str = ""
    rank: int | None = None
    error: str | None = None
    """What a rank raised, or an error of the device that no wait of the child has reported."""
    job_failure: JobFailure | None = None


class Reporter:
    def __init__(self, command: Launcher, folder: Path) -> None:
        self._command = command
        self._folder = folder
        self._report = Report(os.getpid(), [])
        self._stem = uuid.uuid4().hex
        self._rank: Rank | None = None
        self._simulation: Simulation | None = None
        self._has_saved_trace = False
        self._lingers = True
        """A launcher blames the first rank to exit. So if a rank's exit stalls the job, the others
        wait for a moment, in which the launcher usually kills them."""
        command.rank_joined = self._rank_joined

    @property
    def job_has_failed(self) -> bool:
        return bool(self._rank and self._rank.failure)

    def become_rank(self, job: str, number: int, lingers: bool = True) -> None:
        self._command.job_name = self._report.job = job
        self._report.rank = number
        self._stem = f"{job}-{number}"
        self._lingers = lingers

    def finish(self, error: BaseException | None, settle: Callable[[], None]) -> None:
        """The program has ended, with `error` if it raised. `settle` lets the devices finish."""
        report = self._report
        self._lingers = False
        is_ours = isinstance(error, NpuError) and self.job_has_failed
        if error and report.rank is not None and not (is_ours or isinstance(error, CheckError)):
            report.error = describe(error)
        try:
            settle()
        except CheckError:
            pass
        except NpuError as unreported:
            if not (self.job_has_failed or report.error):
                report.error = str(unreported)
        if self._rank:
            self._rank.leave("has failed" if error else "has exited")
        self._save_trace()
        self._write("report")

    def _rank_joined(self, rank: Rank) -> None:
        if self._report.rank is None:
            self.become_rank(rank.job.name, rank.number)
        if self._simulation is not current():
            self._simulation = current()
            if rank.runtime.recorder.on and not rank.runtime.recorder.flush_at:
                live = self._path("live")
                live.unlink(missing_ok=True)
                lifecycle_of(self._simulation).store.write_to_disk(lambda: live)
        self._rank = rank
        rank.on_pause = self._checkpoint
        self._checkpoint()

    def _checkpoint(self) -> None:
        assert self._rank
        failure, recorder = self._rank.failure, self._rank.runtime.recorder
        with contextlib.suppress(TraceError):  # The run has ended, and removed its folder.
            if recorder.flush_at:
                recorder.flush()
        if failure:
            self._save_trace()
        self._write("partial")
        if failure and not self._report.job_failure:
            if failure.follows_an_exit and self._lingers:
                _sleep(_LINGER_S)
            self._report.job_failure = failure
            self._write("report")

    def _save_trace(self) -> None:
        """The trace of a failed job ends at the failure. What follows depends on real timing."""
        simulation = self._simulation or next(iter(self._command.opened), None)
        if simulation and self._report.rank is not None and not self._has_saved_trace:
            self._has_saved_trace = True
            runtime, path = runtime_of(simulation), self._path("npt")
            with contextlib.suppress(TraceError, FileNotFoundError):
                if runtime.finished and self._path("live").exists():
                    self._path("live").replace(path)
                else:
                    simulation.trace.save(path)
                self._upload(path)

    def _write(self, suffix: str) -> None:
        report = self._report
        report.findings = [to_stored(f) for each in self._command.opened for f in each.findings]
        if report.findings or report.error or report.rank is not None:
            with contextlib.suppress(FileNotFoundError):  # The run has ended.
                self._path("draft").write_bytes(msgspec.json.encode(report))
                path = self._path("draft").replace(self._path(suffix))
                if suffix == "report":
                    self._upload(path)

    def _upload(self, path: Path) -> None:
        """The run of the lowest rank gathers the files of all machines."""
        if self._rank and self._rank.job.folder != str(self._folder):
            self._rank.send(Upload(path.suffix.removeprefix("."), path.read_bytes()))

    def _path(self, suffix: str) -> Path:
        return self._folder / f"{self._stem}.{suffix}"
