"""The operators of a server: their values, the bytes that they are judged by, and their times."""

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops

random = np.random.default_rng(0)
TABLE = np.int32([[5, 2, 7], [1, 99, 99]])
"""Blocks of four tokens. The second sequence needs only one."""


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def read(*tensors):
    tensors[0].device.synchronize()
    return [each.numpy() for each in tensors]


def kinds(dev):
    dev.synchronize()
    return [finding.kind for finding in npu.current().findings]


def one_sequence(q, k, v, causal, bias=0):
    out = np.zeros((*q.shape[:2], v.shape[2]))
    bias = np.broadcast_to(bias, (16, 16))
    for row, head in np.ndindex(q.shape[:2]):
        seen = len(k) - (len(q) - 1 - row) * causal
        shared = head * k.shape[1] // q.shape[1]
        weights = np.exp(k[:seen, shared] @ q[row, head] / q.shape[2] ** 0.5 + bias[row, :seen])
        out[row, head] = weights @ v[:seen, shared] / weights.sum()
    return out


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, normal(16, 16), np.tri(16, k=-1, dtype=bool).T])
def test_varlen_attention(dev, causal, mask):
    q, k, v = normal(7, 4, 8), normal(9, 2, 8), normal(9, 2, 6)
    on_device = None if mask is None else dev.tensor(mask)
    [out] = read(
        ops.varlen_attention(*map(dev.tensor, (q, k, v)), [5, 3], [2, 3], causal, mask=on_device)
    )
    bias = 0 if mask is None else np.where(mask, -np.inf, 0) if mask.dtype == bool else mask
    parts = (
        one_sequence(q[:2], k[:5], v[:5], causal, bias),
        one_sequence(q[2:5], k[5:8], v[5:8], causal, bias),
    )
    np.testing.assert_allclose(out, np.concatenate([*parts, np.zeros((2, 4, 6))]), atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros(dev):
    q = dev.tensor(normal(1, 2, 1, 4))
    [out] = read(ops.attention(q, q, q, mask=dev.tensor([[True, True], [False, True]])))
    np.testing.assert_allclose(out[0, :, 0], [np.zeros(4), q.numpy()[0, 0, 0]])


def filled_caches(dev, k, v):
    """Ten tokens of the first sequence and three of the second. All else is unwritten."""
    slots = [TABLE[row, at // 4] * 4 + at % 4 for row, n in enumerate([10, 3]) for at in range(n)]
    caches = [dev.empty((8, 4, 2, 8), k.dtype, name) for name in ("keys", "values")]
    ops.write_paged_cache(dev.tensor(k), dev.tensor(v), *caches, dev.tensor(np.int32([*slots, -1])))
    return caches


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_paged_attention_reads_what_was_written(dev, dtype, tolerance):
    q, k, v = (each.astype(dtype) for each in (normal(4, 4, 8), normal(14, 2, 8), normal(14, 2, 8)))
    caches = filled_caches(dev, k, v)
    [out] = read(ops.paged_attention(dev.tensor(q), *caches, dev.tensor(TABLE), [10, 3], [3, 1]))
    parts = one_sequence(q[:3], k[:10], v[:10], True), one_sequence(q[3:], k[10:13], v[10:13], True)
    np.testing.assert_allclose(out, np.concatenate(parts), atol=tolerance * 3)
    assert kinds(dev) == []


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize(("slot", "expected"), [(29, ["race"]), (30, []), (0, []), (6, ["race"])])
def test_only_the_tokens_that_attention_reads_can_race(values, slot, expected):
    with npu.Simulation(values=values, check="collect"):
        dev = npu.get_device()
        caches = filled_caches(dev, normal(14, 2, 8), normal(14, 2, 8))
        row, slots, table = dev.tensor(normal(1, 2, 8)), dev.tensor([slot]), dev.tensor(TABLE)
        q = dev.tensor(normal(2, 2, 8))
        dev.synchronize()
        ops.paged_attention(q, *caches, table, [10, 3])
        ops.write_paged_cache(row, row, *caches, slots, stream=dev.stream())
        assert kinds(dev) == expected


def test_a_length_beyond_what_was_written_is_found(dev):
    caches = filled_caches(dev, normal(14, 2, 8), normal(14, 2, 8))
    ops.paged_attention(dev.tensor(normal(2, 2, 8)), *caches, dev.tensor(TABLE), [10, 4])
    assert set(kinds(dev)) == {"uninitialized"}


def test_a_block_outside_the_cache_fails_the_task(dev):
    caches = filled_caches(dev, normal(14, 2, 8), normal(14, 2, 8))
    ops.paged_attention(dev.tensor(normal(2, 2, 8)), *caches, dev.tensor(TABLE), [10, 5])
    with pytest.raises(npu.TaskError, match="expected blocks from 0 to 7, found 99"):
        dev.synchronize()


def test_attention_takes_time_by_its_lengths_and_not_by_its_cache():
    def paged_ns(blocks, length):
        with npu.Simulation(values=False, check="off") as sim:
            dev = npu.get_device()
            caches = [dev.empty((blocks, 128, 8, 128), "float16") for _ in range(2)]
            q = dev.empty((16, 32, 128), "float16")
            ops.paged_attention(q, *caches, dev.empty((16, 32), "int32"), [length] * 16)
            k, v = (dev.empty((16, length, 8, 128), "float16") for _ in range(2))
            ops.attention(q[:, None], k, v)
        paged, plain = (span.cost for span in sim.trace.select(kind="kernel"))
        assert (paged.ns, paged.basis) == (plain.ns, "extrapolated")
        return paged.ns

    assert paged_ns(512, 1024) == paged_ns(4096, 1024) < paged_ns(512, 4096) / 2


def test_scatter_writes_only_its_slices(dev):
    x, rows = dev.tensor(np.zeros((2, 5), "f4")), dev.tensor([3, 1])
    updates = dev.tensor(np.float32([[1, 2], [3, 4]]))
    dev.stream().fill(x[:, 0], 9)
    assert ops.scatter(x, rows, updates, dim=-1) is x
    assert (read(x)[0].tolist(), kinds(dev)) == ([[9, 2, 0, 1, 0], [9, 4, 0, 3, 0]], [])
    with pytest.raises(npu.ArgumentError, match="in place"):
        ops.scatter(x, rows, updates, dim=-1, out=x)


def test_gather_elements_is_judged_by_its_elements(dev):
    x, indices = dev.tensor(normal(2, 4)), dev.tensor([[0], [1]])
    dev.stream().fill(x[0, 1], 0)
    ops.gather_elements(x, indices, 1)
    assert kinds(dev) == []


def test_sorting_is_stable_in_both_directions(dev):
    x = dev.tensor(np.uint8([[2, 7, 2, 0, 7]]))
    assert read(ops.sort(x)[1])[0].tolist() == [[3, 0, 2, 1, 4]]
    assert read(ops.sort(x, descending=True)[1])[0].tolist() == [[1, 4, 0, 2, 3]]
    assert [each.tolist() for each in read(*ops.top_k(x.T, 3, 0))] == [
        [[7], [7], [2]],
        [[1], [4], [0]],
    ]
    assert read(ops.cumsum(ops.mul(x, 30)))[0].tolist() == [[60, 270, 330, 330, 540]]


def test_a_layer_of_experts(dev):
    x, weight, bias, gates = normal(5, 8), normal(4, 8, 6), normal(4, 6), normal(5, 2)
    experts = np.int32([[0, 3], [3, 1], [1, 0], [0, 1], [3, 0]])
    stacked = dev.tensor(weight)
    dev.stream().fill(stacked[2], 0)  # No token goes to this expert, so there is no race.
    rows, places, sizes = ops.permute_tokens(dev.tensor(x), dev.tensor(experts), 4)
    products = ops.grouped_matmul(rows, stacked, sizes, dev.tensor(bias))
    out, counts = read(ops.unpermute_tokens(products, places, dev.tensor(gates)), sizes)
    each = np.einsum("tk,tjkn->tjn", x, weight[experts]) + bias[experts]
    np.testing.assert_allclose(out, (each * gates[..., None]).sum(1), atol=1e-5)
    assert (counts.tolist(), kinds(dev)) == ([4, 3, 0, 3], [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: ops.top_k(t(4), 5), "expected k from 0 to 4, found 5"),
        (
            lambda t: ops.scatter(t(4, 2), t(3, dtype="i4"), t(3, 3)),
            r"updates to be float32\[3, 2\]",
        ),
        (lambda t: ops.varlen_attention(*[t(4, 2, 8)] * 3, [5], [1]), "expected 5 keys"),
        (
            lambda t: ops.varlen_attention(*[t(4, 2, 8)] * 3, [4], [4], mask=t(3, 4)),
            "mask that covers",
        ),
        (
            lambda t: ops.paged_attention(
                t(1, 2, 8), *[t(2, 4, 2, 8)] * 2, t(1, 1, dtype="i4"), [5]
            ),
            "block_table with room",
        ),
        (
            lambda t: ops.grouped_matmul(t(4, 2), t(3, 2, 2), t(2, dtype="i8")),
            r"weight of \[2, k, n\]",
        ),
    ],
)
def test_bad_arguments_say_what_was_expected(dev, call, message):
    with pytest.raises(npu.ArgumentError, match=message):
        call(lambda *shape, dtype="f4": dev.empty(shape, dtype))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("row", "expected"), [(0, []), (2, ["race"])])
def test_a_task_can_name_slices_by_index(dev, on_device, row, expected):
    cache = dev.tensor(np.zeros((4, 2), "f4"))
    rows = dev.tensor([2, 3]) if on_device else [2, 3]
    dev.stream().task("read", 1, reads=[cache[row]])
    dev.stream().task("write", 1, writes=[cache.indexed(rows)], run=lambda all: all[2:].fill(1))
    assert (kinds(dev), cache.numpy()[:, 0].tolist()) == (expected, [0, 0, 1, 1])


def test_an_indexed_task_reads_its_indices(dev):
    cache, rows = dev.tensor(np.zeros(4)), dev.tensor([1])
    dev.stream().fill(rows, 2)
    dev.stream().task("read", 1, reads=cache.indexed(rows))
    assert kinds(dev) == ["race"]
