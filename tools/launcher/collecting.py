"""Gathers the reports and the traces of child processes, and makes one report of them."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...device.errors import TraceError
from ...scheduler.api.context import Launcher
from ...scheduler.api.handles import runtime_of
from ...scheduler.check.findings import Findings, StoredFinding
from ...scheduler.job.rank import Rank, as_foreign_span
from ...scheduler.job.stalls import name_ranks
from ...scheduler.trace.trace import Trace
from ..traces.merge import merge_ranks
from .errors import JobError
from .reporting import Report


def collect(command: Launcher, folder: Path, error: BaseException | None) -> None:
    """Take over the children's findings. If one has failed, raise, or add that to `error`.

    `error` is what the parent's own program has raised.
    """
    reports = sorted(_take_reports(folder), key=lambda each: (each.job, each.rank or 0))
    for job, group in itertools.groupby(reports, attrgetter("job")):
        of_job = list(group)
        shared = _shared_findings(of_job)
        if shared and (findings := runtime_of(command.provide()).slots.get(Findings)):
            findings.restore(shared)
        if job and (traces := _take_traces(command, folder, of_job)):
            (own := Findings(frozenset())).restore(shared)
            notes = [f"The job failed: {text}" for text in _errors(of_job) + _stalls(of_job)]
            command.job_traces.append(merge_ranks(traces, own.reports(), notes))
    errors, stalls = _errors(reports), _stalls(reports)
    is_aftermath = all(each.job_failure.follows_an_exit for each in reports if each.job_failure)
    if error and not errors and is_aftermath:  # Only the launcher knows how a rank ended.
        for text in stalls:
            error.add_note(text)
    elif errors or stalls:
        failure = JobError("\n\n".join(errors + stalls))
        if isinstance(error, JobError):
            failure = JobError(f"{error}\n\n{failure}")
        elif error:
            failure.add_note(f"The program that started them ended with {type(error).__name__}.")
        raise failure from None


def _take_reports(folder: Path) -> Iterator[Report]:
    for path in [*folder.glob("*.report"), *folder.glob("*.partial")]:
        with contextlib.suppress(FileNotFoundError):
            report = msgspec.json.decode(path.read_bytes(), type=Report)
            if path.suffix == ".report" or not _is_running(report.pid):
                for suffix in (".report", ".partial"):
                    path.with_suffix(suffix).unlink(missing_ok=True)
                yield report


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _take_traces(command: Launcher, folder: Path, reports: list[Report]) -> dict[int, Trace]:
    traces = {}
    for report in reports:
        stem = folder / f"{report.job}-{report.rank}"
        for path in (stem.with_suffix(".live"), stem.with_suffix(".npt")):
            with contextlib.suppress(TraceError):  # The rank has left no such file.
                traces[report.rank or 0] = Trace.load(path)
                path.unlink()
    for simulation in command.opened:  # The parent may be a rank too.
        runtime = runtime_of(simulation)
        rank = runtime.slots.get(Rank)
        if rank and rank.job.name == reports[0].job and runtime.recorder.on:
            traces[rank.number] = simulation.trace
    return traces


def _shared_findings(reports: list[Report]) -> list[StoredFinding]:
    """A finding that several ranks share appears once, as the lowest of them has it."""
    alike = defaultdict[object, list[tuple[int | None, StoredFinding]]](list)
    for report in reports:
        for found in report.findings:
            sites = frozenset(str(site) for *_, site in found.parties)
            alike[found.kind, sites].append((report.rank, found))
    if reports[0].rank is None:
        return sorted((found for group in alike.values() for _, found in group), key=repr)
    return [
        replace(
            found,
            headline=f"{found.headline} (on {_name(r for r, _ in group)})",
            accesses=tuple((role, as_foreign_span(rank or 0, id)) for role, id in found.accesses),
        )
        for group in alike.values()
        for rank, found in group[:1]
    ]


def _errors(reports: list[Report]) -> list[str]:
    alike = defaultdict[str, list[int | None]](list)
    for report in reports:
        if report.error:
            alike[report.error].append(report.rank)
    return [
        f"in a child process: {text}" if None in ranks else f"{_name(ranks)} failed:\n{text}"
        for text, ranks in sorted(alike.items(), key=lambda item: (item[1][0] or 0, item[0]))
    ]


def _stalls(reports: list[Report]) -> list[str]:
    return list(dict.fromkeys(each.job_failure.text for each in reports if each.job_failure))


def _name(ranks: Iterable[int | None]) -> str:
    return name_ranks(rank or 0 for rank in ranks)
