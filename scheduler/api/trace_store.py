"""Where a simulation's trace is, during its run and after: in memory, or on disk."""

from pathlib import Path

import msgspec

from ...device.errors import TraceError
from ..host.runtime import Host
from ..trace.model import Header, Report
from ..trace.trace import Trace
from .context import Launcher


class Keeper:
    def __init__(self, host: Host, devices: int, seed: int, path: Path | None) -> None:
        self._host, self._recorder, self._path = host, host.recorder, path
        self._devices, self._seed = devices, seed
        self.is_own = bool(path) or not host.recorder.on
        """Whether the program chose its place, so that `npuloop run -o` has no say."""
        self._final: Trace | None = None

    def open(self, offer: Launcher | None) -> None:
        recorder, sites = self._recorder, self._host.sites.table
        if path := self._path:
            recorder.stream(lambda: path, self._header(), sites)
            recorder.spill()  # so that a bad path stops the run before it starts
        elif offer and offer.next_path and recorder.on:
            recorder.stream(offer.next_path, self._header(), sites)

    def close(self, interrupted: bool) -> None:
        if self._recorder.spool:
            spool = self._recorder.spill(self._reports(), self._header().notes)
            if not interrupted:
                spool.finish()
        elif self._recorder.on:
            self._final = self.trace()

    def trace(self) -> Trace:
        host, recorder = self._host, self._recorder
        if not recorder.on:
            raise TraceError("there is no trace: the simulation was made with trace=False")
        if host.finished and recorder.spool and not self._final:
            self._final = Trace(*recorder.spool.read())
        return self._final or recorder.snapshot(self._header(), host.sites.table, self._reports())

    def _header(self) -> Header:
        host = self._host
        header = Header(msgspec.to_builtins(host.chip), self._devices, self._seed)
        for worker in (each for each in host.workers if each.pending and host.finished):
            what, site = worker.describe()
            at = host.sites.table[site].brief
            header.notes.append(
                f"When the run ended, {worker.name!r} was stuck at {at}: it {what}."
            )
        return header

    def _reports(self) -> list[Report]:
        findings = self._host.checker.findings if self._host.checker else ()
        return [Report(f.kind, f.severity, f.sites, f.fix, str(f)) for f in findings]
