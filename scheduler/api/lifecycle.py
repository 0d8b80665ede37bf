"""The life of a simulation: it opens, drains its devices, reports what it found, and closes."""

import asyncio
import contextlib
from collections.abc import Iterator

from ...device.errors import DeadlockError, NpuError
from ..check.checker import Checker
from ..check.findings import CheckError, Finding, Findings, report
from ..check.leaks import report_leaked_data_buffers
from ..debug.cancellation import Canceller
from ..debug.dumps.dumps import Dumper
from ..debug.faults import FaultInjector
from ..host.deadlock import deadlock
from ..host.runtime import Runtime
from ..stdlib.install import stand_ins
from .context import Launcher
from .trace_store import TraceStore


class Lifecycle:
    """The inside of a `Simulation`. The command line and the pytest plugin use it too."""

    def __init__(self, runtime: Runtime, store: TraceStore, raises_findings: bool) -> None:
        self.runtime = runtime
        self.store = store
        self.is_open = False
        self._raises_findings = raises_findings

    @property
    def findings(self) -> list[Finding]:
        return list(self.runtime.slots.get(Findings) or ())

    @property
    def cancelled_task(self) -> str | None:
        """The task that `cancel_at` has cancelled, and its line."""
        canceller = self.runtime.slots.get(Canceller)
        return canceller.cancelled_task if canceller else None

    def failing_findings(self) -> list[Finding]:
        """Return the errors, and the advice that `strict` forbids."""
        findings = self.runtime.slots.get(Findings)
        return findings.failing() if findings else []

    @contextlib.contextmanager
    def opened(self, launcher: Launcher | None) -> Iterator[None]:
        """Keep the simulation open for a scope. At the end, raise whatever fails the run."""
        runtime = self.runtime
        self.store.open(launcher)
        self.is_open = True
        interrupted = False
        runtime.open()
        try:
            runtime.at_exit.enter_context(stand_ins(runtime.patches_time))
            if launcher and launcher.is_paced:
                runtime.baton.real_time.follow_wall_clock()
            yield
            self.settle()
        except KeyboardInterrupt:
            interrupted = True
            raise
        except (Exception, asyncio.CancelledError) as error:
            last_error = self.attach_findings(error)
            # If `cancel_at` has exposed a fault, the fault is raised and not the cancellation.
            was_cancelled_on_purpose = self.cancelled_task and isinstance(
                error, asyncio.CancelledError
            )
            if was_cancelled_on_purpose and isinstance(last_error, DeadlockError):
                raise self._note_cancelled_task(last_error) from None
            if not (was_cancelled_on_purpose and self._findings_to_raise()):
                raise
        else:
            report_leaked_data_buffers(runtime)
        finally:
            self.is_open = False
            with runtime.lock:
                runtime.finished = True
                runtime.refusal = "its simulation has finished"
            try:
                self.store.close(interrupted)
            finally:  # Close even after Ctrl-C, or the process would keep the whole run alive.
                runtime.close()
        if failing := self._findings_to_raise():
            raise self._note_cancelled_task(CheckError(failing))
        if self.store.failure:
            raise self.store.failure

    def settle(self) -> None:
        """Let the devices finish, and raise any failure that no wait has reported."""
        runtime = self.runtime
        with runtime.lock:
            runtime.baton.take()
            drained = runtime.drain()
            if checker := runtime.slots.get(Checker):
                checker.conclude()
            for worker in runtime.workers:
                if worker.has_unreported_failure():
                    worker.raise_failure()
            if not drained:
                raise deadlock(runtime, "the program has ended, but some streams never can")
            if failure := runtime.slots[Dumper].output.failure:
                raise failure
            if unused := runtime.slots[FaultInjector].unused_rules():
                raise NpuError(f"sim.faults: nothing matched {' or '.join(unused)}")

    def attach_findings(self, error: BaseException) -> NpuError | None:
        """Add the findings to the program's own exception, since a race is often its cause.

        Return the error, if any, that the devices met while they finished their work.
        """
        last_error = None
        try:
            self.settle()
        except NpuError as other:
            last_error = other
            both_deadlocks = isinstance(error, DeadlockError) and isinstance(other, DeadlockError)
            if not both_deadlocks and str(other) != str(error):
                error.add_note(f"npuloop: {other}")
        self._note_cancelled_task(error)
        if self.findings and not hasattr(error, "findings"):
            vars(error)["findings"] = self.findings
        if failing := self.failing_findings():
            error.add_note(f"npuloop found, in the same run:\n{report(failing)}")
        return last_error

    def _findings_to_raise(self) -> list[Finding]:
        return self.failing_findings() if self._raises_findings else []

    def _note_cancelled_task(self, error: BaseException) -> BaseException:
        if self.cancelled_task:
            error.add_note(f"This run cancelled {self.cancelled_task}")
        return error
