"""Runs with `values=False`: what is small is computed, and the rest never misleads."""

import random

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import kernel, library, operator


@pytest.fixture
def sim():
    with npu.Simulation(values=False, check="collect", devices=2) as sim:
        yield sim


def kinds(sim):
    npu.get_device().synchronize()
    return [finding.kind for finding in sim.findings]


def read(tensor):
    tensor.device.synchronize()
    return tensor.numpy().tolist()


def upload(values, dtype="int32", device=0):
    return npu.get_device(device).tensor(np.array(values, dtype))


def unknown(shape, dtype="int32"):
    dev = npu.get_device()
    dev.default_stream.task("model", 1, writes=[tensor := dev.empty(shape, dtype)], run=pytest.fail)
    dev.synchronize()
    return tensor


def test_small_values_are_computed(sim):
    assert read(ops.equal(ops.add(upload([1, 2]), 1), 3)) == [False, True]
    assert kinds(sim) == []


def test_what_rests_on_an_unknown_value_reads_as_zeros_with_advice(sim):
    total = ops.add(ops.reduce_sum(upload(np.ones(5000), "float32")), 1)
    assert read(total) == 0
    assert kinds(sim) == ["unknown-value"]
    assert "total was never computed" in str(sim.findings[0])


def test_the_advice_can_be_allowed_and_is_strict_only_by_name():
    def main(strict):
        with npu.Simulation(values=False, strict=strict):
            with npu.allow("unknown-value"):
                read(unknown(2))
            read(unknown(2))

    main(strict=True)
    with pytest.raises(npu.CheckError) as caught:
        main(strict=["unknown-value"])
    assert caught.value.findings[0].count == 1


def test_a_move_keeps_the_state_of_each_element(sim):
    joined = ops.concat([upload([7, 8]), unknown(2)])
    assert read(ops.gather(joined, upload([1, 0]))) == [8, 7]
    assert kinds(sim) == []
    assert read(joined) == [7, 8, 0, 0]
    assert kinds(sim) == ["unknown-value"]


def test_pinned_memory_is_known_again_where_the_host_writes(sim):
    dev, host = npu.get_device(), npu.pinned(np.int32([1, 2, 3, 4]))
    dev.default_stream.memcpy(host[1:3], unknown(2))
    dev.synchronize()
    host.numpy()[1] = 9
    assert (host.numpy()[:2].tolist(), kinds(sim)) == ([1, 9], [])
    assert (host.numpy().tolist(), kinds(sim)) == ([1, 9, 0, 4], ["unknown-value"])


@pytest.mark.parametrize(("row", "expected"), [(0, []), (5, ["race"])])
def test_a_gather_from_a_large_table_is_judged_by_its_known_indices(sim, row, expected):
    cache, dev = unknown((8, 2**20), "float32"), npu.get_device()
    table = upload([5, 6])
    dev.stream().fill(cache[row], 0)
    ops.gather(cache, table)
    assert kinds(sim) == expected


def test_an_unknown_index_invents_no_race(sim):
    cache, table = unknown((8, 64), "float32"), unknown(2)
    npu.get_device().stream().fill(cache[0], 0)
    ops.gather(cache, table)
    assert kinds(sim) == []


def test_a_collective_is_known_only_if_every_input_is(sim):
    group = npu.group([0, 1])
    known, mixed = [upload([1]), upload([2], device=1)], [unknown(1), upload([2], device=1)]
    for tensor in known + mixed:
        group.all_reduce(tensor)
    assert [read(each) for each in known + mixed] == [[3], [3], [0], [0]]


def test_a_replay_computes_from_what_is_known_at_that_time(sim):
    stream, x = npu.get_device().stream(), upload([1])
    with stream.capture() as graph:
        y = ops.add(x, 1, stream=stream)
    results = []
    for source in (upload([5]), unknown(1), upload([7])):
        stream.memcpy(x, source)
        stream.replay(graph)
        results += read(y)
    assert results == [6, 0, 8]


def test_an_operator_of_the_program_is_skipped(sim):
    @operator(lambda problem: problem["x"])
    def stub(x):
        raise AssertionError

    assert read(stub(upload([1]))) == [0]


@pytest.mark.parametrize("width", [64, 4096])
def test_a_kernel_whose_scalars_feed_arithmetic_takes_its_true_time(width):
    def run(values):
        with npu.Simulation(values=values) as sim:
            x = upload(np.ones((4, width)), "float32")
            library.softmax[4](x, y := x.device.empty(x.shape, x.dtype))
            assert kinds(sim) == []
            return sim.now_ns, read(y)[0][0]

    assert run(False) == (run(True)[0], 1 / 64 if width == 64 else 0)


@kernel
def mark_rows(core, table, out):
    core.set(out, (int(core.get(table, core.index)), 0), 1)


def test_a_kernel_follows_known_indices(sim):
    out = upload(np.zeros((3, 64)))
    mark_rows[2](upload([2, 0]), out)
    assert (read(out[:, 0]), kinds(sim)) == ([1, 0, 1], [])
    mark_rows[2](upload([1, 1]), out)
    assert kinds(sim) == ["core-race"]


def test_a_kernel_that_an_unknown_index_steers_gets_only_advice(sim):
    out = npu.get_device().empty((3, 64), "int32")
    mark_rows[2](unknown(2), out)
    ops.add(out, 1)
    assert kinds(sim) == ["unknown-value"]


def test_a_kernel_that_tests_an_unknown_float_gets_advice(sim):
    @kernel
    def branch(core, x):
        if 1 / core.get(x) + 1 > 0:
            core.scalar_work(100)

    branch[1](unknown(1, "float32"))
    assert kinds(sim) == ["unknown-value"]


def random_program(seed, values):
    """Give each element of some tensors, and whether reading it got advice."""
    rng = random.Random(seed)
    with npu.Simulation(values=values, check="collect") as sim:
        stream = npu.get_device().default_stream
        tensors = [upload(rng.sample(range(1, 99), 8)) for _ in range(3)]

        def part(size):
            step = rng.choice([1, 2])
            start = rng.randrange(8 - (size - 1) * step)
            return rng.choice(tensors)[start : start + (size - 1) * step + 1 : step]

        for _ in range(12):
            size = rng.choice([1, 2, 4])
            match rng.randrange(6):
                case 0:
                    stream.task("model", 1, writes=[part(1)], run=lambda out: out.fill(50))
                case 1:
                    stream.fill(part(size), rng.randrange(1, 9))
                case 2:
                    stream.memcpy(part(size), ops.add(part(size), part(size)))
                case 3:
                    tensors.append(ops.concat([part(4), part(4)]))
                case 4:
                    tensors.append(ops.gather(part(4), upload(rng.choices(range(4), k=8))))
                case 5:
                    stream.memcpy(host := npu.pinned_empty(size, "int32"), part(size))
                    stream.memcpy(part(size), host)
            stream.synchronize()
        seen = []
        for element in (tensor[at] for tensor in tensors for at in range(8)):
            before = sum(finding.count for finding in sim.findings)
            seen.append((read(element), sum(each.count for each in sim.findings) > before))
        return seen


def test_each_element_is_either_true_or_a_zero_with_advice():
    advised = total = 0
    for seed in range(30):
        for (true, _), (value, has_advice) in zip(
            random_program(seed, True), random_program(seed, False), strict=True
        ):
            assert value == (0 if has_advice else true)
            advised, total = advised + has_advice, total + 1
    assert 0.02 < advised / total < 0.3
