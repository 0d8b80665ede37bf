import io

import numpy as np
import pytest
from rich.cells import cell_len
from rich.console import Console

import npuloop as npu
from npuloop import ops
from npuloop.tools.views.timeline import Timeline


def draw(trace, width):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(Timeline(trace))
    return console.file.getvalue().splitlines()


def test_work_and_waits_land_in_their_columns(simulate):
    def program(dev):
        up, run = dev.stream("up"), dev.stream("run")
        up.memcpy(dev.empty(90_000, np.int8), npu.pinned(np.ones(90_000, np.int8)))
        run.wait(up)
        run.task("k", 9.25, cores=1)
        npu.host_work(19.25)
        run.task("z", 0.75)

    lines = draw(simulate(program).trace, 35)  # 20 columns of 1 us
    assert " up      │▒▒memcpy▒▒            50%" in lines
    assert " run     │··········██k███████  50%" in lines
    assert " vector  │          ██k██████▄  46%" in lines


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_it_fits_the_window_and_names_stay_text(simulate, width):
    def program(dev):
        dev.stream("[red]流\x1b[2J\n" + "x" * 90).task("[/]名\x07", 10)
        ops.gelu(dev.tensor(np.ones(9000, np.float32)))

    lines = draw(simulate(program, pipes=True).trace, width)
    assert max(map(cell_len, lines)) == width
    assert all(line.isprintable() for line in lines)
    if width == 200:
        assert any(line.startswith(r" [red]流\x1b[2J\nxxx") for line in lines)
        assert sum("vector0." in line for line in lines) == 3


def test_an_empty_trace(simulate):
    assert draw(simulate(lambda dev: None).trace, 80)[-1] == "Nothing ran."
