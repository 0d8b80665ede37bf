"""Programs and suites that know nothing of npuloop, each in a fresh process."""

import pytest

RACE = """
def race():
    import torch
    x = torch.ones(4, device="npu")
    with torch.npu.stream(torch.npu.Stream()):
        x + 1
    torch.npu.synchronize()
"""


@pytest.mark.slow
def test_a_stand_in_may_be_the_first_to_import_torch(run):
    script = """
        from npuloop.testing import stand_in
        stand_in("ours::twice(Tensor x) -> Tensor")(lambda x: 2 * x)
        import torch
        assert torch.ops.ours.twice(torch.ones(1, device="npu")) == 2
    """
    assert run("script.py", script=script)[0] == 0


@pytest.mark.slow
def test_a_cuda_script_runs_after_transfer_to_npu(run):
    script = """
        import torch
        assert torch.ones(1, device="npu").is_npu and not torch.cuda.is_available()
        from torch_npu.contrib import transfer_to_npu

        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        torch.cuda.set_device("cuda:1")
        layer = torch.nn.Linear(2, 2).to("cuda")
        with torch.device("cuda"), torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            y = layer(torch.ones(2)) + torch.ones(2).cuda()
        assert (str(y.device), y.is_cuda) == ("npu:1", True) and torch.cuda.memory_allocated()
        torch.cuda.synchronize()
        print("it ran")
    """
    status, output = run("--devices", "2", "-m", "script", script=script)
    assert (status, "it ran" in output) == (0, True), output


@pytest.mark.slow
def test_the_findings_of_child_processes_fail_the_run_and_appear_once(run):
    script = """
        import multiprocessing, subprocess, sys
        from faulty import race

        if __name__ == "__main__":
            code = "import torch, faulty; assert torch.npu.device_count() == 2; faulty.race()"
            other = subprocess.Popen([sys.executable, "-c", code])
            spawned = multiprocessing.get_context("spawn").Process(target=race)
            spawned.start()
            import torch
            forked = multiprocessing.get_context("fork").Process(target=race)
            forked.start()
            for each in (spawned, forked):
                each.join()
            print("statuses", other.wait(), spawned.exitcode, forked.exitcode)
    """
    status, output = run("--devices", "2", "script.py", script=script, faulty=RACE)
    assert (status, output.count("race: ")) == (1, 1), output
    assert "statuses 0 0 0" in output
    assert "(3 times)" in output


CONFTEST = """
import pytest, torch
SIDE = torch.npu.Stream()

@pytest.fixture(scope="module")
def weight():
    return torch.ones(4, device="npu")

@pytest.fixture
def side():
    return SIDE
"""
SUITE = f"""
import unittest, pytest, torch
pytestmark = pytest.mark.skipif(not torch.npu.is_available(), reason="no device")
{RACE}
def test_leaves_work_behind(weight, side):
    side.wait_stream(torch.npu.current_stream())
    with side:
        weight.mul_(1)

@pytest.mark.npu
def test_is_not_blamed_for_that(weight):
    assert (weight.sum().item(), torch.npu.device_count()) == (4, 2)

def test_races():
    race()

@pytest.mark.xfail(strict=True)
def test_is_known_to_race():
    race()

def test_hangs(side):
    torch.npu.ExternalEvent().wait(side)

def test_gets_advice(side):
    with side:
        assert torch.ones(1, device="npu").double().item() == 1

@pytest.mark.npu(chip="910B4")
def test_has_its_own_device():
    assert torch.npu.get_device_name().endswith("910B4")

class Case(unittest.TestCase):
    def test_races_too(self):
        race()
"""


@pytest.mark.parametrize(
    "how",
    [
        "flag",
        pytest.param("flag and xdist", marks=pytest.mark.slow),
        pytest.param("run", marks=pytest.mark.slow),
        pytest.param("run and xdist", marks=pytest.mark.slow),
    ],
)
def test_a_suite_runs_unchanged_and_each_finding_fails_its_own_test(pytester, run, tmp_path, how):
    options = ["-p", "no:cacheprovider", "-rf", *(["-n", "2"] if "xdist" in how else [])]
    if "flag" in how:
        pytester.makeconftest(CONFTEST)
        pytester.makepyfile(test_suite=SUITE)
        result = pytester.runpytest_subprocess("--npu", "--npu-devices", "2", *options)
        status, output = result.ret, str(result.stdout)
    else:
        files = {"conftest": CONFTEST, "test_suite": SUITE}
        status, output = run("--devices", "2", "-m", "pytest", "--", *options, **files)
    failed = {line.split("::")[-1].split()[0] for line in output.splitlines() if "FAILED" in line}
    assert (status, failed) == (1, {"test_races", "test_races_too", "test_hangs"}), output
    assert "3 failed, 4 passed, 1 xfailed" in output
    assert "test_gets_advice\nchip-refuses: " in output
