"""Keeps a simulation's trace during its run and after: in memory, or on disk."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from ...device.errors import TraceError
from ..check.findings import Findings
from ..host.runtime import Runtime
from ..io.files import is_special
from ..trace.model import Header, Report
from ..trace.trace import Trace
from .context import Launcher


class TraceStore:
    def __init__(self, runtime: Runtime, devices: int, seed: int, path: Path | None) -> None:
        self._runtime = runtime
        self._recorder = runtime.recorder
        self._devices = devices
        self._seed = seed
        self._path = path
        self.is_chosen_by_program = bool(path) or not runtime.recorder.on
        """Whether the program said where the trace goes. `npuloop run -o` then has no effect."""
        self._final: Trace | None = None
        self._special_path = path if path and is_special(path) else None
        """A pipe or a device cannot be read back, so it gets the whole trace when the run ends."""
        self.failure: TraceError | None = None
        """Why the trace could not be written. It is set when the run ends."""

    def open(self, launcher: Launcher | None) -> None:
        recorder = self._recorder
        if self._special_path:
            return
        if path := self._path:
            self.write_to_disk(lambda: path)
            recorder.flush()  # A bad path then stops the run before it starts.
        elif launcher and launcher.next_path and recorder.on:
            self.write_to_disk(launcher.next_path)

    def write_to_disk(self, path: Callable[[], Path]) -> None:
        """Keep the trace in a file from now on. Its notes are added when it is complete."""
        header = msgspec.structs.replace(self._header(), notes=[])
        self._recorder.write_to_disk(path, header, self._runtime.sites.table)

    def close(self, interrupted: bool) -> None:
        """Complete the trace. The file of an `interrupted` run stays marked as cut short."""
        if self._recorder.spool:
            spool = self._recorder.flush(self._reports(), self._header().notes)
            if not interrupted:
                spool.finish()
            self.failure = spool.failure
        elif self._recorder.on:
            self._final = self.trace()
            if self._special_path and not interrupted:
                try:
                    self._final.save(self._special_path)
                except TraceError as error:
                    self.failure = error

    def trace(self) -> Trace:
        runtime, recorder = self._runtime, self._recorder
        if not recorder.on:
            raise TraceError("there is no trace: the simulation was made with trace=False")
        if runtime.finished and recorder.spool and not self._final:
            self._final = Trace(*recorder.spool.read())
        if self._final:
            return self._final
        return Trace(self._header(), recorder.snapshot(runtime.sites.table, self._reports()))

    def _header(self) -> Header:
        runtime = self._runtime
        chip = msgspec.to_builtins(runtime.chip)
        notes = list(self._recorder.notes)
        header = Header(chip, self._devices, self._seed, notes=notes, has_hand_overs=True)
        for worker in runtime.workers:
            if worker.pending and runtime.finished:
                what, site = worker.describe_wait()
                at = runtime.sites.table[site].brief
                header.notes.append(
                    f"When the run ended, {worker.name!r} was stuck at {at}: it {what}."
                )
        return header

    def _reports(self) -> list[Report]:
        findings = self._runtime.slots.get(Findings)
        return findings.reports() if findings else []
