"""Runs one pytest item many times, and reports it once.

The number of a test's awaits is known only after it has run, so the cancelled runs cannot be
collected as items. Neither can the seeds of a `TestCase`, which pytest does not parametrize.
pytest has no public way to run an item again, so this module uses some of its private members.
"""

from collections import deque
from typing import Any

import pytest
from _pytest.runner import call_and_report

from .marker import COUNT_ONLY, Plan
from .run import MarkedRun


class Series:
    """The runs of one item. They go on until one fails or is skipped, and that one is reported.

    Attributes:
        seed: The seed of the current run.
        cancel_at: The `cancel_at` of the current run.
        awaits: How many awaits the uncancelled run made, or None if they were not counted.
    """

    def __init__(self, plan: Plan) -> None:
        self.seed = plan.seeds[0]
        self.cancel_at = COUNT_ONLY if plan.cancels_each_await else plan.cancel_at
        self.awaits: int | None = None
        self._plan = plan
        self._pending = deque((seed, plan.cancel_at) for seed in plan.seeds[1:])
        self._run: MarkedRun | None = None
        self._has_failed = False

    def begin_run(self) -> MarkedRun:
        self._run = MarkedRun(self._plan, self.seed, self.cancel_at)
        return self._run

    def note_report(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Take note of a failure in any phase or subtest, even if the failure was expected.

        An unexpected success does not end the series, since a later run may fail as expected.
        """
        if (report.failed or hasattr(report, "wasxfail")) and not is_unexpected_success(call):
            self._has_failed = True

    def run_all(self, item: pytest.Function, next_item: pytest.Item | None) -> None:
        """Make the runs, each with its own setup and teardown, and log the last one's reports."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        properties = list(item.user_properties)
        seconds = dict.fromkeys(("setup", "call", "teardown"), 0.0)
        cancelled_runs = 0
        while True:
            reports, is_last = self._run_once(item, next_item)
            for report in reports:
                seconds[report.when] += report.duration
            if is_last:
                break
            self.seed, self.cancel_at = self._pending.popleft()
            if self.cancel_at:
                cancelled_runs += 1
            item.user_properties[:] = properties
            _forget_last_run(item)
        for report in reports:
            report.duration = seconds[report.when]
            if report.when == "call" and self.awaits is not None:
                vars(report)["npu_cancelled_runs"] = cancelled_runs  # xdist carries it along.
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_once(
        self, item: Any, next_item: pytest.Item | None
    ) -> tuple[list[pytest.TestReport], bool]:
        """Return the reports of one run, and whether the series ends with it."""
        item._initrequest()
        try:
            reports = [call_and_report(item, "setup", log=False)]
            if reports[0].passed:
                reports.append(call_and_report(item, "call", log=False))
            has_ended = self._has_failed or any(report.skipped for report in reports)
            if self._plan.cancels_each_await and self.awaits is None and not has_ended:
                self.awaits = self._run.awaits if self._run else 0
                self._pending += [(self.seed, number) for number in range(1, self.awaits + 1)]
            is_last = has_ended or not self._pending
            # pytest keeps the fixtures that the next node shares. The parent shares all wider ones.
            next_node = next_item if is_last else item.parent
            reports.append(call_and_report(item, "teardown", log=False, nextitem=next_node))
            if self._has_failed and not is_last:
                _tear_down_wider_fixtures(item, next_item, reports[-1])
                is_last = True
        finally:
            item._request = False
            item.funcargs = None
            self._run = None
        return reports, is_last


def is_unexpected_success(call: pytest.CallInfo[None]) -> bool:
    """Return whether a report that is not a plain pass comes from a run that did not fail."""
    if call.excinfo is None:  # `xfail` has changed the report.
        return True
    error = call.excinfo.value
    return isinstance(error, pytest.fail.Exception) and str(error) == "Unexpected success"


def _forget_last_run(item: Any) -> None:
    """Drop the captured output, and the instance of the test's class."""
    item._report_sections.clear()
    if item.cls:
        vars(item).pop("_instance", None)
        item._obj = None


def _tear_down_wider_fixtures(
    item: Any, next_item: pytest.Item | None, teardown: pytest.TestReport
) -> None:
    """Finish a failed teardown, which has kept the wider fixtures for a run that will not come."""
    call = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(next_item),
        "teardown",
        reraise=(pytest.exit.Exception, KeyboardInterrupt),
    )
    if call.excinfo:
        teardown.outcome = "failed"
        teardown.sections.append(("teardown of wider fixtures", str(call.excinfo.getrepr())))
