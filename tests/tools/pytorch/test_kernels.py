"""The kernels that an operator launches, and the task queue that launches them."""

import pytest
import torch
import torch_npu  # noqa: F401
from torch import nn

import npuloop as npu


def kernels_of(program, **options):
    """Return the kernels that `program` launches after its first `yield`."""
    with npu.Simulation(**options) as sim:
        steps = program()
        next(steps)
        torch.npu.synchronize()
        start_ns = sim.now_ns
        next(steps, None)
    return [span for span in sim.trace.select(kind="kernel") if span.start_ns >= start_ns]


@pytest.mark.parametrize(
    "function, names",
    [
        (lambda x: x + x, "add"),
        (lambda x: x.t() + x, "Transpose add"),
        (lambda x: x[:, :8].exp(), "Slice exp"),
        (lambda x: x[0].expand(64, 64).exp(), "BroadcastTo exp"),
        (lambda x: x[:, :8].zero_(), "zero_ ViewCopy"),
        (lambda x: x.t() @ x, "mm"),
        (lambda x: x.view(torch.int32) * x, "Cast mul"),
        (lambda x: nn.functional.dropout(x), "GenBitMask native_dropout"),
        (lambda x: torch._foreach_mul_([x[0], x[1]], 2), "_foreach_mul_"),
        (lambda x: torch._foreach_mul_([x[0], x[1].view(torch.int32)], 2), "mul mul"),
        (
            lambda x: nn.functional.conv2d(x.view(1, 4, 32, 32), x.view(16, 4, 8, 8)),
            "TransData TransData convolution TransData",
        ),
    ],
)
def test_an_operator_launches_what_torch_npu_launches(function, names):
    def program():
        x = torch.ones(64, 64, device="npu")
        yield
        function(x)

    assert [span.name for span in kernels_of(program)] == names.split()


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_an_optimizer_on_foreach_kernels_has_the_values_of_the_cpu(make):
    def train(device):
        weights = [torch.arange(size, device=device).float().requires_grad_() for size in (3, 5)]
        optimizer = make(weights, lr=0.1, weight_decay=0.1)
        for _ in range(3):
            sum(each.square().sum() for each in weights).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
        return [each.detach().cpu() for each in weights]

    with npu.Simulation() as sim:
        torch.testing.assert_close(train("npu"), train("cpu"))
    assert any(span.name.startswith("_foreach_") for span in sim.trace.select(kind="kernel"))
    assert not sim.findings


@pytest.mark.npu
def test_a_foreach_kernel_moves_the_version_counter():
    x = torch.ones(4, device="npu", requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        torch._foreach_add_([y], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def alexnet():
    def stage(channels, filters, size, pools, **options):
        return (
            nn.Conv2d(channels, filters, size, **options),
            nn.ReLU(True),
            *[nn.MaxPool2d(3, 2)] * pools,
        )

    return nn.Sequential(
        *stage(3, 64, 11, True, stride=4, padding=2),
        *stage(64, 192, 5, True, padding=2),
        *stage(192, 384, 3, False, padding=1),
        *stage(384, 256, 3, False, padding=1),
        *stage(256, 256, 3, True, padding=1),
        nn.AdaptiveAvgPool2d(6), nn.Flatten(),
        nn.Dropout(), nn.Linear(9216, 4096), nn.ReLU(True),
        nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(True),
        nn.Linear(4096, 1000),
    )  # fmt: skip


def test_a_step_of_alexnet_takes_as_long_as_the_kernels_of_a_real_one():
    def program():
        with torch.device("npu"):
            model, images = alexnet(), torch.ones(32, 3, 224, 224)
            labels = torch.zeros(32, dtype=torch.long)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        while True:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            yield

    kernels = kernels_of(program, values=False)
    assert sum(span.duration_ns for span in kernels) == pytest.approx(8.8e6, rel=0.2)


def small_operators(count):
    with npu.Simulation() as sim:
        x = torch.ones(8, device="npu")
        for _ in range(count):
            x.neg_()
        returned_ns = sim.now_ns
        torch.npu.synchronize()
    return sim.trace, returned_ns


def test_a_call_returns_before_the_task_queue_has_launched_it():
    (short, short_ns), (long, long_ns) = small_operators(10), small_operators(110)
    assert (long_ns - short_ns) / 100 == pytest.approx(4000, rel=0.05)
    assert (long.duration_ns - short.duration_ns) / 100 == pytest.approx(17_000, rel=0.05)


@pytest.mark.parametrize("setting", [("TASK_QUEUE_ENABLE", "0"), ("ASCEND_LAUNCH_BLOCKING", "1")])
def test_the_task_queue_can_be_turned_off(monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert (small_operators(110)[1] - small_operators(10)[1]) / 100 == 15_700


def test_the_streams_of_a_device_share_its_task_queue_but_are_not_ordered_by_it():
    with npu.Simulation(check="collect") as sim:
        x = torch.ones(8, device="npu")
        torch.npu.synchronize()
        for stream in (torch.npu.Stream(), torch.npu.Stream()):
            with torch.npu.stream(stream):
                x.neg_()
    first, second = sim.trace.select(name="neg_")
    assert second.queued_ns - first.queued_ns == second.launch_ns
    assert [finding.kind for finding in sim.findings] == ["race"]


def test_explain_and_what_if_know_the_task_queue():
    trace, _ = small_operators(200)
    explanation = trace.explain()
    queued_ns = sum(
        s.end_ns - s.start_ns for s in explanation.critical_path if "task queue" in s.name
    )
    assert queued_ns > 0.9 * trace.duration_ns
    assert explanation.changes[0].gain_ns == pytest.approx(trace.duration_ns / 2, rel=0.05)
    assert trace.what_if({}).duration_ns == trace.duration_ns
    assert trace.what_if({}, host_scale=2).duration_ns == pytest.approx(2 * trace.duration_ns, 0.02)


def test_work_after_an_abort_does_not_wait_for_the_discarded_launches():
    with npu.Simulation() as sim:
        x = torch.ones(8, device="npu")
        for _ in range(20):
            x.neg_()
        npu.get_device().default_stream.abort()
        x.zero_()
    (call,), (kernel,) = sim.trace.select(name="aten::zero_"), sim.trace.select(name="zero_")
    assert kernel.start_ns == call.end_ns + kernel.launch_ns
    assert sim.trace.what_if({}).duration_ns == sim.trace.duration_ns


@pytest.mark.npu
def test_a_foreach_call_raises_torchs_errors_at_once():
    with torch.inference_mode():
        frozen = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="inference tensor"):
        torch._foreach_add_([frozen], 1)
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch._foreach_mul_([torch.ones(4, device="npu")], 1j)


def test_a_what_if_keeps_a_native_operator_after_the_malloc_of_its_output():
    with npu.Simulation(values=False) as sim:
        x = torch.ones(2**24, device="npu")
        torch.npu.synchronize()
        npu.ops.add(x, x)
    assert sim.trace.what_if({}).duration_ns == sim.trace.duration_ns


@pytest.mark.npu
def test_a_host_function_that_runs_during_a_launch_has_torchs_function_modes():
    def note_a_device(devices):
        with torch.device("meta"):
            devices.append(torch.empty(1).device.type)

    x, devices = torch.ones(4, device="npu"), []
    for _ in range(3):
        x.neg_()
    torch.npu._launch_host_func(torch.npu.current_stream(), note_a_device, devices)
    while not devices:
        x.neg_()
    assert devices == ["meta"]
