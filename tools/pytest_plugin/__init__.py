"""`@pytest.mark.npu`: runs a test in virtual time, and fails it on findings.

Marked tests and their async fixtures are run here, ahead of pytest-asyncio and anyio, which then
see plain functions. Unmarked tests are touched only under `--npu`, which `suite` serves.
"""

import contextlib
import inspect
import itertools
import unittest
from collections.abc import Generator
from typing import Any

import pytest

from ...device.errors import ArgumentError
from ...scheduler.api.simulation import Simulation
from ..pytorch.import_hook import torch_npu_import_hook
from .marker import SEED_PARAMETER, Plan, explored_seeds, marker_options, plan_of
from .reports import describe_failed_run, summarize_cancellations
from .run import MarkedRun
from .series import Series, is_unexpected_success
from .suite import SUITE, Suite, begin_suite, shares_the_device
from .unittest_cases import adapt_test_case

_RUN = pytest.StashKey[MarkedRun]()
_SERIES = pytest.StashKey[Series]()
_TEST = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npuloop")
    group.addoption("--npu", action="store_true", help="run the whole suite on one simulated NPU")
    group.addoption("--npu-chip", metavar="CHIP", help="as --npu, with this chip or TOML profile")
    group.addoption("--npu-devices", type=int, metavar="N", help="as --npu, with N devices")
    group.addoption("--npu-seed", type=int, metavar="N", help="run npu tests with this seed alone")
    group.addoption(
        "--npu-cancel-at",
        type=int,
        metavar="K",
        help="run npu tests cancelled at their K-th await, and at no other",
    )
    group.addoption(
        "--npu-traces",
        default="npuloop-traces",
        metavar="DIR",
        help="where failed npu tests leave their traces (default: %(default)s)",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    begin_suite(early_config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "npu(explore=1, cancel=False, **options): run on a simulated NPU, once for each of "
        "`explore` seeds, and with `cancel` once more for each await, cancelled there",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, object, object]:
    """A module imports torch_npu before its markers exist, so its text has to say."""
    source = collector.path.read_bytes() if isinstance(collector, pytest.Module) else b""
    with torch_npu_import_hook() if b"mark.npu" in source else contextlib.nullcontext():
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "explore" in (options := marker_options(metafunc.definition) or {}):
        seeds = explored_seeds(options["explore"], metafunc.config)
        metafunc.fixturenames.append(SEED_PARAMETER)
        metafunc.parametrize(SEED_PARAMETER, seeds, ids="seed{}".format)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Take over an item that needs many runs. pytest itself runs every other."""
    if not isinstance(item, pytest.Function) or item.config.getoption("setuponly", False):
        return None
    try:
        plan = _plan_unless_shared(item)
    except ArgumentError:  # `_run_of` raises it again, where it fails only this test.
        return None
    if not plan or not plan.has_many_runs:
        return None
    series = item.stash[_SERIES] = Series(plan)
    try:
        series.run_all(item, nextitem)
    finally:
        del item.stash[_SERIES]
    return True


def _plan_unless_shared(item: pytest.Item) -> Plan | None:
    return None if shares_the_device(item) else plan_of(item)


def _run_of(item: pytest.Item) -> MarkedRun | None:
    """Return the run of a marked test, and begin it if need be.

    A run begins just before the test's own fixtures, so that wider ones stay outside it.
    """
    if _RUN not in item.stash and (plan := _plan_unless_shared(item)):
        if series := item.stash.get(_SERIES, None):
            run = series.begin_run()
        else:
            run = MarkedRun(plan, plan.seeds[0], plan.cancel_at)
        item.stash[_RUN] = run
        item.addfinalizer(run.close)
    return item.stash.get(_RUN, None)


@pytest.fixture
def sim(request: pytest.FixtureRequest) -> Simulation:
    """The running simulation of a test that is marked `npu`, or that of `--npu`."""
    if run := _run_of(request.node):
        return run.simulation
    if isinstance(suite := request.config.pluginmanager.get_plugin(SUITE), Suite):
        return suite.simulation
    pytest.fail("the `sim` fixture needs @pytest.mark.npu on the test", pytrace=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if isinstance(item, pytest.Function) and item.get_closest_marker("npu"):
        item.stash[_TEST] = item.obj  # before pytest-asyncio wraps it for a loop of its own
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    function = fixturedef.func
    run = _run_of(request.node) if request.scope == "function" else None
    if not run or not (
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    ):
        return (yield)
    if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
        function = function.__func__.__get__(request.instance)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixturedef, "func", run.as_plain_fixture(function))
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not (run := _run_of(pyfuncitem)):
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", run.as_plain_test(pyfuncitem.stash[_TEST]))
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """pytest leaves a `TestCase` to unittest, and never calls `pytest_pyfunc_call` for it."""
    if (
        isinstance(item, pytest.Function)
        and isinstance(item.instance, unittest.TestCase)
        and (run := _run_of(item))
    ):
        adapt_test_case(item, run)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, object]:
    run = item.stash.get(_RUN, None)
    if run and run.is_in_test and call.excinfo and run.has_caused(call.excinfo.value):
        raise call.excinfo.value  # A subtest has caught a cancellation that must end the test.
    report = yield
    if series := item.stash.get(_SERIES, None):
        series.note_report(report, call)
    if run:
        if report.failed and not is_unexpected_success(call):
            report.sections.append(("npuloop", describe_failed_run(item, run)))
        if report.when == "teardown":
            del item.stash[_RUN]  # pytest keeps every item to the end.
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if summary := summarize_cancellations(itertools.chain(*terminalreporter.stats.values())):
        terminalreporter.write_line(summary)
