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
