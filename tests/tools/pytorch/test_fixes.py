"""Applies the fixes that findings suggest to random racy programs, as a user would."""

import random
import re

import pytest
import torch
import torch_npu  # noqa: F401

import npuloop as npu

pytestmark = pytest.mark.npu
PRELUDE = [
    "main = torch.npu.current_stream()",
    "left = torch.npu.Stream()",
    "right = torch.npu.Stream()",
    *(f"{name} = torch.ones(64, device='npu')" for name in "abc"),
    "host = torch.ones(64).pin_memory()",
    "index = torch.arange(0, 64, 3, device='npu')",
    "torch.npu.synchronize()",
]
STATEMENTS = [
    "{x}.add_({y})",
    "{x} = {y} * 2",
    "{x} = torch.zeros(64, device='npu')",
    "{x}[:32].fill_(1)",
    "{x}[32:].sum()",
    "{x}[index] = 3",
    "{x}.copy_(host, non_blocking=True)",
    "host.copy_({x}, non_blocking=True)",
    "host.sum()",
    "host.fill_(2)",
    "{stream}.wait_stream({other})",
]
JUDGED = "race", "host-race", "missing-record-stream"


def random_program(seed):
    chance, lines = random.Random(seed), list(PRELUDE)
    for _ in range(chance.randrange(3, 9)):
        x, y = chance.sample("abc", 2)
        stream, other = chance.sample(["main", "left", "right"], 2)
        statement = chance.choice(STATEMENTS).format(x=x, y=y, stream=stream, other=other)
        lines += [f"torch.npu.set_stream({stream})", statement]
    return [*lines, "torch.npu.synchronize()"]


def findings_of(lines, path):
    path.write_text("\n".join(lines))
    with npu.Simulation(check="collect") as sim:
        variables = {"torch": torch}
        exec(compile(path.read_text(), path, "exec"), variables)
    return [each for each in sim.findings if each.kind in JUDGED]


def with_fix(lines, finding):
    """A fix names a line, or else a tensor to mark at any time before its release."""
    fixed = list(lines)
    for part in finding.fix.split("; and "):
        if named := re.match(r"before \S+:(\d+), add (\S+\))", part):
            at, statement = int(named[1]) - 1, named[2]
            fixed[at] = f"{statement}; {fixed[at]}"
        else:
            statement = re.match(r"before \w+ is released, call (\S+\));", part)[1]
            fixed[int(finding.sites[0].rpartition(":")[2]) - 1] += f"; {statement}"
    return fixed


def identity(finding):
    return finding.kind, frozenset(site.rpartition(":")[2] for site in finding.sites)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.slow)], ids=len
)
def test_each_suggested_fix_removes_its_finding(tmp_path, seeds):
    kinds = set()
    for seed in seeds:
        lines = random_program(seed)
        for number, finding in enumerate(findings_of(lines, tmp_path / f"p{seed}.py")):
            fixed = with_fix(lines, finding)
            left = findings_of(fixed, tmp_path / f"p{seed}_{number}.py")
            assert identity(finding) not in map(identity, left), "\n".join([str(finding), *fixed])
            kinds.add(finding.kind)
    assert kinds == set(JUDGED)
