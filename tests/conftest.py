import gc
import inspect
import itertools
import json
import sys
from pathlib import Path

import pytest

import npuloop as npu
from npuloop.tools.cli import main

ROOT = Path(__file__).resolve().parent.parent
ROUND = Path(__file__).with_name("round.toml")

# `python -m pytest` puts the working directory on the import path. From the root, our top-level
# folders would then hide installed packages of the same names, such as transformers' `kernels`.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]


def pytest_collection_finish():
    """torch and its table of operators would make every full collection take a second."""
    gc.freeze()


@pytest.fixture
def round_chip(tmp_path):
    """The path of round.toml, with some constants changed."""
    numbers = itertools.count()

    def chip(**changes):
        path = tmp_path / f"chip{next(numbers)}.toml"
        lines = [f"{k} = {json.dumps(v)}" for k, v in {"extends": str(ROUND), **changes}.items()]
        path.write_text("\n".join(lines))
        return path

    return chip


@pytest.fixture
def simulate(round_chip):
    """Runs `program(dev)`, async or not, on the round chip, and gives the finished simulation."""

    def simulate(program, constants=None, **options):
        sim = npu.Simulation(round_chip(**constants or {}), **{"check": "collect"} | options)
        if inspect.iscoroutinefunction(program):
            sim.run(lambda: program(npu.get_device()))
        else:
            with sim:
                program(npu.get_device())
        return sim

    return simulate


@pytest.fixture
def dev(round_chip):
    """The device of a blocking simulation of the round chip."""
    with npu.Simulation(round_chip(), check="collect"):
        yield npu.get_device()


@pytest.fixture
def times():
    """The (start, end) of each selected span, in microseconds."""
    return lambda sim, **which: [
        (span.start_ns / 1000, span.end_ns / 1000) for span in sim.trace.select(**which)
    ]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and gives its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
