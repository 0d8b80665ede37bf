import itertools
import random

import numpy as np
import pytest

from npuloop.device.footprint import Footprint
from npuloop.scheduler.check.coverage import Coverage
from npuloop.scheduler.check.index import Access, Index
from npuloop.scheduler.core.vector_clock import Actor

PITCHES = (12, 24, 60, 96, 480, 2400, 9600, 48_000, 192_000, 960_000)
ACTOR = Actor(1, "stream", "s", 0)


def access(footprint, site):
    return Access(footprint, True, ACTOR, site, "", site, 0, frozenset())


def random_footprint(chance):
    shape, strides, stride = [], [], chance.choice([1, 1, 2, 5])
    for _ in range(chance.randint(1, 3)):
        shape.append(chance.randint(1, 4))
        strides.append(stride)
        stride = chance.choice([s for s in PITCHES if s >= stride * shape[-1]][:3])
    start = chance.randrange(3000)
    cells = itertools.product(*map(range, shape))
    covered = {start + int(np.dot(cell, strides)) for cell in cells}
    return Footprint.of(start, tuple(shape), tuple(strides), 1), covered


@pytest.mark.parametrize("seed", range(4))
def test_a_full_index_and_coverage_agree_with_sets_of_bytes(seed):
    chance, index, coverage, filed, written = (
        random.Random(seed),
        Index(),
        Coverage(10**6),
        [],
        set(),
    )
    for number in range(700):
        footprint, covered = random_footprint(chance)
        expected = [site for site, other in enumerate(filed) if other & covered]
        assert sorted(found.site for found in index.overlapping(footprint)) == expected
        runs = zip(*coverage.missing(footprint) or ((), ()), strict=True)
        assert {byte for run in runs for byte in range(*run)} == covered - written
        index.add(access(footprint, number))
        coverage.add(footprint)
        filed.append(covered)
        written |= covered


@pytest.mark.parametrize(
    "view",
    [
        lambda n: Footprint.of(n * 40 + 4, (9,), (4,), 4),
        lambda n: Footprint.of(n * 4, (50,), (8000,), 4),
        lambda n: Footprint.of(n * 800, (100,), (8,), 4),
        lambda n: Footprint.of(0, (n + 1,), (4,), 4),
    ],
    ids=["rows", "columns", "strided rows", "a growing prefix"],
)
def test_a_search_does_not_grow_with_the_history(view, monkeypatch):
    index, tested, overlaps = Index(), [], Footprint.overlaps
    for number in range(2000):
        index.add(access(view(number), 0))
    monkeypatch.setattr(Footprint, "overlaps", lambda a, b: tested.append(b) or overlaps(a, b))
    assert index.overlapping(view(1000))
    assert len(tested) < 20


def moving_view(chance, step):
    """Return rows of a tensor of [400, 2, 4] bytes, as loops take them, and the bytes."""
    first, end = chance.choice(
        [(0, step + 1), (step // 2, 400), (step // 2, step + 1), (step, step + 1)]
    )
    column = chance.choice([None, 0, 1])
    offsets = np.arange(3200).reshape(400, 2, 4)[
        first:end, slice(None) if column is None else column
    ]
    strides = tuple(stride // 8 for stride in offsets.strides)
    return Footprint.of(int(offsets.min()), offsets.shape, strides, 1), set(
        offsets.ravel().tolist()
    )


@pytest.mark.parametrize("seed", range(3))
def test_cut_accesses_and_remembered_searches_lose_no_race_and_invent_none(seed):
    chance, index, filed, found = random.Random(seed), Index(), {}, set()
    actors = [Actor(number, "stream", "s", 0) for number in (1, 2, 3)]
    for id in range(1, 400):
        footprint, covered = moving_view(chance, id)
        actor, site = chance.choice(actors), chance.randrange(30)
        new = Access(footprint, True, actor, id, "", site, 0, frozenset())
        known = dict.fromkeys((1, 2), id - 20)
        racing = {
            other.id: (actor.index, site, other.actor.index, other.site)
            for other, bytes in filed.values()
            if bytes & covered
            and other.actor is not actor
            and other.id > known.get(other.actor.index, 0)
        }
        found |= {racing[other.id] for other in index.unordered(new, known)}
        assert set(racing.values()) <= found
        index.add(new)
        filed[id] = new, covered


def test_what_one_footprint_leaves_of_another():
    chance, splits = random.Random(0), 0
    for _ in range(500):
        (one, bytes), (other, taken) = (moving_view(chance, chance.randrange(9)) for _ in range(2))
        if (parts := one.without(other)) is not None:
            runs = (run for part in parts for run in zip(*part.intervals(), strict=True))
            assert {byte for run in runs for byte in range(*run)} == bytes - taken
            splits += 1
    assert splits > 100
