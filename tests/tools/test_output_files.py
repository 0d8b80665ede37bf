"""What the commands do with an output that is no plain file."""

import os
import stat
from pathlib import Path

import pytest

import npuloop as npu

TRACE = Path(__file__).parent.parent / "stored" / "trace-v1.npt"
WORK = 'npu.get_device().default_stream.task("work", 10)'
COMMANDS = [
    ("export", TRACE, "--format", "perfetto"),
    ("replay", TRACE),
    ("run", "program.py"),
    ("calibrate", "table.csv"),
]


@pytest.fixture(autouse=True)
def inputs(cli):
    Path("program.py").write_text(f"import npuloop as npu\n{WORK}")
    Path("table.csv").write_text(
        "chip,op,input_shapes,input_dtypes,duration_us\n910B2,exp,4096,float16,3"
    )


@pytest.fixture
def read_pipe():
    """Makes a FIFO named "out", and reads what has been written to it."""
    os.mkfifo("out")
    with open(os.open("out", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        yield pipe.read
    assert stat.S_ISFIFO(os.lstat("out").st_mode)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_symlink_stays_and_its_target_is_replaced(cli, command):
    Path("target").write_text("old")
    Path("out").symlink_to("target")
    with open("target") as older:
        assert cli(*command, "-o", "out")[0] == 0
        assert older.read() == "old"
    assert Path("out").is_symlink()
    assert Path("target").stat().st_size > 100


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pipe_gets_what_a_file_would(cli, read_pipe, command):
    assert cli(*command, "-o", "out")[0] == cli(*command, "-o", "file")[0] == 0
    if command[0] == "run":  # A file is written in blocks, so its bytes differ.
        Path("piped").write_bytes(read_pipe())
        assert npu.Trace.load("piped").spans == npu.Trace.load("file").spans
    else:
        assert read_pipe() == Path("file").read_bytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_loop_of_symlinks_is_an_error(cli, command):
    Path("out").symlink_to("out")
    status, _, err = cli(*command, "-o", "out")
    assert status
    assert "symbolic links" in err
    assert Path("out").is_symlink()


def test_a_simulation_writes_its_trace_to_a_pipe(read_pipe):
    with npu.Simulation(trace="out") as sim:
        npu.host_work(1)
    Path("piped").write_bytes(read_pipe())
    assert npu.Trace.load("piped").spans == sim.trace.spans


def test_no_file_is_made_beside_a_pipe(cli, read_pipe):
    Path("program.py").write_text(
        "import npuloop as npu\n" + f"with npu.Simulation(): {WORK}\n" * 2
    )
    assert "Only the first trace" in cli("run", "program.py", "-o", "out")[2]
    assert list(Path().glob("out*")) == [Path("out")]
