"""`pytest --npu`: one simulation for a whole suite, in which a finding fails the test behind it."""

import contextlib
import functools
import inspect
from collections.abc import Generator
from typing import Any

import pytest

from ...device.errors import NpuError
from ...scheduler.api.context import Launcher, launcher
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import Simulation, lifecycle_of
from ...scheduler.check.findings import Finding, Findings
from ...scheduler.host.waits import synchronize_host
from ..launcher.children import inherited_by_children, inherited_flags
from ..launcher.scope import new_launcher, providing
from .reports import save_trace

SUITE = "npuloop-suite"


def begin_suite(config: pytest.Config) -> None:
    """Provide a device, if the flags ask for one or if pytest is part of an `npuloop run`."""
    given = config.known_args_namespace
    options = {"chip": given.npu_chip, "devices": given.npu_devices}
    flags = {name: value for name, value in options.items() if value is not None}
    command, inherited = launcher.get(), inherited_flags()
    if not (given.npu or flags or command or inherited is not None):
        return
    if flags or not command:
        flags = (command.defaults if command else inherited or {}) | flags
        try:
            Simulation(**{name: value for name, value in flags.items() if name != "paced"})
        except NpuError as error:
            raise pytest.UsageError(f"--npu: {error}") from None
        scope, simulation = contextlib.ExitStack(), contextlib.ExitStack()
        config.add_cleanup(scope.close)
        command = new_launcher(flags, simulation)
        scope.enter_context(providing(command))
        scope.enter_context(inherited_by_children(command))
        scope.enter_context(simulation)
    config.pluginmanager.register(Suite(command), SUITE)


def shares_the_device(item: pytest.Item) -> bool:
    """Many suites have an `npu` marker of their own. Such a test is like any other under `--npu`.

    A test needs a simulation of its own if it sets options, asks for `sim`, or is async.
    """
    if not (item.config.pluginmanager.has_plugin(SUITE) and isinstance(item, pytest.Function)):
        return False
    fixtures = [each[-1].func for each in item._fixtureinfo.name2fixturedefs.values()]
    is_async = any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (item.obj, *fixtures)
    )
    has_options = any(marker.kwargs for marker in item.iter_markers("npu"))
    return not (is_async or has_options or "sim" in item.fixturenames)


class Suite:
    def __init__(self, command: Launcher) -> None:
        self._command = command
        self.simulation = command.provide()
        self._runtime = runtime_of(self.simulation)
        self._advice: dict[str, list[str]] = {}
        """The text of each piece of advice so far, and the tests that have caused it."""

    def pytest_report_header(self) -> str:
        runtime = self._runtime
        return f"npuloop: {runtime.device_count} x {runtime.chip.name}, simulated"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, object]:
        """What a module does as it is imported belongs to that module."""
        report = yield
        failure, report.npu_advice = self._judge(None)
        if failure and not report.failed:
            report.outcome, report.longrepr = "failed", failure
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, object]:
        failure, advice = self._judge(call.excinfo and call.excinfo.value)
        if failure and not call.excinfo:  # As an exception, the failure counts for `xfail`.
            call.excinfo = pytest.CallInfo.from_call(
                lambda: pytest.fail(failure, False), "call"
            ).excinfo
        report = yield
        report.npu_advice = advice
        if failure and not hasattr(report, "wasxfail"):
            if not report.failed:
                report.outcome, report.longrepr = "failed", failure
            unseen = [] if failure.splitlines()[0] in report.longreprtext else [failure]
            saved = save_trace(item, self.simulation, self._command.job_traces)
            report.sections.append(("npuloop", "\n".join([*unseen, saved])))
        if call.when == "teardown":
            self._separate_tests()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        for text in getattr(report, "npu_advice", ()):
            self._advice.setdefault(text, []).append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if failure := self._judge(None)[0]:
            session.config.get_terminal_writer().line(f"\nnpuloop, after the last test:\n{failure}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._advice:
            terminalreporter.section("npuloop advice")
        for text, tests in self._advice.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.write_line(f"{tests[0]}{others}\n{text}\n")

    def _judge(self, raised: BaseException | None) -> tuple[str, list[str]]:
        """Let the devices finish. Return why that fails a test, and the advice that it gets."""
        failures: list[Finding | NpuError] = []
        self._command.job_traces.clear()
        collect = functools.partial(self._command.collect_children, raised)
        for step in (collect, lifecycle_of(self.simulation).settle):
            try:
                step()
            except NpuError as error:
                failures.append(error)
        with self._runtime.lock:
            for worker in self._runtime.workers:
                if worker.pending:  # It is stuck, and would fail every later test too.
                    worker.abort()
                    worker.last = None
        advice = []
        if findings := self._runtime.slots.get(Findings):
            failing = findings.failing()
            failures += failing
            advice = [str(each) for each in findings.take() if each not in failing]
        return "\n\n".join(map(str, failures)), advice

    def _separate_tests(self) -> None:
        """Order the next test after all work so far, so that no test races with an earlier one."""
        runtime = self._runtime
        with runtime.lock:
            tails = [task for worker in runtime.workers for task in worker.tail]
            synchronize_host(runtime, runtime.call("end of test", 0), tails)
            runtime.recorder.discard()
        opened = self._command.opened
        opened[:] = [each for each in opened if lifecycle_of(each).is_open]
