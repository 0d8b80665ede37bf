import gc

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops

MIB = 2**20


def in_use():
    return npu.current().stats.memory_bytes


def test_a_dropped_tensor_returns_once_its_work_is_done(dev):
    x = dev.empty(40 * MIB - 32, np.int8)
    dev.default_stream.task("write", 10, writes=[x[:1]])
    del x
    assert in_use() == 40 * MIB
    with pytest.raises(npu.OutOfMemoryError, match="40 MiB more returns once queued work is done"):
        dev.empty(40 * MIB, np.int8)
    dev.synchronize()
    stats = npu.current().stats
    assert (stats.memory_bytes, stats.peak_memory_bytes) == (0, 40 * MIB)
    counters = stats.device_memory
    assert (counters.apply_total, counters.apply_succ, counters.release_succ) == (2, 1, 1)


def test_a_view_keeps_its_allocation_and_free_is_immediate(dev):
    row = dev.empty((2, 16), np.int8)[0]
    x = dev.empty(32, np.int8)
    assert in_use() == 128
    x.free()
    assert (in_use(), row.size) == (64, 16)


def test_a_host_that_runs_ahead_does_not_exhaust_memory_with_dropped_outputs(simulate):
    def program(dev):
        x = dev.empty(4 * MIB, np.float32)
        dev.default_stream.fill(x, 0)
        for _ in range(20):
            x = ops.add(x, 1)

    assert len(simulate(program, values=False).trace.select(name="add")) == 20


def test_memory_in_reference_cycles_is_found_before_it_runs_out(dev):
    for _ in range(5):
        cycle = [dev.empty(20 * MIB, np.int8)]
        cycle.append(cycle)
    assert npu.current().stats.device_memory.apply_succ == 5


def test_the_cycle_collector_does_not_show_in_the_trace(simulate):
    def memory(collect):
        def program(dev):
            for _ in range(8):
                cycle = [dev.empty(10 * MIB, np.int8)]
                cycle.append(cycle)
                npu.host_work(1)
                if collect:
                    gc.collect(1)

        return simulate(program).trace.memory

    assert memory(True) == memory(False)
