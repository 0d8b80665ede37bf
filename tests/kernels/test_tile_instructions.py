"""Views by bits and by strides of 0, gathers, sorts, integers, and the cube's bias and scales."""

import heapq
import operator
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop.kernels import kernel, library

RANDOM = np.random.default_rng(0)
INT4 = ml_dtypes.int4
pair = pytest.mark.parametrize("fixed", [False, True], ids=["fault", "fix"])


def run(body, *arrays, unit="vector", memories=(), chip="910B2", values=True):
    """Load the arrays, call `body(core, *tiles)`, and store the tile that it returns.

    Returns that tile's values, the findings as text, and the kernel's profile.
    """
    results = []

    def whole(core, room, *tensors):
        tiles = []
        for tensor, memory in zip(tensors, memories or ["ub"] * len(tensors), strict=True):
            tiles.append(core.local(memory, tensor.shape, tensor.dtype))
            core.copy(tiles[-1], tensor)
        core.barrier()
        if (tile := body(core, *tiles)) is not None:
            core.barrier()
            out = core.reinterpret(room, tile.dtype)[: tile.size].reshape(tile.shape)
            core.copy(out, tile)
            results.append((tile.dtype, tile.size, tile.shape))

    with npu.Simulation(chip, check="collect", values=values) as sim:
        dev = npu.get_device()
        room = dev.tensor(np.zeros(2**15, "u1"))
        launch = kernel(unit=unit)(whole)[1](room, *map(dev.tensor, arrays))
        dev.synchronize()
        result = None
        for dtype, size, shape in results:
            result = room[: size * dtype.itemsize].numpy().view(dtype).reshape(shape)
    return result, [" ".join(str(each).split()) for each in sim.findings], launch.profile


def computed(body, *arrays, **options):
    result, findings, _ = run(body, *arrays, **options)
    assert findings == []
    return result


def expect(body, fixed, words, *arrays, **options):
    findings = run(body, *arrays, **options)[1]
    assert len(findings) == (not fixed) and all(words in each for each in findings), findings


def into(shape, dtype, call):
    """A body that gives `call` a new tile in UB before the loaded ones, and returns that tile."""

    def body(core, *tiles):
        call(core, out := core.local("ub", shape, dtype), *tiles)
        return out

    return body


def filled(core, shape, dtype="f4", value=1):
    core.fill(tile := core.local("ub", shape, dtype), value)
    return tile


def vector_cycles(body, *arrays):
    """Beyond the 25 with which an instruction starts."""
    return run(body, *arrays)[2].pipe_ns["v"] * 1.8 - 25


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


# Reinterpreting


@pytest.mark.parametrize("dtype", ["i4", "f4", "u2", "i1", "u8"])
def test_reinterpret_views_the_same_bytes(dtype):
    x = RANDOM.standard_normal((3, 16), "f4")
    same(computed(lambda core, t: core.reinterpret(t, dtype), x), x.view(dtype))
    same(computed(lambda core, t: core.reinterpret(t[1:, 8:], dtype), x), x[1:, 8:].view(dtype))


def test_clearing_the_sign_bit_gives_the_absolute_value():
    def body(core, t):
        bits = core.reinterpret(t, "i2")
        core.bitwise_and(bits, bits, 0x7FFF)
        return t

    same(computed(body, x := RANDOM.standard_normal(32).astype("f2")), abs(x))


@pair
@pytest.mark.parametrize(("dtype", "per_float"), [("i2", 2), ("i1", 4), (INT4, 8)])
def test_a_reinterpreted_read_is_judged_by_bytes(fixed, dtype, per_float):
    def body(core):
        core.fill((tile := core.local("ub", 16, "f4"))[:8], 1)
        part = core.reinterpret(tile, dtype)[: 8 * per_float + 2 * (not fixed)]
        core.copy(core.local("ub", part.shape, dtype), part)

    expect(body, fixed, "uninitialized: vector block 0 reads ub[8:9] (bytes 32-")


@pair
@pytest.mark.parametrize(("dtype", "per_float"), [("i1", 4), (INT4, 8)])
def test_a_reinterpreted_write_races_by_bytes(fixed, dtype, per_float):
    @kernel
    def body(core, x):
        tile = core.local("ub", 16, "f4")
        core.fill(tile[8:], 1)
        size = 8 * per_float + 2 * (not fixed)
        core.copy(core.reinterpret(tile, dtype)[:size], core.reinterpret(x, dtype)[:size])

    with npu.Simulation(check="collect") as sim:
        body[1](npu.get_device().tensor(np.ones(16, "f4")))
    assert [str(each)[:20] for each in sim.findings] == ["pipe-race: tile[8:9]"] * (not fixed)


@pytest.mark.parametrize(("count", "finding"), [(32, []), (48, ["out-of-bounds"])])
def test_a_raw_copy_ends_where_the_bytes_do(count, finding):
    def body(core, t):
        core.data_copy(core.reinterpret(core.local("ub", 16, "f4"), "f2"), t, count)

    assert [each.split(":")[0] for each in run(body, np.ones(64, "f2"))[1]] == finding


@pair
def test_a_cast_in_place_must_not_overtake_its_source(fixed):
    def body(core, t):
        halves = core.reinterpret(t, "f2")
        core.cast(halves[:128], t)
        core.copy(halves[128:], halves[:128])
        core.cast(t, halves[128:] if fixed else halves[:128])
        return t

    expect(body, fixed, "partly over its source", x := np.arange(128, dtype="f4"))
    same(run(body, x)[0], x)


# Strides of 0


def subtract_row(core, out, t, row):
    core.sub(out, t, row.broadcast_to(t.shape))


def test_a_row_repeats_down_a_matrix():
    x, row = RANDOM.standard_normal((5, 24), "f4"), RANDOM.standard_normal(24, "f4")
    same(computed(into(x.shape, "f4", subtract_row), x, row), x - row)
    same(computed(lambda core, t: t.broadcast_to((3, 24)), row), np.tile(row, (3, 1)))


def test_a_block_repeats_along_a_row_at_the_full_rate():
    def body(core, t, blocks):
        core.mul(t, t, blocks.broadcast_to(t.shape))
        return t

    x, blocks = RANDOM.standard_normal((32, 16, 8), "f4"), RANDOM.standard_normal((32, 1, 8), "f4")
    same(computed(body, x, blocks), x * blocks)
    assert vector_cycles(body, x, blocks) == pytest.approx(2 * 64, abs=1)  # with a bank conflict


@pair
def test_rows_beside_a_repeated_row_start_on_blocks(fixed):
    def body(core):
        t = filled(core, (4, 8 if fixed else 5))[:, :5]
        core.abs(t, filled(core, 5).broadcast_to(t.shape))

    expect(body, fixed, "misaligned: vector block 0: abs needs rows on 32 bytes")


@pair
def test_a_repeated_row_must_not_be_overwritten(fixed):
    def body(core):
        t = filled(core, (4, 8))
        subtract_row(core, t[fixed:], t[fixed:], t[0])

    expect(body, fixed, "partly over its source")


# Bitwise instructions and arange


@pytest.mark.parametrize(("chip", "dtype"), [("910B2", "i2"), ("910B2", "u2"), ("950PR", "i8")])
@pytest.mark.parametrize("name", ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"])
def test_bitwise(name, chip, dtype):
    arrays = RANDOM.integers(-(2**40), 2**40, (1 if name == "bitwise_not" else 2, 40)).astype(dtype)
    body = into(40, dtype, lambda core, *tiles: getattr(core, name)(*tiles))
    same(computed(body, *arrays, chip=chip), getattr(np, name)(*arrays))


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "expected"),
    [
        ("shift_left", "u2", 1, [0x5554, 0xAAAA]),
        ("shift_left", "i2", 1, [0xD554, 0x2AAA]),
        ("shift_left", "u2", 16, [0, 0]),
        ("shift_right", "u2", 1, [0x5555, 0x2AAA]),
        ("shift_right", "i2", 3, [0xF555, 0x0AAA]),
        ("shift_right", "i2", 16, [0xFFFF, 0]),
        ("shift_right", "u4", 16, [0x5555, 0]),
    ],
)
def test_shifts(name, dtype, bits, expected):
    x = np.uint16([0xAAAA, 0x5555]).view(dtype)
    body = into(x.shape, dtype, lambda core, out, t: getattr(core, name)(out, t, bits))
    assert computed(body, x).view("u2").tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "numbers"), [("i4", ()), ("f2", (-3,)), ("f4", (0.5, 0.25)), ("i2", (32760, 2))]
)
def test_arange(dtype, numbers):
    start, step = (*numbers, *(0, 1)[len(numbers) :])
    body = into((3, 16), dtype, lambda core, out: core.arange(out, *numbers))
    same(computed(body), (start + step * np.arange(48)).reshape(3, 16).astype(dtype))


# Gathers


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("dtype", ["f2", "i4"])
def test_gather(dtype, values):
    x = RANDOM.integers(-99, 99, (4, 16)).astype(dtype)
    indices = RANDOM.integers(0, 60, (3, 16))
    body = into((3, 16), dtype, lambda core, *tiles: core.gather(*tiles, 4 * x.itemsize))
    offsets = (indices * x.itemsize).astype("u4")
    same(computed(body, x, offsets, values=values), x.ravel()[indices + 4])


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize(
    ("offset", "words"),
    [
        (28, None),
        (32, "uninitialized: vector block 0 reads src[8:9]"),
        (64, "needs byte offsets below 64, but number 1 is 64"),
        (6, "needs byte offsets on 4 bytes, but number 1 is 6"),
    ],
)
def test_gather_is_judged_by_what_it_picks(offset, words, values):
    def body(core, offsets):
        src = core.local("ub", 16, "f4")
        core.fill(src[:8], 1)
        core.gather(core.local("ub", 2, "f4"), src, offsets)

    expect(body, not words, words, np.uint32([0, offset]), values=values)


@pair
@pytest.mark.parametrize("load_first", [False, True])
def test_a_load_races_only_with_the_elements_that_are_gathered(fixed, load_first):
    @kernel
    def body(core, x):
        src, offsets = filled(core, 24), core.local("ub", 2, "i4")
        core.arange(offsets, 0, 64 if fixed else 32)
        core.barrier()
        calls = [
            lambda: core.gather(core.local("ub", 2, "f4"), src, core.reinterpret(offsets, "u4")),
            lambda: core.copy(src[8:16], x),
        ]
        for call in calls[:: -1 if load_first else 1]:
            call()

    with npu.Simulation(check="collect") as sim:
        body[1](npu.get_device().tensor(np.ones(8, "f4")))
    assert [finding.kind for finding in sim.findings] == ["pipe-race"] * (not fixed)


def test_gather_reads_its_offsets_when_its_pipe_runs():
    @kernel
    def body(core, x):
        src, offsets, out = (core.local("ub", 8, dtype) for dtype in ("i4", "u4", "i4"))
        core.arange(src, 10)
        core.wait_flag("mte2", "v", 0)
        core.gather(out, src, offsets)
        core.copy(offsets, x)
        core.set_flag("mte2", "v", 0)
        core.check(core.get(out, 0) == 13)

    with npu.Simulation():
        body[1](npu.get_device().tensor(np.full(8, 12, "u4")))


@pair
def test_gather_cannot_work_in_place(fixed):
    def body(core):
        t = filled(core, 16)
        core.gather(t[8:] if fixed else t[:8], t, filled(core, 8, "u4", 4))

    expect(body, fixed, "over its source")


def keep(core, t, mask):
    out = core.local("ub", t.size, t.dtype)
    return out[: core.gather_mask(out, t, mask)]


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_gather_mask_by_bools_and_by_bits(dtype, values):
    x = RANDOM.standard_normal((2, 256)).astype(dtype)
    mask = x > 0
    words = np.packbits(mask, 1, "little").view(f"u{x.itemsize}")
    for each in (mask, words):
        same(computed(keep, x, each, values=values), x[mask])


@pytest.mark.parametrize(
    ("pattern", "part"), list(enumerate(np.s_[::2, 1::2, ::4, 1::4, 2::4, 3::4, :], 1))
)
def test_gather_mask_by_pattern(pattern, part):
    x = np.arange(48, dtype="i4").reshape(3, 16)
    same(computed(lambda core, t: keep(core, t[:, :7], pattern), x), x[:, :7][:, part].ravel())


@pair
def test_gather_mask_may_squeeze_out_padding_that_was_never_written(fixed):
    def body(core):
        core.fill((t := core.local("ub", (4, 8), "f4"))[:, :5], 1)
        bits = filled(core, 1, "u4", 0b11111 if fixed else 0b111111)
        core.gather_mask(t.reshape(-1), t, bits.broadcast_to((4, 1)))

    expect(body, fixed, "uninitialized")


@pair
def test_gather_mask_writes_only_what_it_keeps(fixed):
    def read_past(core, t):
        out = core.local("ub", 16, "f4")
        return out[: core.gather_mask(out, t, 1) + (not fixed)]

    def write_past(core, t):
        core.gather_mask(core.local("ub", 7 + fixed, "f4"), t, 1)

    expect(read_past, fixed, "uninitialized", x := np.ones(16, "f4"))
    expect(write_past, fixed, "out-of-bounds: vector block 0: gather_mask writes 8 elements", x)


# Sorts


def to_pairs(scores, indices):
    pairs = np.zeros((len(scores), 8 // scores.itemsize), scores.dtype)
    pairs[:, 0] = scores
    pairs.view("u4")[:, 1] = indices
    return pairs.ravel()


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_an_argsort_from_sort_merge_and_gather(dtype, values):
    def body(core, scores):
        size = 128 * 8 // scores.dtype.itemsize
        groups, merged = (core.local("ub", size, dtype) for _ in range(2))
        core.arange(indices := core.local("ub", 128, "i4"))
        core.sort32(groups, scores, core.reinterpret(indices, "u4"))
        assert core.merge_sorted(merged, [groups.reshape(4, -1)[n] for n in range(4)]) == (32,) * 4
        return keep(core, core.reinterpret(merged, "i4"), 2)

    x = RANDOM.integers(-20, 20, 128).astype(dtype)  # with many ties
    assert computed(body, x, values=values).tolist() == np.argsort(-x, kind="stable").tolist()


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("lengths", [(5, 9), (7, 1, 12), (8, 8, 3, 20)])
def test_merge_takes_the_highest_first_pair_each_time(lengths, is_sorted, stops):
    lists = [RANDOM.integers(0, 9, n).astype("f4") for n in lengths]
    lists = [-np.sort(-each) for each in lists] if is_sorted else lists
    tagged = [[(score, number) for score in each] for number, each in enumerate(lists)]
    expected, counts = [], [0] * len(lists)
    for score, number in heapq.merge(*tagged, key=operator.itemgetter(0), reverse=True):
        expected.append((score, number))
        counts[number] += 1
        if stops and counts[number] == lengths[number]:
            break

    def body(core, *tiles):
        out = core.local("ub", 2 * len(expected), "f4")
        assert core.merge_sorted(out, tiles, stops) == tuple(counts)
        return out

    found = computed(body, *(to_pairs(each, number) for number, each in enumerate(lists)))
    scores, numbers = zip(*expected, strict=True)
    assert found.tobytes() == to_pairs(np.float32(scores), numbers).tobytes()


@pytest.mark.parametrize(
    ("out", "first", "words"),
    [
        (np.s_[32:], np.s_[2:10], None),
        (np.s_[32:], np.s_[1:9], "needs lists on 8 bytes"),
        (np.s_[34:], np.s_[2:10], "needs rows on 32 bytes"),
        (np.s_[8:], np.s_[2:10], "over its source"),
        (np.s_[32:46], np.s_[2:10], "merge_sorted writes 16 elements"),
    ],
)
def test_faults_of_a_merge(out, first, words):
    def body(core):
        t = filled(core, 64)
        core.merge_sorted(t[out], [t[first], t[24:32]])

    expect(body, not words, words)


@pair
def test_sort_reads_a_whole_group(fixed):
    def body(core):
        core.fill((scores := core.local("ub", 32, "f4"))[: 32 if fixed else 30], 1)
        core.sort32(core.local("ub", 64, "f4"), scores, filled(core, 32, "u4"))

    expect(body, fixed, "uninitialized")


@pytest.mark.parametrize(
    ("call", "per_cycle"),
    [
        (lambda core, out, x, i: core.gather(out[:1280], x, i), 5),
        (lambda core, out, x, i: core.gather_mask(out, x, 1), 32),
        (lambda core, out, x, i: core.sort32(out, x, i), 2),
        (lambda core, out, x, i: core.merge_sorted(out, [x, x]), 2),
        (lambda core, out, x, i: core.arange(out[:1280]), 64),
        (lambda core, out, x, i: core.arange(out[:1280], 0, 2), 64 / 3),
    ],
)
def test_rates(call, per_cycle):
    def body(core, x, i):
        call(core, core.local("ub", 2560, "f4"), x, i)

    cycles = vector_cycles(body, np.ones(1280, "f4"), np.zeros(1280, "u4"))
    assert cycles == pytest.approx(1280 / per_cycle, abs=1)


@pytest.mark.parametrize("values", [True, False])
def test_empty_operands_do_nothing(values):
    def body(core):
        t, indices = core.local("ub", 8, "f4")[:0], core.local("ub", 8, "u4")[:0]
        nibbles = core.reinterpret(t, INT4)
        core.arange(t)
        core.gather(t, t, indices)
        core.sort32(t, t, indices)
        core.cast(nibbles, core.reinterpret(t, "f2"))
        core.data_copy(nibbles, nibbles, 0)
        assert core.gather_mask(t, t, 1) == core.gather_mask(t, t, indices) == 0
        assert core.merge_sorted(t, [t, t]) == core.merge_sorted(t, [t, t], True) == (0, 0)

    expect(body, True, None, values=values)


# Runs with no values. 4096 floats are too many to be known.


def test_unknown_offsets_give_no_finding_and_an_unknown_result():
    def body(core, x):
        core.fill((src := core.local("ub", 16, "f4"))[:8], 1)
        core.gather(out := core.local("ub", 8, "f4"), src, core.reinterpret(x, "u4")[:8])
        return out if is_read else None

    for is_read in (False, True):
        expect(body, not is_read, "unknown-value", np.zeros(4096, "f4"), values=False)


def test_an_unknown_count_gets_only_advice():
    def by_mask(core, x):
        core.less(mask := core.local("ub", 4096, bool), x, 3)
        core.gather_mask(out := core.local("ub", 8, "f4"), x, mask)
        core.abs(out[:3], out[:3])

    def by_merge(core, x):
        out = core.local("ub", 4, "f4")
        assert any(core.merge_sorted(out, [x[2:4094], x[4094:]], True))  # so a loop would end
        core.abs(out[:2], out[:2])

    for body in (by_mask, by_merge):
        expect(body, True, None, x := np.arange(4096, dtype="f4"))
        expect(body, False, "unknown-value", x, values=False)


def test_a_pattern_keeps_a_known_count_of_unknown_values():
    def body(core, x):
        assert keep(core, x, 3).size == 1024

    expect(body, True, None, np.ones(4096, "f4"), values=False)


# int4


def packed(values):
    return (values[..., ::2] & 15 | values[..., 1::2] << 4).astype("i1")


def test_int4_casts_and_its_bytes():
    def widen(core, out, t):
        core.cast(out, t if t.dtype == INT4 else core.reinterpret(t, INT4))

    def narrow(core, t):
        core.cast(out := core.local("ub", (2, 64), "int4"), t, "floor")
        return core.reinterpret(out, "i1")

    x = RANDOM.integers(-8, 8, (2, 64))
    for each in (x.astype(INT4), packed(x)):
        same(computed(into(x.shape, "f2", widen), each), x.astype("f2"))
    same(computed(narrow, (2 * x + 0.5).astype("f2")), packed(np.clip(2 * x, -8, 7)))


def test_int4_takes_half_the_room_and_is_stored_and_printed(capsys):
    @kernel
    def body(core, x, y):
        tile = core.local("ub", (2, 64), INT4)
        core.check(core.local("ub", 1, "i1").address == 64 and tile[1, 2:].address == 33)
        core.copy(tile[:, :6], x)
        core.barrier()
        core.copy(y, tile[:, :6])
        core.dump(tile[1, 2:6])

    x = np.arange(-6, 6).reshape(2, 6).astype(INT4)
    with npu.Simulation():
        dev = npu.get_device()
        body[1](dev.tensor(x), y := dev.empty(x.shape, INT4))
        dev.synchronize()
        same(y.numpy(), x)
    assert "[2 3 4 5]" in capsys.readouterr().out


@pytest.mark.parametrize("values", [True, False])
def test_a_raw_copy_counts_int4_elements(values):
    def body(core, t):
        core.data_copy(out := core.local("ub", 128, INT4), core.reinterpret(t, INT4), 64)
        return core.reinterpret(out[:64], "i1")

    same(computed(body, x := np.arange(-32, 32, dtype="i1"), values=values), x[:32])


# The cube


def product(core, a1, b1, bias=None, **options):
    a, b = core.local("l0a", a1.shape, a1.dtype), core.local("l0b", b1.shape, b1.dtype)
    c = core.local("l0c", (a.shape[0], b.shape[1]), "i4" if "int" in a.dtype.name else "f4")
    core.copy(a, a1)
    core.copy(b, b1)
    core.barrier()
    core.mmad(c, a, b, bias=bias, **options)
    return c


def on_cube(*arrays):
    return {"unit": "cube", "memories": ["l1"] * len(arrays)}


def test_int4_mmad_with_a_transposed_operand_takes_half_the_cycles_of_int8():
    a, b = RANDOM.integers(-8, 8, (2, 33, 256))
    cycles = []
    for dtype in (INT4, "i1"):
        arrays = a.astype(dtype), b.astype(dtype)
        c, findings, profile = run(
            lambda core, a, b: product(core, a, b.T), *arrays, **on_cube(a, b)
        )
        assert np.array_equal(c, a @ b.T) and not findings
        cycles.append(profile.pipe_ns["m"] * 1.8 - 9)
    assert cycles == pytest.approx([9 * 4, 9 * 8], abs=1)


@pytest.mark.parametrize("k", [1024, 4096])
def test_int8_mmad_is_exact_beyond_the_integers_of_float32(k):
    a, b = RANDOM.integers(-128, -120, (16, k), "i1"), RANDOM.integers(-128, -120, (k, 16), "i1")
    same(
        computed(lambda core, a, b: product(core, a, b.T), a, b.T, **on_cube(a, b)),
        a.astype("i4") @ b,
    )


def test_the_library_multiplies_int4():
    a, b = (RANDOM.integers(-8, 8, shape) for shape in ((20, 130), (130, 40)))
    with npu.Simulation():
        dev = npu.get_device()
        c = dev.empty((20, 40), "i4")
        library.matmul[2](dev.tensor(a.astype(INT4)), dev.tensor(b.astype(INT4)), c, 16, 32)
        dev.synchronize()
        assert np.array_equal(c.numpy(), a @ b)


@pytest.mark.parametrize(
    ("dtype", "given", "wide", "chip"),
    [
        ("f2", "f2", "f4", "910B2"),
        ("f4", "f4", "f4", "910B2"),
        ("i1", "i4", "i4", "910B2"),
        ("f2", ml_dtypes.bfloat16, "f4", "950PR"),
    ],
)
def test_a_bias_starts_each_row(dtype, given, wide, chip):
    def body(core, a, b, bias):
        table = core.queue("bt", 20, wide)
        core.copy(row := table.alloc(), bias)
        table.enque(row)
        return product(core, a, b, table.deque())

    a, b, bias = (RANDOM.integers(-9, 9, shape) for shape in ((5, 7), (7, 20), 20))
    arrays = a.astype(dtype), b.astype(dtype), bias.astype(given)
    same(computed(body, *arrays, chip=chip, **on_cube(*arrays)), (a @ b + bias).astype(wide))


@pytest.mark.parametrize(
    ("size", "used", "waits", "words"),
    [
        (256, 16, True, None),
        (256, 16, False, "pipe-race: table[16:32]"),
        (256, 8, True, "misaligned: cube block 0: mmad's bias needs a start on 64 bytes"),
        (256, 32, True, "uninitialized"),
        (257, 16, True, "BT needs 1.06 KiB of 1 KiB"),
    ],
)
def test_faults_of_a_bias(size, used, waits, words):
    def body(core, a, b, bias):
        table = core.local("bt", size, "f4")
        core.copy(table[:32], bias)
        if waits:
            core.barrier()
        core.mmad(core.local("l0c", (16, 16), "f4"), a, b, bias=table[used : used + 16])

    x = np.ones((16, 16), "f4")
    expect(body, not words, words, x, x, x.ravel()[:32], unit="cube", memories=["l0a", "l0b", "l1"])


def scaled(c, dtype, *table, chip="910B2", **options):
    """Put the small integers `c` in L0C with their own dtype, and move them out as `dtype`."""

    @kernel(unit="cube")
    def body(core, out, *tensors):
        tiles = [core.local("l1", each.shape, each.dtype) for each in tensors]
        for tile, tensor in zip(tiles, tensors, strict=True):
            core.copy(tile, tensor)
        core.barrier()
        result = product(core, *tiles[:2])
        core.barrier()
        core.fixpipe(out, result, **({"scale": tiles[2]} if table else {}), **options)

    narrow = "i1" if c.dtype == "i4" else "f4"
    with npu.Simulation(chip):
        dev = npu.get_device()
        arrays = c.astype(narrow), np.eye(c.shape[1], dtype=narrow), *table
        body[1](out := dev.empty(c.shape, dtype), *map(dev.tensor, arrays))
        dev.synchronize()
        return out.numpy().astype(float).tolist()


@pytest.mark.parametrize(
    ("source", "target", "options", "expected"),
    [
        ("i4", "f2", {"scale": 0.25}, [-25, -0.75, 1.25, 25]),
        ("i4", "f2", {"scale": -0.25, "relu": True}, [0, 0, -1.25, -25]),
        ("i4", "f2", {"scale": 1 + 2**-10 - 2**-20}, [-100, -3, 5, 100]),
        ("i4", "i1", {"scale": 1.5}, [-128, -4, 8, 127]),
        ("i4", "u1", {"scale": 2, "offset": 60}, [0, 54, 70, 255]),
        ("f4", "i1", {"scale": 0.5, "offset": -10, "relu": True}, [-10, -10, -8, 40]),
        ("f4", "i1", {"scale": 4, "offset": -200}, [-128, -128, -128, 55]),
        ("i4", ml_dtypes.bfloat16, {"scale": 2, "chip": "950PR"}, [-200, -6, 10, 200]),
        ("f4", "f4", {"scale": 0.5, "chip": "950PR"}, [-50, -1.5, 2.5, 50]),
    ],
)
def test_fixpipe_scales_by_a_number(source, target, options, expected):
    assert scaled(np.array([[-100, -3, 5, 100]], source), target, **options) == [expected]


def test_fixpipe_scales_each_column():
    c = np.int32([[-100, -3, 5, 100], [1, 2, 3, 4]])
    table = np.float32([0.5, 2, -1, 3]).view("u4").astype("u8")
    assert scaled(c, "f2", table) == [[-50, -6, -5, 300], [0.5, 4, -3, 12]]
    offsets, is_signed = np.uint64([0, 1, 512 - 2, 0]) << 37, 1 << 46
    assert scaled(c, "i1", table | offsets | is_signed) == [[-50, -5, -7, 127], [0, 5, -5, 12]]
    assert scaled(c, "u1", table) == [[0, 0, 0, 255], [0, 4, 0, 12]]
    shift_by_two = 1 << 36 | 1 << 32
    assert scaled(c, "f2", table | shift_by_two) == [[-12.5, -2, -1, 75], [0, 0, 0, 3]]


@pair
def test_fixpipe_must_wait_for_its_scales(fixed):
    @kernel(unit="cube")
    def body(core, x, scales, out):
        core.copy(a := core.local("l1", x.shape, x.dtype), x)
        core.barrier()
        c = product(core, a, a)
        core.barrier()
        core.copy(table := core.local("l1", 16, "u8"), scales)
        if fixed:
            core.set_flag("mte2", "fix", 0)
            core.wait_flag("mte2", "fix", 0)
        core.fixpipe(out, c, scale=table)

    with npu.Simulation(check="collect") as sim:
        arrays = np.ones((16, 16), "i1"), np.zeros(16, "u8"), np.ones((16, 16), "f2")
        body[1](*map(npu.get_device().tensor, arrays))
    assert [finding.kind for finding in sim.findings] == ["pipe-race"] * (not fixed)


def test_a_profile_from_before_these_instructions_has_them():
    chip = Path(__file__).parent.parent / "stored" / "chip-v1.toml"
    assert computed(lambda core, t: keep(core, t, 2), np.int32([1, 2]), chip=chip) == [2]


# What is refused. `t(shape, dtype, memory)` allocates a tensor.


def mmad(core, t, dtype="f2", wide="f4", **options):
    core.mmad(
        t((16, 16), wide, "l0c"), t((16, 64), dtype, "l0a"), t((64, 16), dtype, "l0b"), **options
    )


def fixpipe(core, t, source, target, **options):
    core.fixpipe(t((16, 16), target, "l1"), t((16, 16), source, "l0c"), **options)


REFUSED_ON_VECTOR = {
    "rows of whole float32 elements, found 3": lambda c, t: c.reinterpret(t(3, "f2"), "f4"),
    "a start of whole float32": lambda c, t: c.reinterpret(t(5, "f2")[1:], "f4"),
    "a row pitch of whole": lambda c, t: c.reinterpret(t((2, 3), "f2")[:, :2], "f4"),
    "last axis of stride 1": lambda c, t: c.reinterpret(t((8, 8)).T, "f2"),
    "do not model uint1": lambda c, t: c.reinterpret(t(8), "uint1"),
    "repeats only the axes of size 1": lambda c, t: t((2, 8)).broadcast_to((4, 8)),
    "adds axes in front; found": lambda c, t: t((1, 8)).broadcast_to(1),
    "repeats single elements": lambda c, t: c.abs(t((2, 8)), t((2, 1)).broadcast_to((2, 8))),
    "destination with no stride of 0": lambda c, t: c.fill(t(8).broadcast_to((2, 8)), 0),
    "for int32; .* one of int16, uint16": lambda c, t: c.bitwise_not(t(8, "i4"), t(8, "i4")),
    "bits: expected 0 to 16, found 17": lambda c, t: c.shift_left(t(8, "i2"), t(8, "i2"), 17),
    "a step of 0 or more, found -1": lambda c, t: c.arange(t(8), 0, -1),
    "numbers after the destination": lambda c, t: c.arange(t(8), t(8)),
    "int32 can hold, found 0.5": lambda c, t: c.arange(t(8, "i4"), 0, 0.5),
    r"offsets of uint32\[8\], found": lambda c, t: c.gather(t(8), t(8), t(8, "i4")),
    "gather: expected a contiguous": lambda c, t: c.gather(t(8), t(16)[::2], t(8, "u4")),
    "no such instruction for int8": lambda c, t: c.gather(t(8, "i1"), t(8, "i1"), t(8, "u4")),
    "pattern: expected 1 to 7, found 8": lambda c, t: c.gather_mask(t(8), t(8), 8),
    r"bool\[40\] or uint32\[2\], found": lambda c, t: c.gather_mask(t(8), t(40), t(2, "u2")),
    "a multiple of 32 scores, found 40": lambda c, t: c.sort32(t(80), t(40), t(40, "u4")),
    "expected 64 elements for the pairs": lambda c, t: c.sort32(t(32), t(32), t(32, "u4")),
    "all float16 or all float32": lambda c, t: c.sort32(t(64, "i4"), t(32, "i4"), t(32, "u4")),
    "expected 2 to 4 lists": lambda c, t: c.merge_sorted(t(8), [t(8)]),
    "up to 4095 whole pairs": lambda c, t: c.merge_sorted(t(8), [t(8192), t(2)]),
    "a last axis of even size": lambda c, t: t(3, INT4),
    "start and end on whole bytes": lambda c, t: c.cast(t(3, "f2"), t(4, INT4)[:3]),
    "int4 to float32 takes two steps": lambda c, t: c.cast(t(4), t(4, INT4)),
    "for int4; cast to float16": lambda c, t: c.transpose(t((2, 2), INT4), t((2, 2), INT4)),
    "reinterpret it as int8": lambda c, t: c.get(t(2, INT4)),
}
REFUSED_ON_CUBE = {
    "a bias or accumulate": lambda c, t: mmad(c, t, accumulate=True, bias=t(16, "f4", "bt")),
    r"float32\[16\] in bt, found": lambda c, t: mmad(c, t, bias=t(16, "f4", "l1")),
    "8 bits or more, found int4": lambda c, t: mmad(c, t, INT4, "i4", bias=t(16, "i4", "bt")),
    "found float32 from bfloat16": lambda c, t: c.copy(t(8, "f4", "bt"), t(8, "bfloat16", "l1")),
    "int32 to float16 without a scale": lambda c, t: fixpipe(c, t, "i4", "f2"),
    "scales float32 to int8 or uint8; found": lambda c, t: fixpipe(c, t, "f4", "f2", scale=2),
    "a normal float32, found inf": lambda c, t: fixpipe(c, t, "i4", "f2", scale=np.inf),
    "-256 to 255, found 256": lambda c, t: fixpipe(c, t, "i4", "i1", scale=1, offset=256),
    "int8 or uint8, found float16": lambda c, t: fixpipe(c, t, "i4", "f2", scale=1, offset=1),
    "a number as scale, found None": lambda c, t: fixpipe(c, t, "i4", "i4", offset=1),
    r"uint64\[16\] in l1": lambda c, t: fixpipe(c, t, "i4", "f2", scale=t(16, "f4", "l1")),
    "broadcast_to: expected a tensor in UB": lambda c, t: t(8, "f4", "l1").broadcast_to((2, 8)),
}


def refused(call, message, **options):
    def body(core):
        call(core, lambda shape, dtype="f4", memory="ub": core.local(memory, shape, dtype))

    with pytest.raises(npu.TaskError, match=message):
        run(body, **options)


@pytest.mark.parametrize("message", REFUSED_ON_VECTOR)
def test_a_vector_core_refuses(message):
    refused(REFUSED_ON_VECTOR[message], message)


@pytest.mark.parametrize("message", REFUSED_ON_CUBE)
def test_a_cube_core_refuses(message):
    refused(REFUSED_ON_CUBE[message], message, unit="cube")


def test_the_950_refuses():
    refused(lambda c, t: mmad(c, t, INT4, "i4"), "no int4 x int4", unit="cube", chip="950PR")
    refused(lambda c, t: c.bitwise_not(*[t(8, "bfloat16")] * 2), "for bfloat16", chip="950PR")
