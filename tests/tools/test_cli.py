import json
import re
from pathlib import Path

import pytest

import npuloop as npu

WORK = 'npu.get_device().default_stream.task("work", 10)'
ASYNC_MAIN = f"async def main():\n    {WORK}\n    await asyncio.sleep(60)\n"


def script(text):
    Path("program.py").write_text(f"import asyncio, sys, anyio, npuloop as npu\n{text}\n")
    return "program.py"


def test_the_demo_overlaps_and_saves_its_trace(cli):
    status, out, _ = cli("demo")
    assert status == 0
    assert "match numpy" in out
    assert float(re.search(r"speed-up of ([\d.]+)x", out)[1]) > 1.5
    trace = npu.Trace.load("serve.npt")
    assert trace.select("compute").overlap(trace.select("upload")) > 0.8
    assert trace.select("download").overlap(trace.select("upload")) > 0.7
    assert "matmul" in cli("summary", "serve.npt")[1]
    figures = json.loads(cli("summary", "serve.npt", "--json")[1])
    assert (figures["duration_ns"], figures["communication_ns"]) == (trace.duration_ns, 0)
    assert [stream["name"] for stream in figures["streams"]] == ["upload", "compute", "download"]


@pytest.mark.parametrize(
    "text",
    [
        WORK,
        f"{WORK}\nsys.exit(0)",
        f"{ASYNC_MAIN}asyncio.run(main())",
        f"{ASYNC_MAIN}anyio.run(main)",
        f"{ASYNC_MAIN}npu.run(main)",
        f"with npu.Simulation():\n    {WORK}",
    ],
)
def test_run_gives_any_program_the_flags(cli, text):
    status, _, err = cli("run", script(text), "--chip", "950pr", "-o", "out.npt")
    trace = npu.Trace.load("out.npt")
    assert (status, trace.chip["name"], len(trace.select(name="work"))) == (0, "Ascend950PR", 1)
    assert "simulated time" in err


def test_a_programs_own_arguments_win_and_each_simulation_is_saved(cli):
    text = f"""
print(__name__, sys.argv[1:])
for arguments in ["910B1"], []:
    with npu.Simulation(*arguments):
        {WORK}"""
    _, out, err = cli("run", script(text), "--chip", "910B3", "-o", "t.npt", "--", "-x", "1")
    assert "sets `chip` itself" in err
    assert out == "__main__ ['-x', '1']\n"
    names = [npu.Trace.load(path).chip["name"] for path in ("t.npt", "t-2.npt")]
    assert names == ["Ascend910B1", "Ascend910B3"]


def test_a_program_that_fixes_its_seed_cannot_pass_an_exploration(cli):
    program = script(f"with npu.Simulation(seed=0):\n    {WORK}")
    status, out, err = cli("run", program, "--explore", "3")
    assert (status, out) == (2, "")
    assert "sets `seed` itself" in err


def test_a_private_trace_stays_private_when_it_is_replaced(cli):
    cli("run", script(WORK), "-o", "t.npt")
    Path("t.npt").chmod(0o600)
    cli("run", script(WORK), "-o", "t.npt")
    npu.Trace.load("t.npt").save("t.npt")
    assert Path("t.npt").stat().st_mode & 0o777 == 0o600


def test_a_failed_program_exits_with_1_and_keeps_its_trace(cli):
    status, _, err = cli("run", script(f"{WORK}\n1 / 0"), "-o", "out.npt")
    assert (status, err.count('File "'), "ZeroDivisionError" in err) == (1, 1, True)
    assert npu.Trace.load("out.npt").select(name="work")
    status, _, err = cli("run", script("npu.host_work(-1)"))
    assert status == 1
    assert re.fullmatch(r"program.py:2: host_work: expected a duration .*\n", err)
    assert cli("run", script("sys.exit(3)"))[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay absent.npt", "No such file"),
        ("summary program.py", "expected an npuloop trace"),
        ("replay .", "expected a profiler's folder"),
        ("run absent.py", "does not exist"),
        ("run program.py --chip 911", "unknown chip '911'"),
        ("run program.py -o absent/out.npt", "no folder absent"),
        ("run program.py --seed x", "--seed"),
        ("demo absent", "unknown demo"),
        ("chips program.py", "chip profile program.py"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, arguments, message):
    script(WORK)
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_chips(cli):
    assert len(re.findall("^Ascend", cli("chips")[1], re.MULTILINE)) == 6
    assert "Ascend910_9391 (A3)" in cli("chips")[1]
    assert re.search(r"d2h_gb_s +23.0 +assumed", cli("chips", "910b2")[1])
    assert json.loads(cli("chips", "910b4", "--json")[1])["clock_mhz"] == 1650


RACE = "dev = npu.get_device()\nx = dev.empty(4, int)\nfor _ in range(2): dev.stream().fill(x, 1)"


@pytest.mark.parametrize(("check", "status"), [("raise", 1), ("collect", 1), ("off", 0)])
def test_findings_fail_a_run(cli, check, status):
    result = cli("run", script(RACE), "--check", check)
    assert (result[0], result[2].count("race: x[0:4]")) == (status, status)


def test_advice_is_printed_and_fails_only_if_strict(cli):
    script("npu.get_device().event().synchronize()")
    runs = [cli("run", "program.py", *flags) for flags in ([], ["--strict"])]
    assert [(status, err.count("unrecorded-wait")) for status, _, err in runs] == [(0, 1), (1, 1)]


@pytest.mark.parametrize("jobs", [1, 2])
def test_exploring_prints_a_command_that_repeats_the_failure(cli, jobs):
    script("""
async def main():
    print("noise")
    stream = npu.get_device().default_stream
    stream.task("work", 10)
    await asyncio.sleep(1e-4)
    assert stream.query()
asyncio.run(main())""")
    status, out, _ = cli("run", "program.py", "--explore", 20, "--jobs", jobs, "--chip", "910B1")
    assert (status, out.count("AssertionError"), "noise" in out) == (1, 1, False)
    command = re.search("Repeat it: npuloop (.*--chip 910B1.*)", out)[1]
    assert (cli(*command.split())[0], cli("run", "program.py")[0]) == (1, 0)


def test_the_race_demo(cli):
    before, after = cli("demo", "race")[1].split("With the fix")
    assert "add copy.wait(compute.record())" in before
    assert "No findings" in after
    assert [len(npu.Trace.load(name).findings) for name in ("race-bug.npt", "race.npt")] == [1, 0]


def test_awkward_programs(cli):
    Path("sub").mkdir()
    assert cli("run", script(f"import os\nos.chdir('sub')\n{WORK}"), "-o", "out.npt")[0] == 0
    assert Path("out.npt").exists()
    assert cli("run", "program.py", "-o", "program.py")[0] == 2
    script("""
async def bad():
    npu.host_work(-1)
async def main():
    loop = asyncio.get_running_loop()
    npu.get_device().default_stream.task("work", 900)
    npu.get_device().default_stream.callback(lambda: loop.call_soon_threadsafe(int))
    async with asyncio.TaskGroup() as group:
        group.create_task(bad())
asyncio.new_event_loop().close()
asyncio.run(main())""")
    status, _, err = cli("run", "program.py")
    assert (status, err.count("\n"), err.startswith("program.py:4: host_work")) == (1, 1, True)


def test_the_kernel_demo(cli):
    out = cli("demo", "kernel")[1]
    assert out.count("vector0.mte2") == 2
    assert float(re.search(r"gives ([\d.]+)x", out)[1]) > 1.1


def test_the_server_demo(cli):
    status, out, _ = cli("demo", "server")
    right, buggy, large = re.split(
        "freed before its offload ends|A 7B shape", " ".join(out.split())
    )
    assert status == 0
    assert (
        "8 clients got numpy's tokens, and 1 of them hung up early. There are 0 findings" in right
    )
    assert re.search("race: cache.* read memcpy .* write write_paged_cache", buggy)
    assert re.search(r"first token is [\d.]+ ms.* takes [\d.]+ ms.* device-side floor", large)


def test_the_version(cli):
    status, out, _ = cli("--version")
    assert status == 0
    assert re.fullmatch(r"npuloop \d+\.\d+\S*\n", out)
