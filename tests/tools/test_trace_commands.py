import json
import os
import select
import subprocess
import sys

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops


@pytest.fixture
def run(simulate, tmp_path):
    def program(dev):
        up, run, x = dev.stream("up"), dev.stream("run"), dev.empty(22_500, "f4")
        up.memcpy(x, npu.pinned(np.ones(22_500, "f4")))
        run.wait(up)
        run.task("a=b", 30)
        ops.gelu(x, stream=run)

    simulate(program, pipes=True).trace.save(tmp_path / "run.npt")
    return tmp_path / "run.npt"


def test_zoom_lanes_and_pipes(cli, run):
    out = cli("replay", run, "--from", "12", "--to", "0.02ms", "--lane", "r*")[1]
    assert "from 12 us to 20 us" in out
    assert [line[-4:] for line in out.splitlines() if "│" in line] == ["100%"]
    assert out == npu.timeline(npu.Trace.load(run), 12_000, 20_000, lanes="r*")
    assert "vector0.mte2" in (out := cli("replay", run, "--pipes", "gelu")[1])
    assert " up " not in out
    spans = json.loads(cli("replay", run, "--to", "5us", "--lane", "up", "--json")[1])["spans"]
    assert [(span["name"], span["cost"]["ns"]) for span in spans] == [("memcpy", 10_000)]


def test_at(cli, run):
    assert "4 us of 10 us (modelled)" in cli("replay", run, "--at", "4us")[1]
    assert json.loads(cli("replay", run, "--at", "4us", "--json")[1])["waiting"][0]["lane"] == "run"


def test_a_what_if_is_saved_and_fails_a_diff(cli, run):
    out = cli("replay", run, "--scale", "a=b=2", "--scale", "copy=0.5", "-o", "slow.npt")[1]
    assert "in a what-if (a=b x 2, copy x 0.5) on a simulated run" in out
    report = json.loads(cli("diff", run, "slow.npt", "--json")[1])
    assert report["after_ns"] - report["before_ns"] == 25_000
    statuses = [cli("diff", run, "slow.npt", "--fail-above", limit)[0] for limit in (10, 100)]
    assert (statuses, cli("diff", "slow.npt", run, "--fail-above", 0)[0]) == ([1, 0], 0)


def test_explain_and_export(cli, run):
    assert "'run' idled 10 us in 1 gap" in cli("explain", run)[1]
    assert json.loads(cli("explain", run, "--json")[1])["changes"][0]["gain_ns"] == 15_000
    formats = [
        json.loads(cli("export", run, "-o", o, "--json")[1])["format"] for o in ("a.json", "a")
    ]
    assert formats == ["perfetto", "html"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay --from soon", "a time such as 250us"),
        ("replay --from 5 --to 4", "--from to be before --to"),
        ("replay --at 1s", "a time from 0 ns to"),
        ("replay --lane nope", "no lane matches 'nope'; there are"),
        ("replay --pipes nope", "a kernel with pipes (gelu)"),
        ("replay --scale gelu", "NAME=FACTOR"),
        ("replay --host-scale -1", "a factor from 0 to"),
        ("replay --from 1s", "before the trace ends"),
        ("export -o run.npt", "the trace that is being read"),
        ("export -o x --format pdf", "expected html, perfetto, ascend"),
    ],
)
def test_bad_usage(cli, run, arguments, message):
    status, out, err = cli(*arguments.split(), run)
    assert (status, out, message in err) == (2, "", True)


def test_play_prints_frames_to_a_pipe(cli, run):
    assert cli("replay", run, "--play")[1].count("\nAt ") == 8


def test_play_pauses_and_steps_in_a_terminal(run):
    ours, theirs = pytest.importorskip("pty").openpty()
    script = "import sys; from npuloop.tools.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "replay", run, "--play"]
    screen = {"TERM": "xterm", "COLUMNS": "100", "LINES": "60"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | screen) as player:
        try:
            for keys, expected in (("", "playing"), ("b" * 300, "At 0 ns"), ("\x1b[C", "At 10 us")):
                os.write(ours, keys.encode())
                seen = b""
                while expected.encode() not in seen:
                    assert select.select([ours], [], [], 30)[0], seen
                    seen += os.read(ours, 65536)
            os.write(ours, b"q")
            while player.poll() is None:
                if select.select([ours], [], [], 0.1)[0]:
                    os.read(ours, 65536)
        finally:
            player.kill()
            os.close(ours)
            os.close(theirs)
    assert player.returncode == 0
