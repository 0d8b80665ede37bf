"""A user's name must not drive the terminal, or become a formula in a spreadsheet."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop import testing

NAME = "a\x1b[2J\x9b\r\nb"
ESCAPED = r"a\x1b[2J\x9b\r\nb"


def is_safe(text):
    return text.replace("\n", "").isprintable()


def race(dev):
    x = dev.empty(4, np.float32, name=NAME)
    with npu.annotate(NAME):
        for _ in range(2):
            dev.stream(name=NAME).task(NAME, 100, writes=[x])


def test_a_finding(simulate):
    [finding] = simulate(race).findings
    assert is_safe(text := str(finding))
    assert ESCAPED in text
    assert "\nb" not in text


def test_a_deadlock(simulate):
    with pytest.raises(npu.DeadlockError) as caught:
        simulate(lambda dev: dev.stream(name=NAME).wait(dev.notify()))
    assert is_safe(str(caught.value))


def test_an_error(simulate):
    def fail():
        raise ValueError(NAME)

    with pytest.raises(npu.TaskError) as caught:
        simulate(lambda dev: dev.default_stream.task(NAME, 1, run=fail))
    assert is_safe(str(caught.value))
    assert "\n  queued at" in str(caught.value)


def test_a_failed_assertion(simulate):
    def program(dev):
        stream = dev.stream(name=NAME)
        stream.task(NAME, 100)
        stream.task(NAME, 100)

    with pytest.raises(AssertionError) as caught:
        testing.assert_duration(simulate(program).trace, at_most_us=1)
    assert is_safe(str(caught.value))


@pytest.mark.parametrize("command", ["replay", "summary", "explain"])
def test_a_report(simulate, cli, command):
    simulate(race).trace.save("race.npt")
    assert is_safe(cli(command, "race.npt")[1])
    assert is_safe(out := cli(command, "race.npt", "--json")[1])
    assert json.dumps(NAME) in json.dumps(json.loads(out))


@pytest.mark.parametrize("name", ["=A1", "\t=A1", "\r=A1", "  =A1", "x\r=A1"])
def test_a_formula_in_a_table(simulate, cli, name):
    simulate(lambda dev: dev.default_stream.task(name, 1)).trace.export("out", "ascend")
    [exported] = Path("out").rglob("kernel_details.csv")
    Path("table.csv").write_text(f'op,input_shapes,input_dtypes,note\nexp,64,float16,"{name}"')
    for text in exported.read_bytes().decode(), cli("predict", "table.csv", "--chip", "910B2")[1]:
        _, row = csv.reader(io.StringIO(text, newline=""))
        assert (name if name[0] == "x" else f"'{name}") in row


def test_a_table_in_a_terminal(cli, monkeypatch):
    Path("table.csv").write_text(f'op,input_shapes,input_dtypes,note\nexp,64,float16,"{NAME}"')
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert ESCAPED in cli("predict", "table.csv", "--chip", "910B2")[1]
