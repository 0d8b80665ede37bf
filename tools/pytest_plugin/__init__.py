"""`@pytest.mark.npu`: runs a test in virtual time, and fails it on findings.

Marked tests and their async fixtures are run here, ahead of pytest-asyncio and anyio, which then
see plain functions. Unmarked tests are never touched.
"""

import contextlib
import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Generator
from typing import Any

import pytest

from ...device.errors import ArgumentError, TraceError, whole_number
from ...scheduler.api.simulation import Simulation
from ..pytorch.import_hook import torch_npu_import_hook
from .run import MarkedRun

_RUN = pytest.StashKey[MarkedRun]()
_TEST = pytest.StashKey[Any]()
_SEED = "npu_seed"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npuloop")
    group.addoption("--npu-seed", type=int, metavar="N", help="run npu tests with this seed alone")
    group.addoption(
        "--npu-traces",
        default="npuloop-traces",
        metavar="DIR",
        help="where failed npu tests leave their traces (default: %(default)s)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "npu(explore=1, **options): run on a simulated NPU, once for each of `explore` seeds",
    )


def _options(node: pytest.Item) -> dict[str, Any] | None:
    """Those of all its markers, the closest winning, or None if it has none."""
    if not (markers := list(node.iter_markers("npu"))):
        return None
    if any(marker.args for marker in markers):
        raise ArgumentError('mark.npu: expected keywords, as in npu(chip="910B2")')
    return {key: value for marker in reversed(markers) for key, value in marker.kwargs.items()}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, object, object]:
    """A module imports torch_npu before its markers exist, so its text has to say."""
    source = collector.path.read_bytes() if isinstance(collector, pytest.Module) else b""
    with torch_npu_import_hook() if b"mark.npu" in source else contextlib.nullcontext():
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "explore" in (options := _options(metafunc.definition) or {}):
        seeds = range(whole_number(options["explore"], "mark.npu explore", 1))
        chosen = metafunc.config.getoption("npu_seed")
        metafunc.fixturenames.append(_SEED)
        metafunc.parametrize(_SEED, seeds if chosen is None else [chosen], ids="seed{}".format)


def _run_of(item: pytest.Item) -> MarkedRun | None:
    """Begun just before the test's own fixtures, so that wider ones stay outside the simulation."""
    if _RUN not in item.stash and (options := _options(item)) is not None:
        if "cancel" in options:
            raise ArgumentError("mark.npu: for cancel=True, call npu.explore in an unmarked test")
        explores = options.pop("explore", None) is not None
        seed = getattr(getattr(item, "callspec", None), "params", {}).get(_SEED)
        if (seed := item.config.getoption("npu_seed") if seed is None else seed) is not None:
            options["seed"] = seed
        run = item.stash[_RUN] = MarkedRun(options, explores or seed is not None)
        item.addfinalizer(run.close)
    return item.stash.get(_RUN, None)


@pytest.fixture
def sim(request: pytest.FixtureRequest) -> Simulation:
    """The running simulation of a test that is marked `npu`."""
    if run := _run_of(request.node):
        return run.simulation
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, object]:
    report = yield
    if run := item.stash.get(_RUN, None):
        if report.failed:
            report.sections.append(("npuloop", _leave_trace(item, run.simulation)))
        if report.when == "teardown":
            del item.stash[_RUN]  # pytest keeps every item to the end
    return report


def _leave_trace(item: pytest.Item, simulation: Simulation) -> str:
    test = shlex.quote(f"{os.path.relpath(item.path)}::{item.nodeid.partition('::')[2]}")
    repeat = f"Repeat it: pytest {test} --npu-seed {simulation.seed}"
    digest = hashlib.sha256(item.nodeid.encode()).hexdigest()[:6]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", item.name).strip("-")[:100]
    folder = item.config.invocation_params.dir / item.config.getoption("npu_traces")
    try:
        trace = simulation.trace
        folder.mkdir(parents=True, exist_ok=True)
        trace.save(path := folder / f"{name}-{digest}.npt")
    except (TraceError, OSError) as error:
        return f"{repeat}\nNo trace was saved: {error}"
    return f"{repeat}\nIts timeline: npuloop replay {shlex.quote(str(path))}"
