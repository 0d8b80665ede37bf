import collections
import copy
import functools
import operator

import numpy as np
import pytest

import npuloop as npu

READS = {
    "element": lambda v: v[1, 2],
    "slice": lambda v: v[1:][0].sum(),
    "mask": lambda v: v[np.arange(4) == 1],
    "ufunc": lambda v: v + 1,
    "reduction": lambda v: v.mean(axis=0),
    "function": lambda v: np.array_equal(v, 0),
    "in a list": lambda v: np.concatenate([np.ones((1, 3)), v]),
    "tolist": lambda v: v.tolist(),
    "copy": lambda v: v.copy(),
    "deepcopy": copy.deepcopy,
    "astype": lambda v: v.astype(int),
    "argmax": lambda v: v.argmax(),
    "item": lambda v: v.item(4),
    "iteration": lambda v: list(v[:, 0]),
    "a view by function": lambda v: np.split(np.transpose(v), 3)[1].max(),
    "a reshape that copies": lambda v: v.T.reshape(-1),
    "matmul": lambda v: np.ones(4) @ v,
    "str": str,
    "an empty result": lambda v: np.nonzero(v),
    "in a deque": lambda v: np.stack(collections.deque([v, v])),
    "a field": lambda v: v.view([("a", "f4"), ("b", "f8")])["a"].sum(),
    "a masked sum": lambda v: v.sum(axis=1, where=np.array([True, False, True])),
    "dev.tensor": lambda v: npu.get_device().tensor(v),
}
WRITES = {
    "assignment": lambda v: operator.setitem(v, (1, 0), 5),
    "fancy assignment": lambda v: operator.setitem(v, [1, 3], 5),
    "in place": lambda v: operator.iadd(v, 1),
    "out": lambda v: np.multiply(np.ones(3), 2, out=v[1]),
    "at": lambda v: np.add.at(v, [1], 1),
    "fill": lambda v: v.reshape(-1)[3:].fill(1),
    "copyto": lambda v: np.copyto(v, 1),
}
HARMLESS = {
    "views": lambda v: (v[1], v.T, v.reshape(2, 6), np.ravel(v), v.astype(v.dtype, copy=False)),
    "shape": lambda v: (len(v), np.shape(v), np.zeros_like(v), repr(v), v.nbytes),
    "other rows": lambda v: (v[0].sum(), v[[0, 2]], v[2:].fill(1), np.take(v, [0], axis=0)),
    "masked": lambda v: np.add(v, 1, out=v, where=(np.arange(4) != 1)[:, None]),
    "a copy": lambda v: v[0].copy().fill(3),
}


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("direction", ["upload", "download", "awaited"])
@pytest.mark.parametrize("use", READS | WRITES | HARMLESS)
def test_the_host_against_a_copy_of_row_1(kinds, use, direction, values):
    async def program(dev):
        h, x = npu.pinned(np.zeros((4, 3), np.float32)), dev.tensor(np.ones(3, np.float32))
        view = h.numpy()
        dev.default_stream.memcpy(*((x, h[1]) if direction == "upload" else (h[1], x)))
        if direction == "awaited":
            await dev
        (READS | WRITES | HARMLESS)[use](view)

    races = {"upload": WRITES, "download": READS | WRITES, "awaited": {}}[direction]
    assert kinds(program, values=values) == ["host-race"] * (use in races)


@pytest.mark.parametrize("use", [use for use in READS | WRITES if use != "dev.tensor"])
def test_the_view_computes_as_numpy_does(dev, use):
    array = np.arange(12, dtype=np.float32).reshape(4, 3)
    view = npu.pinned(array).numpy()
    np.testing.assert_array_equal((READS | WRITES)[use](view), (READS | WRITES)[use](array))
    assert view.tolist() == array.tolist()


@pytest.mark.parametrize("when", ["before it runs", "after it ran", "after the wait"])
@pytest.mark.parametrize("view_first", [True, False])
def test_a_write_that_escapes_is_caught_by_its_effect(kinds, when, view_first):
    def program(dev):
        h, stream = npu.pinned(np.zeros(8, np.uint8)), dev.stream()
        view = h.numpy() if view_first else None
        stream.memcpy(dev.empty(8, np.uint8), h)
        npu.host_work(0 if when == "before it runs" else 500)
        if when == "after the wait":
            stream.synchronize()
        memoryview(np.asarray(h.numpy() if view is None else view))[3] = 9
        stream.synchronize()

    assert kinds(program) == ["host-race"] * (when != "after the wait")


def test_ordered_writes_to_a_source_are_not_blamed_on_the_host(kinds):
    def program(dev):
        h, x, s = npu.pinned(np.zeros(4)), dev.tensor(np.ones(4)), dev.stream()
        view = h.numpy()
        s.memcpy(h, x)
        s.memcpy(x, h)
        s.callback(lambda: view.fill(6))
        s.callback(lambda: np.asarray(view).fill(7))
        s.memcpy(x, view)  # still pinned, so no pageable copy
        s.synchronize()
        assert x.numpy().tolist() == [7] * 4

    assert kinds(program) == []


def test_the_host_races_with_a_pending_callback(kinds):
    def program(dev):
        h = npu.pinned(np.zeros(4))
        dev.default_stream.task("work", 50)
        dev.default_stream.callback(lambda: h.numpy().fill(1))
        np.sum(h)

    assert kinds(program) == ["host-race"]


def test_a_blocking_copy_waits_for_no_stream(simulate, lines):
    def program(dev):
        x, s = dev.empty(4, np.int8), dev.stream("s")
        s.task("write", 50, writes=[x])
        x.numpy()

    [finding] = simulate(program).findings
    assert (finding.kind, lines(finding)[1]) == ("host-race", "x.numpy()")
    assert "add await s" in finding.fix


@pytest.mark.parametrize(
    ("dtype", "write", "found"),
    [
        (np.float32, lambda v: None, True),
        (np.float32, lambda v: v[:3].fill(0), True),
        (np.float32, lambda v: np.asarray(v).fill(0), False),
        (np.int32, lambda v: np.asarray(v).fill(-1), False),
    ],
)
def test_uploading_pinned_memory_that_was_never_written(kinds, dtype, write, found):
    def program(dev):
        h = npu.pinned_empty(4, dtype)
        write(h.numpy())
        dev.default_stream.memcpy(dev.empty(4, dtype), h)

    assert kinds(program) == ["uninitialized"] * found


@pytest.mark.parametrize("host_writes", [True, False], ids=["host writes", "host reads"])
@pytest.mark.parametrize("before_release", [True, False], ids=["ordered", "racy"])
@pytest.mark.parametrize("hold", ["notify", "external event", "collective"])
def test_a_held_copy_follows_what_the_host_did_before_releasing_it(
    kinds, hold, before_release, host_writes
):
    """The copy is queued before the host's access, so only the later release can order the two."""

    def program(dev):
        held, x, h = dev.stream(), dev.tensor(np.zeros(4)), npu.pinned(np.zeros(4))
        view = h.numpy()
        if hold == "collective":
            group = npu.group([0, 1])
            group.all_reduce(x, stream=held)
            release = functools.partial(group.all_reduce, npu.get_device(1).tensor(np.zeros(4)))
        else:
            signal = dev.notify() if hold == "notify" else dev.event(external=True)
            held.wait(signal)
            release = functools.partial(dev.stream().record, signal)
        if host_writes:
            held.memcpy(x, h)
            access = functools.partial(view.fill, 1)
        else:
            held.memcpy(h, x)
            access = view.tolist
        for step in (access, release) if before_release else (release, access):
            step()

    assert kinds(program, devices=2) == ([] if before_release else ["host-race"])
