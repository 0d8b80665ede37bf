import itertools
import random

import numpy as np
import pytest

import npuloop as npu
from npuloop.device.chip import load_chip
from npuloop.kernels import lower_copy, lower_tile

# dtype, shape, GM strides, offset, UB strides; then on the 950 the descriptor, whether it is
# compact and its loops; and how many instructions each chip issues (None: the 910B cannot).
WORKED = [
    ("f2", (4, 8, 32), (256, 32, 1), 0, (256, 32, 1), (1, 2048, 0, 0), False, [], 1, 1),
    ("f4", (16, 50), (100, 1), 810, (56, 1), (16, 200, 200, 0), False, [], 1, 1),
    ("f4", (16, 50), (100, 1), 810, (50, 1), (16, 200, 200, 0), True, [], 1, None),
    ("f2", (10, 20), (200, 1), 0, (64, 1), (10, 40, 360, 2), False, [], 1, 1),
    ("f4", (32,), (12,), 5, (8,), (32, 4, 44, 0), False, [], 1, 1),
    ("f2", (4, 6, 3, 16), (480, 48, 16, 1), 0, (288, 48, 16, 1), (4, 576, 384, 0), True, [], 1, 1),
    (
        "f2", (4, 5, 24), (640, 64, 1), 0, (160, 32, 1),
        (5, 48, 80, 0), False, [(4, 1280, 320)], 1, 4,
    ),
    (
        "i1", (2, 3, 4, 40), (6000, 1000, 100, 1), 0, (768, 256, 64, 1),
        (4, 40, 60, 0), False, [(3, 1000, 256), (2, 6000, 768)], 1, 6,
    ),
    (
        "f4", (2, 2, 3, 4, 8), (1920, 480, 96, 16, 1), 1920, (192, 96, 32, 8, 1),
        (4, 32, 32, 0), True, [(3, 384, 128), (2, 1920, 384)], 2, 12,
    ),
    ("f4", (1, 1), (0, 0), 7, (0, 0), (1, 4, 0, 0), False, [], 1, 1),
]  # fmt: skip


def fields(descriptor):
    return descriptor.rows, descriptor.row_bytes, descriptor.gm_gap, descriptor.ub_gap


@pytest.mark.parametrize("example", WORKED)
def test_worked_examples(example):
    dtype, shape, gm, offset, ub, expected, compact, loops, on_950, on_910 = example
    transfer = lower_copy(shape, dtype, gm, ub, gm_offset=offset, chip="950PR")
    [first] = transfer.body
    assert (fields(first), first.compact, list(first.loops)) == (expected, compact, loops)
    assert (first.gm_offset, len(transfer)) == (offset * np.dtype(dtype).itemsize, on_950)
    if on_910:
        assert len(lower_copy(shape, dtype, gm, ub)) == on_910
    else:
        with pytest.raises(npu.ArgumentError, match=r"pitch is 200 bytes.*Pad the rows to 224"):
            lower_copy(shape, dtype, gm, ub)


def replay(transfer, chip, store):
    """The (GM byte, UB byte) pairs that the hardware would move, checking each field's range."""
    pairs = []
    for each in transfer:
        least_gap = -each.row_bytes if chip.dma_rereads_rows and not store else 0
        assert 0 < each.rows <= chip.dma_max_rows
        assert 0 < each.row_bytes <= chip.dma_max_row_bytes
        assert least_gap <= each.gm_gap <= chip.dma_max_gm_gap
        assert 0 <= each.ub_gap <= chip.dma_max_ub_gap
        assert len(each.loops) <= chip.dma_loop_axes
        assert chip.dma_has_compact or not each.compact
        assert all(n <= chip.dma_max_loop and gm >= 0 and ub % 32 == 0 for n, gm, ub in each.loops)
        assert each.ub_offset % 32 == 0
        pitch = each.row_bytes if each.compact else -(-each.row_bytes // 32) * 32 + 32 * each.ub_gap
        axes = [
            *each.loops,
            (each.rows, each.row_bytes + each.gm_gap, pitch),
            (each.row_bytes, 1, 1),
        ]
        steps = np.indices([axis[0] for axis in axes]).reshape(len(axes), -1)
        gm, ub = np.array([axis[1:] for axis in axes]).T @ steps
        pairs += zip((gm + each.gm_offset).tolist(), (ub + each.ub_offset).tolist(), strict=True)
    return pairs


def random_views(chance, item):
    """The element numbers of a strided GM view, and of a UB tile of its shape with padded rows."""
    shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 6))]
    shape[chance.randrange(len(shape))] = chance.choice([1, 8, 16, 70])
    steps = [chance.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    base = [n * abs(step) + chance.choice([0, 0, 1]) for n, step in zip(shape, steps, strict=True)]
    gm = np.arange(np.prod(base)).reshape(base)[tuple(slice(None, None, step) for step in steps)]
    gm = gm[tuple(map(slice, shape))]
    if chance.random() < 0.3:
        gm = gm.transpose(chance.sample(range(gm.ndim), gm.ndim))
    block = 32 // item
    dense = gm.strides[-1] == gm.itemsize and chance.random() < 0.9
    width = gm.shape[-1] if dense else gm.shape[-1] * block
    width = chance.choice([width, *[-(-width // block) * block + block * n for n in (0, 0, 3)]])
    ub = np.arange(np.prod(gm.shape[:-1], dtype=int) * width).reshape(*gm.shape[:-1], width)
    ub = ub[..., : gm.shape[-1]] if dense else ub[..., ::block][..., : gm.shape[-1]]
    return gm, ub[::-1] if ub.ndim > 1 and chance.random() < 0.1 else ub


SMALL_FIELDS = {"dma_max_rows": 33, "dma_max_row_bytes": 100, "dma_max_gm_gap": 900}
SMALL_FIELDS |= {"dma_max_ub_gap": 2, "dma_max_loop": 2000}


@pytest.mark.parametrize("name", ["910B2", "950PR"])
@pytest.mark.parametrize("changes", [{}, SMALL_FIELDS], ids=["as it is", "with small fields"])
def test_descriptors_move_exactly_the_bytes_that_numpy_would(round_chip, name, changes):
    path, chance, lowered = round_chip(extends=name, **changes), random.Random(0), 0
    for _ in range(250):
        item, store = chance.choice([1, 2, 4, 8]), chance.random() < 0.5
        gm, ub = random_views(chance, item)
        if not store and chance.random() < 0.1:
            gm = np.broadcast_to(gm[:1], gm.shape)
        if gm.size > 3000:
            continue
        strides = [[stride // view.itemsize for stride in view.strides] for view in (gm, ub)]
        offsets = {"gm_offset": gm.flat[0], "ub_offset": ub.flat[0]}
        try:
            transfer = lower_copy(gm.shape, f"i{item}", *strides, **offsets, store=store, chip=path)
        except npu.ArgumentError:
            assert any(
                n > 1 and s * item % 32 for n, s in zip(gm.shape[:-1], strides[1], strict=False)
            )
            continue
        elements = itertools.product(zip(gm.flat, ub.flat, strict=True), range(item))
        expected = [(int(a) * item + byte, int(b) * item + byte) for (a, b), byte in elements]
        assert sorted(replay(transfer, load_chip(path), store)) == sorted(expected)
        lowered += 1
    assert lowered > 150


@pytest.mark.parametrize(
    ("chip", "pitch", "rows"), [("910B2", 8, [4095, 905]), ("950PR", 1, [4088, 912])]
)
def test_too_many_rows_are_split_on_a_block_boundary(chip, pitch, rows):
    transfer = lower_copy(5000, "f4", [3], [pitch], chip=chip)
    assert [each.rows for each in transfer] == rows


def test_sub_byte_elements_move_in_whole_bytes():
    assert fields(*lower_copy((3, 64), "int4", (128, 1))) == (3, 32, 32, 0)
    with pytest.raises(npu.ArgumentError, match="63 4-bit elements"):
        lower_copy((3, 63), "int4", (128, 1), (64, 1))


@pytest.mark.parametrize(
    ("arguments", "expected", "squeeze"),
    [
        (((16, 64), "f2", 256, 64), (16, 128, 384, 0), False),
        (((8, 20), "f4", 20, 32), (8, 80, 0, 1), False),
        (((8, 20), "f2", 100, 20), (8, 40, 160, 0), True),
    ],
)
def test_the_cube_to_vector_tile(arguments, expected, squeeze):
    transfer = lower_tile(*arguments)
    assert (fields(*transfer), transfer.squeeze) == (expected, squeeze)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lower_copy((2, 8), "f4", (8,)), "expected 2 strides"),
        (lambda: lower_copy(8, "f4", ub_offset=1), "starts at byte 4 of UB"),
        (lambda: lower_copy(8, "f4", (0,), store=True), "one place twice"),
        (lambda: lower_tile((4, 64), "f2", 32, 64), "width: expected 64 or more"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(npu.ArgumentError, match=message):
        call()


def test_an_empty_view_needs_no_instruction():
    assert (len(empty := lower_copy((0, 4), "f4")), str(empty)) == (0, "nothing to copy")


@pytest.mark.parametrize("chip", ["910B2", "950PR"])
@pytest.mark.parametrize(
    ("shape", "strides", "store", "start"),
    [
        ((1, 1), (0, 0), False, 7),
        ((1,), (1,), False, 7),
        ((), (), False, 7),
        ((1, 2), (2, 1), False, 107),
        ((1, 1), (0, 0), True, 107),
    ],
)
def test_only_a_scalar_load_drops_the_tiles_offset(chip, shape, strides, store, start):
    offsets = {"gm_offset": 7, "tile_offset": 100}
    [only] = lower_copy(shape, "f4", strides, strides, **offsets, store=store, chip=chip)
    assert (only.gm_offset, fields(only)) == (4 * start, (1, 4 * np.prod(shape), 0, 0))


def test_the_scalar_unit_can_read_only_a_scalar_load():
    assert lower_copy((1, 1), "f4", as_scalar=True).scalar_read
    assert not lower_copy((1, 1), "f4").scalar_read
    with pytest.raises(npu.ArgumentError, match=r"a load of one element, found the shape \(2,\)"):
        lower_copy(2, "f4", as_scalar=True)
    with pytest.raises(npu.ArgumentError, match="found a store"):
        lower_copy(1, "f4", as_scalar=True, store=True)


def test_a_store_can_repeat_a_row_of_ub():
    transfer = lower_copy((3, 16), "f4", (16, 1), (0, 1), store=True)
    assert [(each.gm_offset, each.ub_offset, each.row_bytes) for each in transfer] == [
        (64 * row, 0, 64) for row in range(3)
    ]
