"""Plans are cached. Each test makes two calls that differ in only one part of the cache's key."""

import pytest
import torch
import torch_npu  # noqa: F401

pytestmark = pytest.mark.npu


def assert_each_matches_the_cpu(function, *inputs):
    for x in inputs:
        torch.testing.assert_close(function(x.npu()).cpu(), function(x), check_stride=True)


def test_another_shape_gets_another_plan():
    assert_each_matches_the_cpu(torch.neg, torch.ones(2, 3), torch.ones(4, 3))


def test_other_strides_get_another_plan():
    x = torch.arange(9.0).reshape(3, 3)
    assert_each_matches_the_cpu(torch.neg, x, x.t())


def test_another_dtype_gets_another_plan():
    assert_each_matches_the_cpu(torch.neg, torch.ones(3), torch.ones(3, dtype=torch.int32))


def test_another_type_of_scalar_gets_another_plan():
    flags = torch.tensor([True, False]).npu()
    dtypes = [(flags * one).dtype for one in (True, 1, 1.0)]
    assert dtypes == [torch.bool, torch.int64, torch.float32]


def test_another_value_of_a_scalar_gets_another_plan():
    x = torch.ones(2, 3).npu()
    assert [x.sum(dim).tolist() for dim in (0, 1)] == [[2, 2, 2], [3, 3]]


def test_a_scalar_on_the_host_gets_another_plan_than_one_on_the_device(sim):
    x, two = torch.ones(2**16).npu(), torch.tensor(2.0)
    for operand in (two, two.npu()):
        x.remainder(operand)
    torch.npu.synchronize()
    from_host, from_device = sim.trace.select(name="remainder")
    assert from_host.detail.count("float32") < from_device.detail.count("float32")
