"""Random programs, judged by brute force: reachability in a graph, and sets of elements."""

import asyncio
import itertools
import random
import re

import numpy as np
import pytest

import npuloop as npu

SHAPE, STREAMS, EVENTS = (4, 6), 3, 2
VIEWS = [
    "[...]", "[0]", "[1]", "[3]", "[:2]", "[2:]", "[:, 0]", "[:, 5]", "[:, ::2]", "[:, 1::2]",
    "[::-2, 1:4]", "[1:3, ::3]", "[2, 2:3]", ".T[1:3]", ".reshape(-1)[5:19:4]",
    ".reshape(3, 8)[:, 2]",
]  # fmt: skip


def elements(tensor, view):
    numbers = eval(f"numbers{view}", {"numbers": np.arange(24).reshape(SHAPE)})
    return {(tensor, number) for number in np.ravel(numbers)}


def random_program(seed):
    """Steps of (code, actor, what it does to order, elements read, elements written)."""
    chance = random.Random(seed)
    cautious, fickle, steps = chance.random(), chance.choice([0.3, 1]), []
    for _ in range(chance.choice([3, 4, 6, 10, 16])):
        if not steps or chance.random() < fickle:  # a stream that keeps at it comes to own memory
            s, other = (f"s{n}" for n in chance.sample(range(STREAMS), 2))
        event = f"e{chance.randrange(EVENTS)}"
        view, second, us = *chance.choices(VIEWS, k=2), chance.choice([1, 30, 900])
        x, y, h, x2 = (*(elements(name, view) for name in "xyh"), elements("x", second))
        accesses = [
            (f"{s}.task('t', {us}, [x{second}], [y{view}], mix)", s, None, x2, y),
            (f"{s}.task('t', {us}, [y{view}], [x{second}], mix)", s, None, y, x2),
            (f"{s}.fill(x{view}, {len(steps)})", s, None, set(), x),
            (f"{s}.memcpy(x{view}, h{view})", s, None, h, x),
            (f"{s}.memcpy(h{view}, y{view})", s, None, y, h),
            (f"seen.append(v{view}.tolist())", "host", None, h, set()),
            (f"v{view}.fill({len(steps)})", "host", None, set(), h),
            (f"seen.append(y{view}.numpy().tolist())", "host", None, y, set()),
        ]
        orderings = [
            (f"{s}.record({event})", s, ("record", event)),
            (f"{s}.wait({event})", s, ("after", event)),
            (f"{s}.wait({other})", s, ("after", other)),
            (f"await {other}", "host", ("after", other)),
            (f"{event}.synchronize()", "host", ("after", event)),
            ("await asyncio.sleep(1)", "host", None),
        ]
        steps.append(chance.choice(accesses))
        while chance.random() < 0.85 * cautious:
            steps.append((*chance.choice(orderings), set(), set()))
    return steps


def races(steps):
    before, latest = [], {}
    for number, (_, actor, order, _, _) in enumerate(steps):
        sources = {actor, "host"} | ({order[1]} if order and order[0] == "after" else set())
        parents = [latest[source] for source in sources if source in latest]
        before.append(set(parents).union(*(before[parent] for parent in parents)))
        latest[actor] = number
        if order and order[0] == "record":
            latest[order[1]] = number
    reads, writes = [step[3] for step in steps], [step[4] for step in steps]
    return {
        (i, j)
        for i, j in itertools.combinations(range(len(steps)), 2)
        if i not in before[j] and (writes[i] & (reads[j] | writes[j]) or reads[i] & writes[j])
    }


def run(code, seed=0):
    """The findings by pair of steps, and every value that the host saw."""
    scope = {"seen": [], "mix": lambda x, y: y.fill(x.sum() % 97)}
    exec(compile("async def steps():\n " + "\n ".join(code), "steps", "exec"), scope)

    async def main():
        dev = npu.get_device()
        scope.update({f"s{n}": dev.stream(f"s{n}") for n in range(STREAMS)})
        scope.update({f"e{n}": dev.event() for n in range(EVENTS)})
        x, y, h = (
            make(np.arange(24).reshape(SHAPE)) for make in (dev.tensor, dev.tensor, npu.pinned)
        )
        scope.update(x=x, y=y, h=h, v=h.numpy(), asyncio=asyncio)
        await scope["steps"]()
        await dev
        return scope["seen"], [tensor.numpy().tolist() for tensor in (x, y, h)], scope

    sim = npu.Simulation(seed=seed, check="collect", trace=False)
    *values, _ = sim.run(main)
    found = [finding for finding in sim.findings if finding.severity == "error"]
    return {tuple(int(site.split(":")[1]) - 2 for site in f.sites): f for f in found}, values


@pytest.mark.parametrize("batch", range(6))
def test_no_race_is_missed_or_invented_and_every_fix_works(batch, monkeypatch):
    monkeypatch.setattr("npuloop.scheduler.check.history._FIRST_PRUNING", 2 if batch % 2 else 64)
    racy = clean = 0
    for seed in range(100 * batch, 100 * (batch + 1)):
        steps = random_program(seed)
        code = [step[0] for step in steps]
        found, values = run(code)
        assert set(found) == races(steps), "\n".join(code)
        assert set(run(code, seed + 1)[0]) == set(found)
        if found:
            racy += 1
            (first, second), finding = random.Random(seed).choice(list(found.items()))
            fix = re.fullmatch(rf"before steps:{second + 2}, add (.*?)( \(or .*)?", finding.fix)[1]
            assert (first, second + 1) not in run([*code[:second], fix, *code[second:]])[0]
        else:
            clean += 1
            assert [run(code, other)[1] for other in (1, 2, 3)] == [values] * 3
    assert min(racy, clean) >= 10
