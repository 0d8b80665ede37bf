import asyncio
import json

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops


def diamond(dev, join=True):
    main, side, x = dev.stream("main"), dev.stream("side"), dev.empty((2, 4), np.int8, "x")
    with main.capture() as graph:
        side.wait(main)
        side.task("right", 30, writes=[x[1]])
        main.task('le"ft', 10, writes=[x[0]])
        if join:
            main.wait(side)
        main.task("both", 5, reads=[x])
        if not join:
            main.wait(side)
    return graph, x


@pytest.mark.parametrize("values", [True, False])
def test_forks_run_side_by_side_after_one_host_call(simulate, times, values):
    def program(dev):
        graph, _x = diamond(dev)
        for _ in range(2):
            dev.default_stream.replay(graph)
        graph.destroy()
        assert npu.current().now_ns == 72_000
        with pytest.raises(npu.ArgumentError, match="destroyed"):
            dev.default_stream.replay(graph)

    sim = simulate(program, {"replay_call_ns": 2000}, values=values)
    assert times(sim, stream="side", kind="kernel") == [(2, 32), (37, 67)]
    assert times(sim, stream="default", name="both") == [(32, 37), (67, 72)]
    assert sim.findings == []


def test_a_launch_bound_loop_speeds_up():
    def duration(captured):
        with npu.Simulation() as sim:
            dev = npu.get_device()
            s, x = dev.stream(), dev.tensor(np.zeros(16, np.float32))

            def step():
                for _ in range(50):
                    ops.add(x, 1, out=x, stream=s)

            with s.capture() as graph:
                step()
            start = sim.now_ns
            for _ in range(60):  # more tasks than a queue holds
                s.replay(graph) if captured else step()
            s.synchronize()
            assert x.numpy()[0] == 3000
            return sim.now_ns - start

    assert duration(False) > 8 * duration(True)


def test_json_and_graphviz(dev):
    graph, _ = diamond(dev)
    nodes = json.loads(graph.to_json())["nodes"]
    assert [(node["name"], node["stream"], node["after"]) for node in nodes] == [
        ("record", "main", []),
        ("wait", "side", [0]),
        ("right", "side", [1]),
        ('le"ft', "main", [0]),
        ("record", "side", [2]),
        ("wait", "main", [3, 4]),
        ("both", "main", [5]),
    ]
    assert '3 [label="le\\"ft\\nmain' in graph.to_dot()
    assert graph.to_dot().count(" -> ") == 7


def test_races_in_a_graph_and_with_one_are_fixed_in_the_right_place(simulate):
    def inside(dev):
        graph, _x = diamond(dev, join=False)
        dev.stream("main").replay(graph)

    def outside(dev):
        graph, x = diamond(dev)
        dev.stream("other").task("early", 1, writes=[x[1]])
        dev.stream("player").replay(graph)

    [within], against = simulate(inside).findings, simulate(outside).findings[0]
    assert (
        within.fix == f"before {within.sites[1].rpartition('/')[2]}, add main.wait(side.record())"
    )
    line = outside.__code__.co_firstlineno + 3
    assert against.fix == f"before test_graphs.py:{line}, add player.wait(other.record())"


def test_what_a_capture_allocates_lives_as_long_as_its_graph(dev):
    s, x = dev.stream(), dev.tensor(np.ones(8, np.float32))
    with s.capture() as graph:
        ops.add(ops.add(x, 1, stream=s), 1, out=x, stream=s)
        event = s.record()
    s.replay(graph)
    s.synchronize()
    assert (npu.current().stats.memory_bytes, npu.current().findings) == (128, [])
    del graph
    assert (npu.current().stats.memory_bytes, event.device) == (64, dev)


def test_an_update_reaches_a_replay_that_is_already_queued(simulate):
    def program(dev):
        s, updater, updated = dev.stream(), dev.stream(), dev.event(external=True)
        x = dev.tensor(np.zeros(1, np.float32))
        with s.capture() as graph:
            s.wait(updated)
            s.reset(updated)
            with s.task_group() as group:
                ops.add(x, 1, out=x, stream=s)
        for step in (10, 100):
            s.replay(graph)
            with updater.update(group):
                ops.add(x, step, out=x, stream=updater)
            updater.record(updated)
            s.synchronize()
        assert x.numpy()[0] == 110

    assert simulate(program).findings == []


def link_two_captures(dev, s, graph):
    other = dev.stream()
    with other.capture():
        other.wait(s)


def nest_groups(dev, s, graph):
    with s.task_group(), s.task_group():
        pass


def copy_in_a_group(dev, s, graph):
    with s.task_group():
        s.record()


ILLEGAL = {
    107026: lambda dev, s, graph: dev.default_stream.replay(graph),
    107027: lambda dev, s, graph: s.capture().__enter__(),
    107028: lambda dev, s, graph: s.record().synchronize(),
    107030: lambda dev, s, graph: dev.empty(1, int).numpy(),
    107031: lambda dev, s, graph: dev.default_stream.wait(s),
    107032: link_two_captures,
    107033: nest_groups,
    207000: lambda dev, s, graph: dev.default_stream.capture().__enter__(),
    507009: copy_in_a_group,
}


@pytest.mark.parametrize("code", ILLEGAL)
def test_an_illegal_step_names_both_lines_and_leaves_the_stream_clean(dev, code):
    s = dev.stream()
    with pytest.raises(npu.CaptureError, match=f"error {code}") as raised, s.capture() as graph:
        ILLEGAL[code](dev, s, graph)
    assert raised.value.code == code
    assert [site.rpartition(":")[0] for site in raised.value.sites] == [__file__] * 2
    with pytest.raises(npu.ArgumentError, match="its capture failed"):
        s.replay(graph)
    s.task("runs", 3)
    dev.synchronize()
    assert npu.current().now_ns == 3000


def test_linking_two_captures_invalidates_both(dev):
    s = dev.stream()
    with pytest.raises(npu.CaptureError, match="error 507903"), s.capture():
        with pytest.raises(npu.CaptureError, match="error 107032"):
            link_two_captures(dev, s, None)
        s.task("too late", 1)


@pytest.mark.parametrize(
    ("mode", "here", "elsewhere"),
    [("global", False, False), ("thread_local", False, True), ("relaxed", True, True)],
)
def test_capture_modes(simulate, mode, here, elsewhere):
    def allowed():
        try:
            return npu.get_device().tensor([1]).size == 1
        except npu.CaptureError:
            return False

    async def program(dev):
        with dev.stream().capture(mode):
            assert (allowed(), await asyncio.to_thread(allowed)) == (here, elsewhere)

    simulate(program)


def test_a_failure_on_a_fork_surfaces_on_the_stream_that_replayed(dev):
    graph, _x = diamond(dev)
    npu.current().faults.fail("right")
    dev.default_stream.replay(graph)
    with pytest.raises(npu.TaskError, match=r'side.task\("right"'):
        dev.default_stream.synchronize()


@pytest.mark.parametrize("dropped", ["old", "new"])
def test_only_the_tensor_that_an_updated_task_uses_must_live(simulate, dropped):
    def program(dev):
        s, tensors = dev.stream(), {name: dev.tensor([1], name) for name in ("old", "new")}
        with s.capture() as graph, s.task_group() as group:
            s.task("read", 1, reads=[tensors["old"]])
        s.task("busy", 100)
        with s.update(group):
            s.task("read", 1, reads=[tensors["new"]])
        del tensors[dropped]
        s.replay(graph)

    assert [f.kind for f in simulate(program).findings] == ["use-after-free"] * (dropped == "new")


def test_a_replay_takes_one_slot_of_the_queue(simulate):
    def program(dev):
        s = dev.stream()
        with s.capture() as graph:
            for _ in range(10):
                s.task("work", 1)
        queued = [s.replay(graph) or npu.current().now_ns for _ in range(4)]
        assert queued == [0, 0, 0, 10_000]

    simulate(program, {"queue_depth": 3})


def test_graphs_that_come_and_go_leave_no_workers_behind(dev):
    s, fork = dev.stream(), dev.stream()
    for _ in range(20):
        with s.capture() as graph:
            fork.wait(s)
            fork.task("work", 1)
            s.wait(fork)
        s.replay(graph)
    assert len(dev._runtime.workers) == 5
