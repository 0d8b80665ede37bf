import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu

MIB = 2**20


@pytest.mark.parametrize(
    ("chip", "size", "policy", "reserved"),
    [
        ("910B2", 1, "huge_first", 64),
        ("910B2", 32, "huge_first", 64),
        ("910B2", 33, "huge_first", 96),
        ("950PR", 33, "huge_first", 64),
        ("910B2", MIB, "huge_first", MIB + 32),
        ("910B2", MIB + 1, "huge_first", 2 * MIB),
        ("910B2", 2 * MIB, "huge_first_p2p", 4 * MIB),
        ("910B2", 1, "huge_only", 2 * MIB),
        ("910B2", 3 * MIB, npu.MallocPolicy.NORMAL_ONLY, 3 * MIB + 32),
        ("910B2", 2**30, 6, 2**30),
    ],
)
def test_padding_and_pages(chip, size, policy, reserved):
    with npu.Simulation(chip) as sim:
        tensors = [npu.get_device().empty(size, np.uint8, policy=policy) for _ in range(2)]
        assert sim.stats.memory_bytes == 2 * reserved
        assert [tensor.address % 64 for tensor in tensors] == [0, 0]
        assert tensors[1].address >= tensors[0].address + reserved


def test_huge_first_falls_back_where_huge_only_fails(dev):
    held = dev.empty(62 * MIB, np.uint8, policy="normal_only")
    with pytest.raises(npu.OutOfMemoryError, match=r"'x' needs 2 MiB .* of 64 MiB is free") as oom:
        dev.empty(MIB + 1, np.uint8, "x", policy="huge_only")
    assert oom.value.code == 207001
    small = dev.empty(MIB + 1, np.uint8)
    assert npu.current().stats.memory_bytes == held.nbytes + 32 + small.nbytes + 31 + 32


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_what_was_never_written_is_nan(simulate, dtype, size):
    def program(dev):
        x = dev.empty((size, 2), dtype)
        dev.default_stream.fill(x[3::1001, 1], 7)
        dev.synchronize()
        expected = np.full((size, 2), np.nan, np.float32)
        expected[3::1001, 1] = 7
        for part in (np.s_[:5], np.s_[...]):
            np.testing.assert_array_equal(x[part].numpy().astype(np.float32), expected[part])

    simulate(program)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak RAM")
def test_host_ram_follows_what_is_written():
    program = """
import numpy as np, npuloop as npu
with npu.Simulation(check="collect"):
    dev = npu.get_device()
    x = dev.empty((60, 2**28), np.float32)
    dev.default_stream.fill(x[:, 12345], 2)
    dev.synchronize()
    assert x[:, 12345].numpy().sum() == 120 and np.isnan(x[59, -9:].numpy()).all()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 150_000  # KiB
