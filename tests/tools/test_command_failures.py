"""Whatever stops a command gives a short message and a fitting status, and no traceback."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop.tools import demos

TRACE = str(Path(__file__).parent.parent / "stored" / "trace-v1.npt")
MAIN = [sys.executable, "-c", "import sys; from npuloop.tools.cli import main; sys.exit(main())"]
PRINTING = [["chips"], ["summary", TRACE, "--json"]]  # through rich, and through print
LONG = "x" * 300


def run(command, stdout=None):
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)
    return done.returncode, done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", PRINTING)
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_output_that_cannot_be_written(arguments, redirection):
    status, err = run(["sh", "-c", f'"$@" {redirection}', "sh", *MAIN, *arguments])
    assert (status, err.count("\n")) == (2, 1)
    assert err.startswith("npuloop: cannot write to standard output: ")


@pytest.mark.parametrize("arguments", [*PRINTING, ["export", TRACE, "-o", "/dev/fd/1"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run([*MAIN, *arguments], pipe) == (141, "")


@pytest.mark.parametrize(
    "arguments",
    [
        ["summary", LONG],
        ["run", LONG],
        ["predict", LONG],
        ["dump", "list", LONG],
        ["export", TRACE, "-o", LONG],
    ],
)
def test_a_name_that_is_too_long(cli, arguments):
    status, _, err = cli(*arguments)
    assert (status, err.count("\n")) == (2, 1)
    assert f"{LONG}: File name too long" in err


def test_a_reader_that_runs_out_of_memory(cli, monkeypatch):
    monkeypatch.setattr(npu.Trace, "load", lambda path: bytes(2**62))
    assert cli("summary", TRACE) == (2, "", "npuloop: this computer has run out of memory\n")


def test_a_worker_that_dies(cli):
    Path("program.py").write_text("import os; os._exit(9)")
    status, _, err = cli("run", "program.py", "--explore", 2, "--jobs", 2)
    assert (status, err.count("\n")) == (2, 1)
    assert "a worker process has died" in err


def test_a_report_keeps_its_lines_but_a_name_cannot_add_one(cli, monkeypatch):
    def race(console, options):
        with npu.Simulation():
            dev = npu.get_device()
            x = dev.empty(4, np.float32)
            for _ in range(2):
                dev.stream().task("a\nb\x1b", 100, writes=[x])

    monkeypatch.setitem(demos.DEMOS, "race", race)
    status, _, err = cli("demo", "race")
    assert status == 1
    assert "\n  fix" in err
    assert r"a\nb\x1b" in err
    assert cli("summary", "a\nb")[2].count("\n") == 1
