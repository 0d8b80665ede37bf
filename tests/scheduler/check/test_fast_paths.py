"""The checker's shortcuts change no finding of a random program."""

import contextlib
import random

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.scheduler.check import checker, coverage, index

ROWS, COLUMNS = 8, 8


def random_key(chance):
    row, column = chance.randrange(ROWS), chance.randrange(COLUMNS)
    rows, columns = slice(row, row + chance.randint(1, 4)), slice(column, column + 3)
    keys = [..., ..., row, row, row, rows, slice(row + 1), (..., columns), (rows, slice(2, 5))]
    return chance.choice([*keys, (slice(row % 2, None, 2), column)])


def play(dev, seed):
    """Few lines make all the accesses, as in a loop, so that later ones replace earlier ones."""
    chance = random.Random(seed)
    streams = [dev.stream() for _ in range(3)]
    fickleness, caution = chance.choice([0.05, 0.3]), chance.choice([0.5, 0.9, 1])
    indices = [dev.tensor(np.array(chance.sample(range(ROWS), 3))) for _ in range(3)]
    stream, graphs = streams[0], []

    def new():
        tensor = dev.empty((ROWS, COLUMNS), "float32", pool=chance.choice([None, *streams[:2]]))
        if chance.random() < 0.6:
            stream.fill(tensor, 0)
        return tensor

    def access():
        x, y = chance.sample(tensors, 2)
        key, us = random_key(chance), chance.choice([1, 30, 200])
        match chance.randrange(9):
            case 0 | 1:
                stream.task("write", us, writes=[x[key]])
            case 2:
                stream.task("write too", us, writes=[x[key]])
            case 3:
                stream.task("read", us, reads=[x[key]])
            case 4:
                stream.task("both", us, [x[key]], [y[random_key(chance)]])
            case 5:
                stream.memcpy(y[key], x[key])
            case 6:
                ops.gather(x, chance.choice(indices), 0, out=y[:3], stream=stream)
            case 7:
                with npu.allow("race"):
                    stream.task("allowed", us, writes=[x[key]])
            case 8:
                for row in range(chance.randrange(ROWS)):
                    stream.task("row", 1, writes=[x[row]])

    tensors = [new() for _ in range(3)]
    for _ in range(chance.choice([10, 30, 60])):
        if chance.random() < fickleness:
            earlier, stream = stream, chance.choice(streams)
            if earlier is not stream and chance.random() < caution:
                stream.wait(earlier)
        number = chance.randrange(len(tensors))
        with contextlib.suppress(npu.ArgumentError):
            match chance.randrange(30):
                case 0 | 1 | 2:
                    if chance.random() < 0.3:
                        tensors[number].record_stream(stream)
                    tensors[number] = None
                    tensors[number] = new()
                case 3:
                    tensors[number].free()
                    tensors[number] = new()
                case 4:
                    chance.choice(streams).synchronize()
                case 5:
                    tensors[number][random_key(chance)].numpy()
                case 6:
                    with stream.capture() as graph:
                        access()
                    graphs.append(graph)
                case 7 if graphs:
                    stream.replay(chance.choice(graphs))
                case _:
                    access()
    dev.synchronize()


def probe(dev, seed):
    """One line makes many accesses. Then each line of other streams races with at most a few."""
    chance = random.Random(seed)
    owner, other = dev.stream(), dev.stream()
    pool = chance.choice([None, owner])
    tensors = [dev.empty((ROWS, COLUMNS), "float32", pool=pool) for _ in range(2)]
    for tensor in tensors * chance.randrange(2):
        owner.fill(tensor, 0)
    kind = chance.randrange(3)

    def part():
        start = chance.randrange(ROWS)
        keys = start, slice(start, start + 3), (..., slice(start, start + 3))
        return chance.choice(tensors)[keys[kind]]

    for _ in range(chance.choice([3, 12, 30])):
        stream = other if chance.random() < 0.1 else owner
        stream.task("loop", 1, writes=[part()])
    for number in range(16):
        element = chance.choice(tensors)[chance.randrange(ROWS), chance.randrange(COLUMNS)]
        line = compile("other.task('probe', 50, writes=[element])", f"probe{number}.py", "eval")
        eval(line, {"other": other, "element": element})
    dev.synchronize()


def search_for_each_access(self, task, views, writes):
    for view in views:
        self._check_parts(task, view, writes)


@pytest.fixture
def compare(simulate, monkeypatch):
    def findings(program, seed, *settings):
        with monkeypatch.context() as patch:
            for setting in settings:
                patch.setattr(*setting)
            sim = simulate(lambda dev: program(dev, seed))
        return {(each.kind, frozenset(each.sites)) for each in sim.findings}

    def compare(program, seed):
        plain = findings(
            program,
            seed,
            (checker.Checker, "_check_views", search_for_each_access),
            (checker, "is_written", lambda view: False),
            (coverage, "_FEW", 0),
            (index, "_FEW_CELLS", 10**9),
            (index, "_CROWD", 10**9),
        )
        assert findings(program, seed) == plain, seed
        assert findings(program, seed, (index, "_FEW_CELLS", 0), (index, "_CROWD", 0)) == plain, (
            seed
        )
        return {kind for kind, _ in plain}

    return compare


def test_shortcuts_change_no_finding(compare):
    kinds = set().union(*(compare(play, seed) for seed in range(40)))
    assert kinds >= {"race", "host-race", "use-after-free", "uninitialized"}


def test_shortcuts_forget_no_byte(compare):
    assert sum("race" in compare(probe, seed) for seed in range(60)) > 30
