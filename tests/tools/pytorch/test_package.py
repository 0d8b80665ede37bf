"""The names of `torch_npu`."""

import importlib
import re

import pytest
import torch
import torch_npu

import npuloop as npu

pytestmark = pytest.mark.npu
WAS_AVAILABLE_AT_IMPORT = torch.npu.is_available()


def test_skipif_sees_a_device_while_marked_tests_are_collected():
    assert WAS_AVAILABLE_AT_IMPORT


@pytest.mark.parametrize("module", [torch_npu, torch.npu, torch.npu.memory, torch_npu.profiler])
@pytest.mark.parametrize("name", ["no_such_name", "contextlib", "current_state", "private"])
def test_a_name_that_the_vendor_lacks_is_absent(module, name):
    assert not hasattr(module, name)


def test_a_module_that_the_vendor_lacks_cannot_be_imported():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_npu.no_such_module")


def test_each_way_to_a_name_gives_the_same_object():
    from torch.npu.amp import GradScaler
    from torch_npu.npu.mstx import mstx
    from torch_npu.npu.streams import Stream

    assert (GradScaler, mstx, Stream) == (
        torch.npu.amp.GradScaler,
        torch.npu.mstx,
        torch.npu.Stream,
    )
    assert torch_npu.npu is torch.npu


def test_what_is_not_modelled_raises_when_it_is_called():
    from torch_npu.contrib.function import npu_iou

    for function in (torch_npu.npu_hans_encode, torch.npu.stress_detect, npu_iou):
        with pytest.raises(npu.NpuError, match=f"{re.escape(function.__name__)} is not modelled"):
            function()
    with pytest.raises(npu.NpuError, match="NpuFusedAdam is not modelled"):

        class Optimizer(torch_npu.optim.NpuFusedAdam): ...


@pytest.mark.npu(devices=4)
def test_visible_devices_limit_the_count(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert torch.npu.device_count() == 2
