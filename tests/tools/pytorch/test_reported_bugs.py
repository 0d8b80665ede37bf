"""Faults from public reports, as scripts that never import npuloop. `fixed` is the only change."""

import re
import textwrap

import pytest

PRELUDE = """
import sys
import torch
import torch_npu
fixed = sys.argv[1] == "fixed"
big = torch.ones(1024, 1024).npu()
"""
PAIRS = {
    "an offload reads what compute still writes": (
        """
        compute = torch.npu.Stream()
        offload = torch.npu.Stream()
        host = torch.empty(1024, 1024, pin_memory=True)
        with torch.npu.stream(compute):
            block = big @ big
        if fixed:
            offload.wait_stream(compute)
        with torch.npu.stream(offload):
            host.copy_(block, non_blocking=True)
        offload.synchronize()
        """,
        ["race: block[0:1024, 0:1024]", "block = big @ big", "offload.wait_stream(compute)"],
    ),
    "two buckets and no back edge": (
        """
        reduction = torch.npu.Stream()
        buckets, sums = [torch.zeros(64, device="npu") for _ in range(2)], []
        for step in range(4):
            buckets[step % 2].fill_(step)
            if fixed:
                torch.npu.current_stream().wait_stream(reduction)
            reduction.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(reduction):
                sums.append(buckets[step % 2].sum())
        torch.npu.synchronize()
        """,
        ["is written on 'default' with no order after its read", "default_stream().wait_stream("],
    ),
    "only one of two producers is awaited": (
        """
        a, b, c = torch.npu.Stream(), torch.npu.Stream(), torch.npu.Stream()
        bucket = torch.empty(64, device="npu")
        with torch.npu.stream(a):
            bucket[:32].fill_(1)
        with torch.npu.stream(b):
            bucket[32:].fill_(2)
        c.wait_stream(b)
        if fixed:
            c.wait_stream(a)
        with torch.npu.stream(c):
            total = bucket.sum()
        torch.npu.synchronize()
        """,
        ["race: bucket[0:32]", "c.wait_stream(a)"],
    ),
    "the next step overwrites the source of an upload": (
        """
        staging, indices = torch.zeros(64).pin_memory(), torch.zeros(64, device="npu")
        view = staging.numpy()
        for step in range(2):
            big @ big
            view[:] = step
            indices.copy_(staging.clone().pin_memory() if fixed else staging, non_blocking=True)
        """,
        ["host-race", "view[:] = step", "default_stream().synchronize()"],
    ),
    "the host reads a download before it lands": (
        """
        product = big @ big
        counts = product[0].to("cpu", non_blocking=True)
        landed = torch.npu.Event()
        landed.record()
        if fixed:
            landed.synchronize()
        total = counts.sum().item()
        assert total == 2**20 or not fixed
        """,
        ["host-race: counts[0:1024]", "total = counts.sum().item()"],
    ),
    "a right wait, and no record_stream": (
        """
        side = torch.npu.Stream()
        for step in range(2):
            with torch.npu.stream(side):
                noise = torch.rand(4096, device="npu")
            torch.npu.current_stream().wait_stream(side)
            sample = (big @ big)[0, :1] + noise
            if fixed:
                noise.record_stream(torch.npu.current_stream())
            del noise
        """,
        ["reuses the pool block of noise", "noise.record_stream(torch.npu.default_stream())"],
    ),
    "an operator synchronises during a capture": (
        """
        experts, graph = torch.tensor([0, 2, 2], device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            if fixed:
                counts = (experts == torch.arange(3, device="npu")[:, None]).sum(1)
            else:
                counts = torch.bincount(experts)
        graph.replay()
        assert counts.tolist() == [1, 0, 2]
        """,
        ["aten::bincount (a hidden sync)", "107027", "with torch.npu.graph(graph):"],
    ),
    "a reload leaves the graph on the old weights": (
        """
        layer, graph = torch.nn.Linear(1024, 4, bias=False).npu(), torch.npu.NPUGraph()
        with torch.no_grad(), torch.npu.graph(graph):
            out = layer(big)
        new = torch.ones(4, 1024).npu()
        if fixed:
            layer.weight.data.copy_(new)
        else:
            layer.weight.data = new
        graph.replay()
        assert out[0, 0].item() == 1024 or not fixed
        """,
        ["use-after-free", "a graph keeps addresses", "layer.weight.data = new"],
    ),
    "an upload from pageable memory blocks": (
        """
        big @ big
        indices = torch.arange(64, pin_memory=fixed).to("npu", non_blocking=True)
        """,
        ["pageable-copy: a copy of 512 B", "needs a contiguous tensor from pin_memory()"],
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_reported_in_torchs_terms_and_its_fix_is_clean(cli, tmp_path, name):
    body, expected = PAIRS[name]
    (tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(body))
    status, _, report = cli("run", "program.py", "--strict", "--", "faulty")
    assert (status, [each for each in expected if each not in report]) == (1, []), report
    assert set(re.findall(r"(\w+)\.py:", report)) == {"program"}
    status, _, report = cli("run", "program.py", "--strict", "--", "fixed")
    assert status == 0, report
