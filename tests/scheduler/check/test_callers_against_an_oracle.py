"""Random programs with several host tasks, threads and ranks, judged by a brute-force oracle."""

import asyncio
import contextlib
import math
import queue
import random
import re
import threading
import time
from collections import Counter
from concurrent import futures
from typing import NamedTuple

import anyio
import numpy as np
import pytest

import npuloop as npu

from .oracle import CallersOracle, Race
from .random_callers import (
    BARRIERS,
    CONDITIONS,
    FORKS,
    LOCKS,
    SETTINGS,
    SIGNALS,
    THREAD,
    CallersProgram,
)
from .random_programs import SHAPE

MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in (anyio, asyncio, futures, queue, threading, time)
}
POLL_S = 0.001

# What the programs of each setting must show, or else they would not test it.
CASES = {
    "tasks": ["clean", "race", "hidden-race"],
    "threads": ["clean", "race", "hidden-race"],
    "ranks": ["clean", "race"],
    "ranks with tasks": ["clean", "race", "hidden-race"],
}
USERS = {
    **{kind: {*signal.givers, signal.taker} for kind, signal in SIGNALS.items()},
    **{kind: {user} for kind, user in (LOCKS | CONDITIONS | BARRIERS).items()},
    **{kind: {*fork.parents, fork.child} for kind, fork in FORKS.items()},
}
"""The kinds of caller that take part in each kind of hand-over."""


class Outcome(NamedTuple):
    oracle: CallersOracle
    findings: dict[Race, npu.Finding]


def line_of(site):
    return int(site.rpartition(":")[2]) - 1


def helpers(program, oracle):
    """The variables and functions that the program's source expects."""
    flags, got = set(), {}

    async def poll(flag):
        while flag not in flags:
            await asyncio.sleep(POLL_S)

    def poll_in_thread(flag):
        while flag not in flags:
            time.sleep(POLL_S)

    return {
        "flags": flags,
        "got": got,
        "poll": poll,
        "poll_in_thread": poll_in_thread,
        "before": lambda line: program.lines[line].before(oracle, line),
        "after": lambda line: program.lines[line].after(oracle, line, got),
    }


def run(program, seed, additions=None):
    """Run the program, which builds its oracle as it goes."""
    oracle = CallersOracle({caller.name: caller.rank for caller in program.callers})
    start = np.arange(24.0, dtype=np.float32).reshape(SHAPE)
    scope = MODULES | helpers(program, oracle) | {"npu": npu, "start": start}
    exec(compile(program.source(additions), "steps", "exec"), scope)

    def make_objects(rank):
        for name, (code, its_rank) in program.objects.items():
            if its_rank == rank:
                scope[name] = eval(code, scope)

    async def main(rank):
        scope["loop"] = asyncio.get_running_loop()
        make_objects(rank)
        await scope[f"main{rank}"]()

    sim = npu.Simulation(
        "base/910B2", program.ranks, seed, check="collect", trace=bool(seed % 2), patch_time=True
    )
    with sim, contextlib.ExitStack() as stack:
        scope["memory_stream"] = lambda: [
            stack.enter_context(end) for end in anyio.create_memory_object_stream(math.inf)
        ]
        devices = [npu.get_device(index) for index in range(program.ranks)]
        scope.update({f"d{dev.index}": dev for dev in devices})
        scope.update({name: devices[at].stream(name) for name, at in program.streams.items()})
        scope.update({name: devices[at].tensor(start) for name, at in program.tensors.items()})
        scope["h"] = npu.pinned(start)
        scope["v"] = scope["h"].numpy()
        make_objects(None)
        if program.ranks > 1:
            sim.run_ranks(main)
        else:
            sim.run(main, 0)
        for dev in devices:
            dev.synchronize()
    findings = {}
    for finding in sim.findings:
        lines = [line_of(site) for site in finding.sites]
        if finding.kind == "hidden-race":
            findings[Race(finding.kind, lines[0], lines[2])] = finding
        elif finding.severity == "error":
            findings[Race(finding.kind, min(lines), max(lines))] = finding
    return Outcome(oracle, findings)


def listing(program, seed):
    lines = [f"{number:3} {line.code}" for number, line in enumerate(program.lines)]
    objects = [f"{name} = {code}" for name, (code, _) in program.objects.items()]
    return "\n".join([f"with Simulation(seed={seed}):", *objects, *lines])


def judged_run(program, seed):
    """Run the program, and compare its findings with the oracle's."""
    oracle, findings = outcome = run(program, seed)
    expected = oracle.verdicts()
    assert not set(findings) - expected, f"a finding was invented {listing(program, seed)}"
    assert not expected - set(findings), f"a finding was missed {listing(program, seed)}"
    for race in hidden_races(outcome):
        bystander = line_of(findings[race].sites[1])
        assert bystander in oracle.bystanders(race), f"{race} {listing(program, seed)}"
    return outcome


def hidden_races(outcome):
    return [race for race in outcome.findings if race.kind == "hidden-race"]


def check_a_fix(program, seed, outcome):
    """Add the wait that one hidden race suggests, which must remove it."""
    if not (races := hidden_races(outcome)):
        return
    race = random.Random(seed).choice(races)
    advice = rf"before steps:{race.second_line + 1}, add (.*?)( \(or (.*)\))?"
    fix, _, blocking_fix = re.fullmatch(advice, outcome.findings[race].fix).groups()
    line = program.lines[race.second_line]
    caller = next(each for each in program.callers if any(line is own for own in each.lines))
    if not caller.is_async:
        fix = blocking_fix or fix
    fixed = run(program, seed, {race.second_line: fix})
    assert race not in fixed.findings, f"{fix} left {race} {listing(program, seed)}"


def check(program, seed):
    """Judge one run and one of its fixes, and give the cases that the run showed."""
    run_seed = seed if seed % 3 else 0
    oracle, findings = outcome = judged_run(program, run_seed)
    check_a_fix(program, run_seed, outcome)
    # A hand-over is exercised only if the findings would be different without its order.
    exercised = {each for each in oracle.handovers() if oracle.verdicts(each) != set(findings)}
    return exercised | ({race.kind for race in findings} or {"clean"})


def sweep(seeds, setting):
    """Check the programs of some seeds, and count the programs that show each case."""
    return Counter(case for seed in seeds for case in check(CallersProgram(seed, setting), seed))


def exercise(kind, setting, cases):
    """Check programs that favour one kind of hand-over, until they have shown all the cases."""
    for seed in range(400):
        if kind in (program := CallersProgram(seed, setting, kind)).kinds:
            cases = cases - check(program, seed)
        if not cases:
            return
    pytest.fail(f"no program showed {cases}")


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_finding_is_missed_or_invented_and_every_fix_works(setting):
    counts = sweep(range(14), setting)
    assert all(counts[case] for case in CASES[setting]), counts


@pytest.mark.parametrize("kind", USERS)
def test_each_hand_over_decides_a_verdict_with_and_without_suspending(kind):
    cases = {(kind, True), (kind, False)}
    if kind in FORKS:
        cases.add((f"start for {kind}", False))
    exercise(kind, "threads" if THREAD in USERS[kind] else "tasks", cases)


@pytest.mark.parametrize("kind", ["notify", "collective", "queue.Queue", "threading.Lock"])
def test_each_order_between_ranks_decides_a_verdict(kind):
    exercise(kind, "ranks", {(kind, False)})


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(2))
@pytest.mark.parametrize("setting", SETTINGS)
def test_many_more_programs(setting, batch):
    counts = sweep(range(400 * batch, 400 * (batch + 1)), setting)
    assert all(counts[case] for case in (*CASES[setting], "host-race")), counts
