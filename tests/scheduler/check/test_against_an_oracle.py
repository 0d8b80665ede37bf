"""Random programs, in which the checker must find the very races that a brute-force oracle does."""

import asyncio
import random
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import npuloop as npu

from .oracle import Race, race_between, share_a_block
from .random_programs import FEATURES, GROUPS, SHAPE, Program

FIRST_LINE = 2
"""The number in a finding of the program's line 0, which follows its `async def`."""

# What the programs of each feature must show, or else they would not test it.
CASES = {
    "notifies": ["ordered by notify", "ordered by late notify", "race of merged records"],
    "pools": ["ordered by record_stream", "race of reuse", "safe reuse"],
    "graphs": ["ordered by fork", "race of fork", "race of replay", "race of a line with itself"],
    "collectives": [
        "ordered by collective",
        "ordered by send and recv",
        "race of collective",
        "race of send and recv",
    ],
}
MIXES = [(), *((feature,) for feature in FEATURES), FEATURES]


class Outcome(NamedTuple):
    races: dict[Race, npu.Finding]
    other_errors: set[str]
    values: list
    """Every value that the host saw."""
    addresses: dict[str, int]
    """Where the pools put their tensors."""


def run(program, seed=0, lines=None):
    """Run the program, or other `lines` in its setting."""
    scope = {"seen": [], "addresses": {}, "mix": lambda x, y: y.fill(x.sum() % 97)}
    scope.update(asyncio=asyncio, npu=npu)
    source = "async def steps():\n " + "\n ".join(lines or program.lines)
    exec(compile(source, "steps", "exec"), scope)

    async def main():
        devices = [npu.get_device(index) for index in range(program.devices)]
        start = np.arange(24).reshape(SHAPE)
        tensors = {f"{name}{dev.index}": dev.tensor(start) for dev in devices for name in "xy"}
        tensors["h"] = npu.pinned(start)
        scope.update(tensors, v=tensors["h"].numpy())
        scope.update({f"d{dev.index}": dev for dev in devices})
        scope.update({name: devices[at].stream(name) for name, at in program.streams.items()})
        scope.update({name: devices[at].event() for name, at in program.events.items()})
        scope.update({name: devices[at].notify() for name, at in program.notifies.items()})
        scope.update({f"group{n}": npu.group(devices) for n in range(GROUPS)})
        await scope["steps"]()
        for dev in devices:
            await dev
        return [*scope["seen"], *(tensor.numpy().tolist() for tensor in tensors.values())]

    # The base chip loads in half the time, and differs only in what its operators cost.
    sim = npu.Simulation("base/910B2", program.devices, seed, check="collect", trace=False)
    with sim:  # which spares the slow search for leaks
        values = sim.run(main)
    races, other_errors = {}, set()
    for finding in sim.findings:
        if finding.kind in ("race", "host-race"):
            at = sorted(int(site.split(":")[1]) - FIRST_LINE for site in finding.sites)
            races[Race(finding.kind, *at)] = finding
        elif finding.severity == "error":
            other_errors.add(finding.kind)
    return Outcome(races, other_errors, values, scope["addresses"])


def listing(program, seed):
    lines = [f"{number:3} {line}" for number, line in enumerate(program.lines)]
    return "\n".join([f"with Simulation(seed={seed}):", *lines])


def judged_run(program, seed):
    """Run the program, and compare its findings with the oracle's."""
    outcome = run(program, seed)
    races = program.oracle.races(outcome.addresses)
    assert not races - set(outcome.races), f"a race was missed {listing(program, seed)}"
    assert not set(outcome.races) - races, f"a race was invented {listing(program, seed)}"
    assert not outcome.other_errors, listing(program, seed)
    return outcome


def check_a_fix(program, outcome, chance):
    """Add the wait that one finding suggests, which must remove that race. Say if there was one."""
    fixable = [
        race
        for race, finding in outcome.races.items()
        if not program.features
        or (
            {*race[1:]} <= program.plain_lines
            and not re.search("reuses the pool|released", str(finding))
        )
    ]
    if not fixable:
        return False
    kind, first, second = race = chance.choice(fixable)
    advice = rf"before steps:{second + FIRST_LINE}, add (.*?)( \(or .*)?"
    fix = re.fullmatch(advice, outcome.races[race].fix)[1]
    fixed = [*program.lines[:second], fix, *program.lines[second:]]
    assert (kind, first, second + 1) not in run(program, lines=fixed).races, listing(program, 0)
    return True


def cases_in(program, addresses):
    """Which features decided a verdict: by ordering two accesses, or by making one that races."""
    oracle, cases = program.oracle, set()
    pairs = oracle.unordered_pairs(addresses)
    races = {race_between(*pair) for pair in pairs}
    for case in (case for feature in program.features for case in CASES[feature]):
        if case.startswith("ordered by "):
            weakened = oracle.unordered_pairs(addresses, without=case.removeprefix("ordered by "))
            if {race_between(*pair) for pair in weakened} != races:
                cases.add(case)
    for one, other in pairs:
        cases.update(f"race of {step.feature}" for step in (one, other) if step.feature)
        if one.line == other.line:
            cases.add("race of a line with itself")
        if any(
            a.tensor != b.tensor and share_a_block(a.tensor, b.tensor, addresses)
            for a in one.accesses
            for b in other.accesses
        ):
            cases.add("race of reuse")
    if len(set(addresses.values())) < len(addresses) and "race of reuse" not in cases:
        cases.add("safe reuse")
    return cases


@pytest.fixture
def sweep(monkeypatch):
    """Checks the programs of some seeds, and counts the programs that show each case."""

    def sweep(seeds, features):
        counts = Counter()
        for seed in seeds:
            first_pruning = 2 if seed % 2 else 64
            monkeypatch.setattr("npuloop.scheduler.check.history._FIRST_PRUNING", first_pruning)
            program = Program(seed, features)
            outcome = judged_run(program, 0)
            counts.update(cases_in(program, outcome.addresses))
            if outcome.races:
                judged_run(program, seed + 1)
                counts["racy"] += 1
                counts["fixed"] += check_a_fix(program, outcome, random.Random(seed))
                continue
            counts["clean"] += 1
            for other_seed in (seed + 1, seed + 2, seed + 3):
                other = judged_run(program, other_seed)
                # Under another timing, a pool may reuse another block, which can make a race.
                assert other.races or other.values == outcome.values, listing(program, other_seed)
        return counts

    return sweep


def test_no_race_is_missed_or_invented_and_every_fix_works(sweep):
    counts = sweep(range(50), ())
    assert min(counts["racy"], counts["clean"]) >= 10
    assert counts["fixed"] == counts["racy"]


@pytest.mark.parametrize("feature", FEATURES)
def test_the_same_holds_with(feature, sweep):
    counts = sweep(range(36), (feature,))
    rare = [case for case in ("racy", "clean", "fixed", *CASES[feature]) if counts[case] < 2]
    assert rare == [], counts


def test_the_same_holds_with_all_features_at_once(sweep):
    counts = sweep(range(16), FEATURES)
    assert min(counts["racy"], counts["clean"]) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(2))
@pytest.mark.parametrize("features", MIXES, ids=lambda features: "-".join(features) or "streams")
def test_many_more_programs(features, batch, sweep):
    counts = sweep(range(500 * batch, 500 * (batch + 1)), features)
    assert min(counts["racy"], counts["clean"]) >= 20
    assert all(counts[case] for feature in features for case in CASES[feature]), counts
