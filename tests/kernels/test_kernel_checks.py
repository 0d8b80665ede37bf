"""Faults beside their fixes. Those from public reports name them."""

import random

import numpy as np
import pytest

import npuloop as npu
from npuloop.kernels import kernel, library
from npuloop.kernels.tile.checks import Checks

pair = pytest.mark.parametrize("fixed", [False, True], ids=["fault", "fix"])


def reports(function, blocks=1, unit="vector", shape=(4, 256), dtype="f4"):
    with npu.Simulation(check="collect") as sim:
        kernel(unit=unit)(function)[blocks](npu.get_device().tensor(np.ones(shape, dtype)))
    return [" ".join(str(finding).split()) for finding in sim.findings]


def expect(found, fixed, *words):
    assert len(found) == (not fixed)
    assert all(word in report for report in found for word in words), found


@pair
def test_a_load_overwrites_a_slot_that_is_still_being_read(fixed):
    """hw-native-sys/PTOAS#564"""

    def body(core, x):
        slots, l0 = core.local("l1", (2, 256), "f4"), core.local("l0a", (4, 256), "f4")
        for slot in range(2 * fixed):
            core.set_flag("mte1", "mte2", slot)
        for tile in range(4):
            if fixed:
                core.wait_flag("mte1", "mte2", tile % 2)
            elif tile > 1:
                core.barrier("mte2")
            core.copy(slots[tile % 2], x[tile])
            core.set_flag("mte2", "mte1", 0)
            core.wait_flag("mte2", "mte1", 0)
            core.copy(l0[tile], slots[tile % 2])
            if fixed:
                core.set_flag("mte1", "mte2", tile % 2)
        for slot in range(2 * fixed):
            core.wait_flag("mte1", "mte2", slot)

    expect(reports(body, unit="cube"), fixed, "pipe-race: slots[0:1", 'set_flag("mte1", "mte2"')


@pair
def test_the_first_iteration_waits_for_a_flag_that_nobody_primed(fixed):
    """hw-native-sys/PTOAS#428"""

    def body(core, x):
        if fixed:
            core.set_flag("m", "mte1", 3)
        core.wait_flag("m", "mte1", 3)
        core.set_flag("mte1", "m", 0)
        core.wait_flag("mte1", "m", 0)
        core.set_flag("m", "mte1", 3)
        core.wait_flag("m", "mte1", 3)

    expect(
        reports(body, unit="cube"), fixed, "flag: deadlock", "mte1 waits for flag ('m', 'mte1', 3)"
    )


@pytest.mark.parametrize(
    ("blocks", "count", "words"),
    [
        (24, 48, "expects 48 blocks, and this launch has 24"),
        (50, None, "of which 2 have no core"),
        (48, 48, None),
    ],
)
def test_a_barrier_that_not_all_can_reach(blocks, count, words):
    """hw-native-sys/pypto#1935"""

    async def body(core, x):
        await core.sync_all(count)

    expect(reports(body, blocks), not words, words)


@pytest.mark.parametrize("stride", [1, 8, 16])
def test_cores_write_different_elements_of_one_line(stride):
    """hw-native-sys/PTOAS#915"""
    found = reports(lambda core, x: core.set(x[0], core.index * stride, 7), 16)
    expect(found, stride == 16, "core-race", "same 64-byte line")


@pair
def test_narrow_rows_are_copied_at_a_32_byte_pitch(fixed):
    """tile-ai/tilelang-ascend#1795"""

    def body(core, x):
        core.fill(column := core.local("ub", (4, 8 if fixed else 1), "f4"), 1)
        core.barrier()
        core.copy(x[:, 0], column[:, 0])

    expect(reports(body), fixed, "misaligned: UB row pitch is 4 bytes", "multiple of 32")


@pair
def test_a_tile_does_not_fit_in_ub(fixed):
    """sgl-project/sgl-kernel-npu#477"""
    found = reports(lambda core, x: core.queue("vec_in", (96 if fixed else 128) * 256, "f4", 2))
    expect(found, fixed, "UB needs 256 KiB of 192 KiB", "at most 96 KiB")


@pair
def test_a_rounded_up_tail_overwrites_the_next_cores_output(fixed):
    def body(core, x):
        core.fill(tile := core.local("ub", 16, "f2"), core.index)
        core.barrier()
        part = x[11 * core.index :][:11]
        core.copy(part, tile[:11]) if fixed else core.data_copy(part, tile, 16)

    expect(reports(body, 2, shape=32, dtype="f2"), fixed, "core-race: tensor[11:16]")


@pair
def test_a_leftover_flag(fixed):
    def body(core, x):
        core.set_flag("v", "mte3", 0)
        if fixed:
            core.wait_flag("v", "mte3", 0)

    expect(reports(body), fixed, "still set when the kernel ends")


def twice(call):
    return lambda core, x: [call(core, x, t) for t in [core.local("ub", 256, "f4")] * 2]


def stale_queue(core, x):
    queue = core.queue("vec_in", 8, "f4", 1)
    queue.free(tile := queue.alloc())
    queue.enque(tile)


FAULTS = {
    'add core.barrier("mte2")': twice(lambda core, x, t: core.copy(t, x[0])),
    "uninitialized: vector block 0 reads": lambda core, x: core.copy(
        x[0], core.local("ub", 256, "f4")
    ),
    "of 7 elements, only 0": lambda core, x: core.data_copy(core.local("ub", 8, "f4"), x, 7),
    "out-of-bounds: vector block 0: data_copy": lambda core, x: core.data_copy(
        core.local("ub", 8, "f4"), x, 16
    ),
    "out-of-bounds: <Tensor": lambda core, x: core.get(x, (4, 0)),
    "slice at multiples of 8": lambda core, x: core.fill(core.local("ub", 16, "f4")[3:], 0),
    "deque finds the queue empty": lambda core, x: core.queue("vec_in", 8, "f4").deque(),
    "no free buffer": lambda core, x: [q.alloc() for q in [core.queue("vec_in", 8, "f4", 1)] * 2],
    "has not handed out": stale_queue,
}


@pytest.mark.parametrize("words", FAULTS)
def test_other_faults(words):
    expect(reports(FAULTS[words]), False, words)


def test_a_wait_may_be_issued_before_its_set():
    def body(core, x):
        tile = core.local("ub", 256, "f4")
        core.wait_flag("mte2", "v", 0)
        core.add(tile, tile, 1)
        core.copy(tile, x[0])
        core.set_flag("mte2", "v", 0)
        assert core.get(tile, 5) == 2

    assert reports(body) == []


def test_a_fault_with_checks_off_fails_the_task():
    with pytest.raises(npu.TaskError, match="UB needs 1 MiB"), npu.Simulation(check="off"):
        kernel(lambda core: core.local("ub", 2**20, "i1"))[1]()


@pytest.mark.parametrize("other", [np.s_[512:], np.s_[511:]])
def test_streams_see_what_a_kernel_really_touched(other):
    @kernel
    def first_half(core, x):
        library.add.function(core, x[:512], x[:512], x[:512], 64)

    with npu.Simulation(check="collect") as sim:
        dev = npu.get_device()
        x = dev.tensor(np.ones(1024, "f4"))
        first_half[4](x, stream=dev.stream())
        dev.stream().fill(x[other], 0)
    assert [str(found)[:16] for found in sim.findings] == ["race: x[511:512]"] * (
        other.start == 511
    )


async def barriers_of_two_sizes(core, x):
    if core.index >= 2:
        await core.sync_all(2)
    await core.sync_all()


def in_place_by_another_route(core, x):
    core.fill(a := core.local("ub", (2, 64), "f4"), 1)
    core.add(a[0:1], a[0][None], 1)
    core.reduce_max(a[1, :1], a[0, :0])
    core.data_copy(a[1], a[0], 64)


def a_scalar_beside_a_held_pipe(core, x):
    core.copy(a := core.local("ub", 256, "f4"), x[0])
    core.wait_flag("s", "mte2", 1)
    core.get(a, 0)
    core.set_flag("s", "mte2", 1)


@pytest.mark.parametrize(
    "body", [barriers_of_two_sizes, in_place_by_another_route, a_scalar_beside_a_held_pipe]
)
def test_unusual_but_correct_kernels_are_silent(body):
    assert reports(body, 4) == []


@pytest.mark.parametrize(
    ("shape", "dtype", "fits"), [((2048, 8), "f4", True), ((4096, 16), "i1", False)]
)
def test_a_fractal_is_32_bytes_wide(shape, dtype, fits):
    expect(reports(lambda core, x: core.local("l0a", shape, dtype), unit="cube"), fits, "128 KiB")


@kernel
def store(core, x, atomics):
    core.fill(tile := core.local("ub", 8, "f4"), 1)
    core.barrier()
    core.copy(x, tile, atomic=atomics[core.index])


@pytest.mark.parametrize("second", ["add", "max", None])
@pytest.mark.parametrize("kind", ["race", "core-race"])
def test_only_atomic_stores_of_one_kind_need_no_order(kind, second):
    with npu.Simulation(check="collect") as sim:
        dev = npu.get_device()
        x = dev.tensor(np.zeros(8, "f4"))
        for atomics in [["add"], [second]] if kind == "race" else [["add", second]]:
            store[len(atomics)](x, atomics, stream=dev.stream())
    assert [finding.kind for finding in sim.findings] == [kind] * (second != "add")


@pytest.mark.parametrize("scalar_block", [0, 1])
def test_a_scalar_store_shares_a_line_with_another_cores_copy(scalar_block):
    def body(core, x):
        if core.index == scalar_block:
            core.set(x, (0, 0), 1)
        else:
            store.function(core, x[0, 8:16], [None, None])

    expect(reports(body, 2), False, "same 64-byte line")


def test_the_fix_follows_the_order_of_issue_not_of_running():
    def body(core, x):
        core.fill(a := core.local("ub", 256, "f4"), 1)
        core.barrier()
        core.wait_flag("mte2", "v", 0)
        core.fill(a, 5)
        core.copy(x[0], a)
        core.set_flag("mte2", "v", 0)

    expect(reports(body), False, 'set_flag("v", "mte3", id)')


def random_kernel(core, x, seed):
    """Mostly ordered, so that long runs of accesses need no search before one does."""
    choose = random.Random(seed).choice
    a, b = core.local("ub", 256, "f4"), core.local("ub", 256, "f4")
    for _ in range(40):
        local, row = choose([a, b]), x[choose([core.index] * 9 + [3]) % 4]
        part = choose([slice(256), slice(256), slice(128), slice(128, 256), slice(0)])
        match choose(["load", "load", "store", "add", "fill", "get"]):
            case "load":
                core.copy(local[part], row[part])
            case "store":
                core.copy(row[part], local[part], atomic=choose([None, None, "add"]))
            case "add":
                core.add(local[part], a[part], b[part])
            case "fill":
                core.fill(local[part], 1)
            case "get":
                core.get(local, 200)
        if choose(range(8)):
            core.barrier()
        elif choose(range(2)):
            core.barrier(choose(["mte2", "mte3", "v"]))


def test_accesses_on_the_fast_path_give_the_same_reports_as_a_search(monkeypatch):
    def all_reports():
        bodies = (lambda core, x, seed=seed: random_kernel(core, x, seed) for seed in range(120))
        return [sorted(reports(body, blocks=2)) for body in bodies]

    quick = all_reports()
    monkeypatch.setattr(Checks, "_record_if_safe", lambda *_: False)
    assert quick == all_reports()
    assert sum(any("pipe-race" in report for report in found) for found in quick) > 40


def test_a_fault_in_a_repeated_instruction_is_found_on_each_line():
    def body(core, x):
        a = core.local("ub", 64, "f4")
        core.fill(a, 0)
        core.exp(a[1:9], a[1:9])
        core.exp(a[1:9], a[1:9])

    assert sum("misaligned" in report for report in reports(body)) == 2
