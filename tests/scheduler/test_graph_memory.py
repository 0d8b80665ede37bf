"""A graph keeps the memory that it needs, and no other."""

import gc
import weakref

import numpy as np
import pytest

import npuloop as npu

MIB = 2**20


def updatable(dev, stream):
    x = dev.empty(4, "float32")
    with stream.capture() as graph, stream.task_group() as group:
        stream.task("kernel", 1, writes=[x])
    return graph, group, x


def update_with_new_tensor(dev, stream, group):
    with stream.update(group):
        stream.task("kernel", 1, writes=[dev.empty(MIB, "uint8")])


@pytest.mark.parametrize("held_by", ["a long task", "an injected hang"])
def test_an_aborted_replay_does_not_keep_the_tensors_of_later_updates(dev, held_by):
    sim, stream = npu.current(), dev.stream()
    graph, group, _x = updatable(dev, stream)
    before = sim.stats.memory_bytes
    if held_by == "a long task":
        stream.task("long", 10_000)
    else:
        sim.faults.hang("kernel")
    stream.replay(graph)
    stream.abort()
    for _ in range(5):
        update_with_new_tensor(dev, stream, group)
        stream.synchronize()
    assert MIB <= sim.stats.memory_bytes - before < 2 * MIB  # only the latest update's
    graph.destroy()
    assert sim.stats.memory_bytes == before


def test_an_aborted_update_keeps_nothing(dev):
    sim, stream = npu.current(), dev.stream()
    graph, group, _x = updatable(dev, stream)
    before = sim.stats.memory_bytes
    stream.task("long", 10_000)
    tensor = dev.empty(MIB, "uint8")
    with stream.update(group):
        stream.task("kernel", 1, writes=[tensor], run=lambda _, kept=tensor: None)
    del tensor
    stream.abort()
    assert sim.stats.memory_bytes == before
    stream.replay(graph)
    stream.synchronize()
    assert sim.findings == []


def test_an_update_outlives_its_group_object(dev):
    stream = dev.stream()
    graph, group, _x = updatable(dev, stream)
    update_with_new_tensor(dev, stream, group)
    stream.synchronize()
    del group
    stream.replay(graph)
    stream.synchronize()
    assert npu.current().findings == []


@pytest.mark.parametrize("scope", ["capture", "update"])
def test_a_recording_does_not_keep_what_another_device_drops(scope):
    with npu.Simulation(devices=2) as sim:
        dev, other = npu.get_device(0), npu.get_device(1)
        stream = dev.stream()
        _graph, group, x = updatable(dev, stream)
        before = sim.stats.memory_bytes
        with stream.capture() if scope == "capture" else stream.update(group) as _kept:
            other.empty(MIB, "uint8")
            assert sim.stats.memory_bytes == before
            stream.task("kernel", 1, writes=[x])


def test_a_graph_keeps_another_devices_tensor_that_it_copies_to():
    with npu.Simulation(devices=2) as sim:
        dev = npu.get_device(0)
        stream, x = dev.stream(), dev.tensor(np.ones(4, "float32"))
        with stream.capture() as graph:
            stream.memcpy(npu.get_device(1).empty(4, "float32"), x)
        stream.replay(graph)
        stream.synchronize()
    assert sim.findings == []


@pytest.mark.parametrize("uses", ["run", "callback", "update", "kernel"])
def test_a_model_whose_graph_runs_its_own_method_is_no_leak(uses):
    models = weakref.WeakSet()

    class Model:
        def __init__(self, dev):
            models.add(self)
            self.stream = stream = dev.stream()
            self.weight = dev.tensor(np.ones(8, "float32"))
            with stream.capture() as self.graph:
                with stream.task_group() as self.group:
                    run = self.step if uses == "run" else None
                    stream.task("step", 5, writes=[self.weight], run=run)
                if uses == "callback":
                    stream.callback(self.step)
                if uses == "kernel":
                    npu.kernels.kernel(lambda core: self.step())[1](stream=stream)
            if uses == "update":
                with stream.update(self.group):
                    stream.task("step", 5, writes=[self.weight], run=self.step)
            stream.replay(self.graph)

        def step(self, *arrays):
            pass

    async def main():
        await Model(npu.get_device()).stream

    npu.run(main, strict=["leak"])
    gc.collect()
    assert not models
