import shlex
import subprocess
import sys
from pathlib import Path

# pytester unloads what a run in this process has imported, and anyio would not import this again.
import anyio._backends._asyncio  # noqa: F401
import pytest

import npuloop as npu

SUITE = """
import asyncio, time, anyio, numpy as np, pytest, pytest_asyncio, npuloop as npu
from npuloop import testing

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture(scope="module")
def outside():
    with pytest.raises(npu.NpuError, match="no simulation"):
        npu.current()

@FIXTURE
async def stream():
    async with anyio.create_task_group() as group:  # a scope that must end in the task it began in
        group.start_soon(anyio.sleep_forever)
        await asyncio.sleep(3600)
        yield npu.get_device().stream("fixture")
        await npu.get_device()
        group.cancel_scope.cancel()

@MARK
@pytest.mark.npu(chip="910B4", strict=True)
async def test_async(outside, stream, sim):
    stream.task("work", 10, writes=[stream.device.empty(4, int)])
    await stream
    assert sim is npu.current() and sim.now_ns > 3600e9 and sim.trace.chip["clock_mhz"] == 1650

@pytest.mark.npu
class TestInAClass:
    @FIXTURE
    async def remembered(self):
        self.device = npu.get_device()

    def test_plain(self, remembered, sim):
        sim.run(asyncio.sleep, 5)
        assert self.device is npu.get_device() and sim.now_ns == 5e9

@MARK
@pytest.mark.npu
async def test_race(stream):
    x = stream.device.empty(4, int)
    stream.fill(x, 1)
    stream.device.default_stream.fill(x, 2)

@MARK
@pytest.mark.npu
async def test_deadlock(stream):
    await asyncio.Event().wait()

@OWN_MARK
async def test_unmarked():
    assert abs(asyncio.get_running_loop().time() - time.monotonic()) < 60
    with pytest.raises(npu.NpuError, match="no simulation"):
        npu.current()
"""
ASYNCIO, ANYIO = "pytest.mark.asyncio", "pytest.mark.anyio"
NOTHING, PLAIN = "(lambda test: test)", "pytest.fixture"


@pytest.fixture
def run_pytest(pytester):
    def run(source, *arguments):
        pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
        pytester.makepyfile(test_it=source)
        return pytester.runpytest_subprocess("-W", "error", "-p", "no:hypothesispytest", *arguments)

    return run


@pytest.mark.parametrize(
    ("fixture", "mark", "own_mark", "arguments"),
    [
        (PLAIN, NOTHING, ASYNCIO, ""),
        ("pytest_asyncio.fixture", ASYNCIO, ASYNCIO, "--asyncio-mode=strict"),
        (PLAIN, NOTHING, NOTHING, "--asyncio-mode=auto -n 2"),
        (PLAIN, ANYIO, ANYIO, ""),
    ],
    ids=["alone", "strict", "auto and xdist", "anyio"],
)
@pytest.mark.slow
def test_with_other_plugins(run_pytest, pytester, fixture, mark, own_mark, arguments):
    source = SUITE.replace("FIXTURE", fixture).replace("OWN_MARK", own_mark).replace("MARK", mark)
    result = run_pytest(source, *arguments.split())
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines_random(["race: x*", "*waits on Event.wait*", "*npuloop replay*"])
    [race] = pytester.path.glob("npuloop-traces/test_race-*.npt")
    assert len(npu.Trace.load(race).select(kind="fill")) == 2


def test_exploring_repeating_and_strictness(run_pytest):
    source = """
import asyncio, anyio, numpy as np, pytest, npuloop as npu
from npuloop import testing
kept = []

@pytest.mark.npu(explore=8)
async def test_seeds(sim):
    npu.get_device().default_stream.task("work", 10)
    await npu.get_device()
    testing.assert_duration(sim.trace.select(name="work"), 10, 10)
    assert sim.seed != 5

@pytest.mark.npu(strict="leak")
def test_leak():
    kept.append(npu.pinned([1]))

@pytest.mark.npu(check="collect")
def test_collected(sim):
    npu.get_device().empty(4, int).numpy()
    assert sim.findings

@pytest.fixture
async def crashing():
    async def crash():
        raise ValueError("the real cause")
    async with anyio.create_task_group() as group:
        group.start_soon(crash)
        yield

@pytest.mark.npu
async def test_under_a_crashed_fixture(crashing):
    await asyncio.sleep(1)

def test_forgot_the_marker(sim):
    pass
"""
    result = run_pytest(source)
    result.assert_outcomes(passed=8, failed=3, errors=2)
    repeat = "Repeat it: pytest 'test_it.py::test_seeds[[]seed5[]]' --npu-seed 5"
    result.stdout.fnmatch_lines_random(
        [repeat, "leak: *", "*ValueError: the real cause", "*needs @pytest.mark.npu*"]
    )
    run_pytest(source, "test_it.py::test_seeds[seed5]", "--npu-seed", "5").assert_outcomes(failed=1)
    run_pytest(source, "-k", "seeds", "--npu-seed", "99").assert_outcomes(passed=1)


@pytest.fixture
def run_here(pytester):
    """Runs pytest in this process, which is faster, and gives the result and the module's log."""

    def run(source, *arguments):
        pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
        pytester.makepyfile(test_it=PRELUDE + source)
        result = pytester.runpytest_inprocess("-W", "error", *arguments)
        [collected, *_] = result.reprec.getcalls("pytest_itemcollected")
        return result, collected.item.module.log

    return run


def outcomes(result):
    """Maps the name of each test to how its phases and subtests ended, if not by passing."""
    ended = {}
    for report in result.reprec.getreports("pytest_runtest_logreport"):
        words = ended.setdefault(report.nodeid.rpartition("::")[2], [])
        if not report.passed:
            word = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            words.append(word if report.when == "call" else f"{report.when} {word}")
    return {name: ", ".join(words) or "passed" for name, words in ended.items()}


def repeat_arguments(result):
    """Returns the arguments of each command that the output gives for repeating a run."""
    lines = [line for line in result.outlines if line.startswith("Repeat it: pytest ")]
    return [shlex.split(line)[3:] for line in lines]


PRELUDE = """
import asyncio, contextvars, unittest, anyio, pytest, pytest_asyncio, npuloop as npu
log = []

@pytest.fixture
def anyio_backend():
    return "asyncio"

def race():
    dev = npu.get_device()
    x = dev.empty(4, int)
    dev.stream("a").fill(x, 1)
    dev.stream("b").fill(x, 2)

async def steps(count, name="step"):
    for number in range(1, count + 1):
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            log.append(f"{name} {number} cancelled")
            raise

async def upload():
    dev = npu.get_device()
    staging, x = npu.pinned([1] * 100_000), dev.empty(100_000, int)
    await asyncio.sleep(1)
    dev.default_stream.memcpy(x, staging)
    try:
        await dev.default_stream  # the unsafe await
    finally:
        staging.numpy()[:] = 0
"""

FRESH_RUNS = """
@pytest.fixture(scope="module")
def wide():
    log.append("wide")
    yield
    log.append("wide ends")

@FIXTURE
async def service(wide, sim):
    assert sim.now_ns == 0
    await steps(2, "setup")
    async with anyio.create_task_group() as group:
        async def beat():
            while True:
                await asyncio.sleep(1000)
        group.start_soon(beat)
        yield []
        await steps(2, "teardown")
        group.cancel_scope.cancel()
    log.append("torn down")

class TestIt:
    @MARK
    @pytest.mark.npu(cancel=True)
    async def test_it(self, service, tmp_path):
        assert not service and not vars(self) and not list(tmp_path.iterdir())
        service.append(1)
        self.used = (tmp_path / "used").touch()
        await steps(2)
        await asyncio.create_task(steps(1, "child"))
        log.append("finished")
"""


@pytest.mark.parametrize(
    ("fixture", "mark", "arguments"),
    [
        (PLAIN, NOTHING, ""),
        ("pytest_asyncio.fixture", ASYNCIO, "--asyncio-mode=strict"),
        (PLAIN, NOTHING, "--asyncio-mode=auto"),
        (PLAIN, ANYIO, ""),
    ],
    ids=["alone", "strict", "auto", "anyio"],
)
def test_each_await_of_the_test_is_cancelled_in_a_fresh_run(run_here, fixture, mark, arguments):
    source = FRESH_RUNS.replace("FIXTURE", fixture).replace("MARK", mark)
    result, log = run_here(source, *arguments.split())
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["npuloop: 4 cancelled runs of 1 test"])
    assert log == [
        "wide",
        *("finished", "torn down"),
        *("step 1 cancelled", "torn down"),
        *("step 2 cancelled", "torn down"),
        "torn down",  # The child is cancelled before its first step.
        *("child 1 cancelled", "torn down"),
        "wide ends",
    ]


def test_a_cancelled_run_that_fails_can_be_repeated(run_here, pytester):
    source = """
@pytest.mark.npu(cancel=True, explore=2)
@pytest.mark.parametrize("word", ["two words"])
async def test_it(sim, word):
    log.append(sim.seed)
    print("run", len(log))
    await upload()
"""
    result, log = run_here(source)
    result.assert_outcomes(passed=1, failed=1)
    assert log == [0, 0, 0, 1]
    cancelled = "Cancelled at await 2: 'test' at test_it.py:* await dev.default_stream*"
    result.stdout.fnmatch_lines(["host-race: *", "run 3", cancelled, "*npuloop replay*"])
    result.stdout.no_fnmatch_line("run 2")
    [path] = pytester.path.glob("npuloop-traces/*.npt")
    trace = path.read_bytes()
    path.unlink()

    [arguments] = repeat_arguments(result)
    result, log = run_here(source, *arguments)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["host-race: *", cancelled])
    assert log == [0]
    assert path.read_bytes() == trace


def test_what_fails_a_cancelled_run(run_here):
    source = """
pytestmark = pytest.mark.npu(cancel=True)

async def test_exception():
    try:
        await steps(1)
    except asyncio.CancelledError:
        raise ValueError("bad clean-up")

async def test_deadlock():
    done = asyncio.Event()
    async def work():
        await steps(1)
        done.set()
    task = asyncio.create_task(work())
    await done.wait()

async def test_stuck_stream():
    dev = npu.get_device()
    notify = dev.notify()
    dev.stream("waits").wait(notify)
    await steps(1)
    dev.default_stream.record(notify)

async def test_cancelled_by_someone_else():
    asyncio.current_task().cancel()
    await steps(1)

async def test_unused_fault(sim):
    sim.faults.fail("doomed")
    await steps(1)
    npu.get_device().default_stream.task("doomed", 10)
    with pytest.raises(npu.TaskError):
        await npu.get_device()

@pytest.fixture
async def joined():
    tasks = []
    yield tasks
    await asyncio.gather(*tasks)

async def test_teardown_awaits_the_cancelled_task(joined):
    joined.append(asyncio.create_task(steps(1)))
    await steps(2)

def test_plain(sim):
    sim.run(upload)

def test_without_awaits():
    pass

async def test_skipped():
    pytest.skip()

@pytest.mark.xfail(strict=True)
async def test_known_bug():
    await upload()

@pytest.mark.xfail(strict=True)
async def test_fixed_bug():
    await steps(1)

@pytest.mark.npu(cancel=3)
async def test_bad_option():
    pass
"""
    result, _ = run_here(source)
    assert outcomes(result) == {
        "test_exception": "failed",
        "test_deadlock": "failed",
        "test_stuck_stream": "teardown failed",
        "test_cancelled_by_someone_else": "failed",
        "test_unused_fault": "passed",
        "test_teardown_awaits_the_cancelled_task": "passed",
        "test_plain": "failed",
        "test_without_awaits": "passed",
        "test_skipped": "skipped",
        "test_known_bug": "xfailed",
        "test_fixed_bug": "failed",
        "test_bad_option": "failed",
    }
    result.stdout.fnmatch_lines_random(
        [
            "*ValueError: bad clean-up",
            "*waits on Event.wait*",
            "Cancelled at await 2: 'work' at *",
            "*some streams never can*",
            "*mark.npu cancel: expected*",
            "npuloop: *; 1 test had no await to cancel",
        ]
    )


def test_a_failed_teardown_ends_the_runs_and_the_wider_fixtures(run_here):
    source = """
class TestIt:
    @pytest.fixture(scope="class")
    @classmethod
    def wide(cls):
        yield
        log.append("wide ends")
        raise OSError("also broken")

    @pytest.fixture
    def lock(self, wide):
        lock = asyncio.Lock()
        yield lock
        assert not lock.locked()

    @pytest.mark.npu(cancel=True)
    async def test_it(self, lock):
        await lock.acquire()
        await steps(3)
        lock.release()

def test_next():
    log.append("next")
"""
    result, log = run_here(source)
    assert outcomes(result) == {"test_it": "teardown failed", "test_next": "passed"}
    assert log == ["step 1 cancelled", "wide ends", "next"]
    result.stdout.fnmatch_lines(["Cancelled at await 1: *", "*OSError: also broken"])


def test_cancel_at_chooses_one_await_of_the_test(run_here):
    source = """
@pytest.fixture
async def slow():
    await steps(3, "setup")

@pytest.mark.npu(cancel_at=2)
async def test_caught(slow):
    with pytest.raises(asyncio.CancelledError):
        await steps(3)

@pytest.mark.npu(cancel=True, cancel_at=3)
async def test_not_caught():
    await steps(3)

@pytest.mark.npu(cancel_at=2)
async def test_unsafe():
    await upload()
"""
    result, log = run_here(source)
    result.assert_outcomes(passed=2, failed=1)
    assert log == ["step 2 cancelled", "step 3 cancelled"]


def test_every_part_of_a_test_case_runs_in_the_simulation(run_here):
    source = """
variable = contextvars.ContextVar("variable")

def note(name):
    log.append((name, npu.current().now_ns // 3600_000_000_000))

@pytest.mark.npu
class TestAsync(unittest.IsolatedAsyncioTestCase):
    @classmethod
    def setUpClass(cls):
        with pytest.raises(npu.NpuError, match="no simulation"):
            npu.current()

    def setUp(self):
        note("setUp")
        variable.set(["setUp"])
        self.loop = asyncio.get_event_loop()
        self.addCleanup(note, "cleanup")

    async def asyncSetUp(self):
        await self.later("asyncSetUp")
        variable.set([*variable.get(), "asyncSetUp"])
        self.addAsyncCleanup(self.later, "async cleanup")
        await self.enterAsyncContext(anyio.create_task_group())

    async def test_it(self):
        assert asyncio.get_running_loop() is self.loop
        await self.later("test")

    async def asyncTearDown(self):
        await self.later("asyncTearDown")

    def tearDown(self):
        assert variable.get() == ["setUp", "asyncSetUp"]
        note("tearDown")

    async def later(self, name):
        await steps(1)
        note(name)

class TestPlain(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def inject(self, sim):
        self.sim = sim

    def setUp(self):
        note("setUp")
        self.addCleanup(note, "cleanup")

    @pytest.mark.npu(devices=2)
    def test_it(self):
        npu.get_device(1)
        self.sim.run(steps, 1)

    def tearDown(self):
        note("tearDown")

class TestUnmarked(unittest.IsolatedAsyncioTestCase):
    async def test_it(self):
        assert type(asyncio.get_running_loop()).__module__.startswith("asyncio.")
        self.assertRaises(npu.NpuError, npu.current)
"""
    for arguments in [(), ("--pdb", "--asyncio-mode=auto")]:
        result, log = run_here(source, *arguments)
        result.assert_outcomes(passed=3)
        assert log[:7] == [
            ("setUp", 0),
            ("asyncSetUp", 1),
            ("test", 2),
            ("asyncTearDown", 3),
            ("tearDown", 3),
            ("async cleanup", 4),
            ("cleanup", 4),
        ]
        assert sorted(log[7:]) == [("cleanup", 1), ("setUp", 0), ("tearDown", 1)]


@pytest.mark.parametrize(
    ("base", "define"),
    [("TestCase", "def"), ("TestCase", "async def"), ("IsolatedAsyncioTestCase", "async def")],
)
def test_the_outcomes_of_a_test_case(run_here, base, define):
    source = """
pytestmark = pytest.mark.npu(strict="leak")

class TestIt(unittest.BASE):
    DEF test_race(self):
        race()

    DEF test_race_in_a_cleanup(self):
        self.addCleanup(race)

    DEF test_assertion(self):
        race()
        self.assertEqual(1, 2)

    DEF test_leak(self):
        log.append(npu.pinned([1]))

    DEF test_kept_on_self(self):
        self.kept = npu.pinned([1])
        self.addCleanup(npu.pinned([2]).free)

    @unittest.skip("decorated")
    DEF test_skipped(self):
        race()

    DEF test_skips_itself(self):
        self.skipTest("called")

    @unittest.expectedFailure
    DEF test_expected_race(self):
        race()

    @unittest.expectedFailure
    DEF test_expected_deadlock(self):
        npu.get_device().default_stream.wait(npu.get_device().notify())

    @unittest.expectedFailure
    DEF test_unexpected_success(self):
        pass

    @pytest.mark.npu(explore=0)
    DEF test_bad_option(self):
        pass
"""
    result, _ = run_here(source.replace("BASE", base).replace("DEF", define), "--tb=short")
    assert outcomes(result) == {
        "test_bad_option": "failed",
        "test_race": "failed",
        "test_race_in_a_cleanup": "failed",
        "test_assertion": "failed",
        "test_leak": "failed",
        "test_kept_on_self": "passed",
        "test_skipped": "skipped",
        "test_skips_itself": "skipped",
        "test_expected_race": "xfailed",
        "test_expected_deadlock": "xfailed",
        "test_unexpected_success": "failed",
    }
    result.stdout.fnmatch_lines_random(
        ["race: x*", "leak: *", "*npuloop found, in the same run*", "*mark.npu explore: *"]
    )


MANY_RUNS_OF_A_CASE = """
class TestIt(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        assert not hasattr(self, "seed")
        self.seed = npu.current().seed
        await steps(1, "setup")

    async def asyncTearDown(self):
        await steps(1, "teardown")
        log.append(self.seed)

    @pytest.mark.npu(explore=3, cancel=True)
    async def test_safe(self):
        await steps(2)

    @pytest.mark.npu(explore=8)
    async def test_seeds(self):
        self.assertNotEqual(self.seed, 2)

    @pytest.mark.npu(cancel=True)
    async def test_unsafe(self):
        await upload()

    @unittest.expectedFailure
    @pytest.mark.npu(cancel=True)
    async def test_with_a_known_bug(self):
        await upload()
"""


def test_a_test_case_is_explored_and_cancelled(run_here):
    result, log = run_here(MANY_RUNS_OF_A_CASE)
    result.assert_outcomes(passed=1, failed=2, xfailed=1)
    safe = [0, 1, 2, "step 1 cancelled", 0, "step 2 cancelled", 0]
    assert log == [*safe, 0, 1, 2, *[0] * 6]
    for arguments, seed in zip(repeat_arguments(result), [2, 0], strict=True):
        again, log = run_here(MANY_RUNS_OF_A_CASE, *arguments)
        again.assert_outcomes(failed=1)
        assert log == [seed]
    _, log = run_here(MANY_RUNS_OF_A_CASE, "-k", "test_safe", "--npu-seed", "7")
    assert log == [7, "step 1 cancelled", 7, "step 2 cancelled", 7]


def test_many_runs_under_xdist(run_pytest):
    source = f"""{PRELUDE}{MANY_RUNS_OF_A_CASE}
@pytest.mark.npu(cancel=True, explore=2)
async def test_function():
    await upload()
"""
    result = run_pytest(source, "-n", "1")
    result.assert_outcomes(passed=2, failed=3, xfailed=1)
    result.stdout.fnmatch_lines(["Cancelled at await 2: *", "npuloop: 8 cancelled runs of 4 tests"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest reports subtests from version 9")
def test_subtests(run_here):
    source = """
pytestmark = pytest.mark.npu(cancel=True)

class TestIt(unittest.IsolatedAsyncioTestCase):
    async def test_cancelled(self):
        with self.subTest("skipped"):
            self.skipTest("this one only")
        for name in "ab":
            with self.subTest(name):
                await steps(1, name)
        log.append("finished")

    async def test_deadlock(self):
        for name in "ab":
            with self.subTest(name):
                await asyncio.Event().wait()

    async def test_one_fails(self):
        for number in range(3):
            with self.subTest(number=number):
                await steps(1)
                log.append(number)
                self.assertNotEqual(number, 1)

async def test_fixture(subtests):
    for name in "cd":
        with subtests.test(name):
            await steps(1, name)
"""
    result, log = run_here(source)
    assert outcomes(result) == {
        "test_cancelled": "skipped, skipped, skipped",
        "test_deadlock": "failed",
        "test_one_fails": "failed",
        "test_fixture": "passed",
    }
    cancelled = [f"{name} 1 cancelled" for name in "abcd"]
    assert log == ["finished", *cancelled[:2], 0, 1, 2, *cancelled[2:]]
    result.stdout.fnmatch_lines(["*waits on Event.wait*", "SUBFAILED(number=1)*"])


def test_npuloop_run_runs_a_suite_whose_warnings_are_errors(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    arguments = shlex.split("run -m pytest -- -W error -p no:asyncio")
    command = [Path(sys.executable).with_name("npuloop"), *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr, "1 passed" in result.stdout) == (0, "", True)
