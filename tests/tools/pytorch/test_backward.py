"""Each node of a backward pass runs on the stream of its forward, with the engine's own waits."""

import pytest
import torch
import torch_npu  # noqa: F401
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.npu(check="collect", explore=3)


def on(stream, function, *inputs):
    """The pattern from PyTorch's notes on streams."""
    main = torch.npu.current_stream()
    stream.wait_stream(main)
    with stream:
        result = function(*inputs)
    for each in inputs:
        each.record_stream(stream)
    main.wait_stream(stream)
    result.record_stream(main)
    return result


def test_a_node_runs_on_the_stream_of_its_forward(sim, found):
    x, side = torch.ones(4, device="npu", requires_grad=True), torch.npu.Stream()
    on(side, torch.tanh, x.sigmoid()).sum().backward()
    assert found() == []
    streams = [sim.trace.select(name=f"{name}_backward")[0].stream for name in ("tanh", "sigmoid")]
    assert streams == ["side", "default"]


PROGRAMS = {
    "a branch": lambda x, a, b: on(a, lambda t: (t * 2).tanh() * 3, x),
    "two branches whose gradients are summed": lambda x, a, b: (
        on(a, torch.sin, y := x.exp()) + on(b, torch.cos, y) + y
    ),
    "a chain": lambda x, a, b: on(b, torch.sin, on(a, torch.exp, x)),
    "a leaf that two streams use": lambda x, a, b: on(a, torch.sin, x) * on(b, torch.cos, x),
    "a checkpoint": lambda x, a, b: on(
        a, lambda t: checkpoint(torch.sin, t, use_reentrant=True), x
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("uses_grad", [False, True])
def test_a_correct_program_has_no_race_and_the_right_gradient(found, name, uses_grad):
    x = torch.linspace(0, 1, 64, device="npu", requires_grad=True)
    main, streams = torch.npu.current_stream(), (torch.npu.Stream(), torch.npu.Stream())
    (expected,) = (
        torch.autograd.grad(PROGRAMS[name](x * 1, main, main).sum(), x)
        if name != "a checkpoint"
        else (x.cos(),)
    )
    for _ in range(3):
        x.grad = None
        loss = PROGRAMS[name](x, *streams).sum()
        if uses_grad and name != "a checkpoint":
            (gradient,) = torch.autograd.grad(loss, x)
        else:
            loss.backward()
            gradient = x.grad
        torch.testing.assert_close(gradient, expected)
        for stream in streams:
            with stream:
                torch.zeros(64, device="npu")
    assert [kind for kind in found() if kind != "broad-wait"] == []


@pytest.mark.parametrize("waits_for_current", [True, False])
def test_a_leafs_hook_runs_on_the_stream_on_which_its_node_was_made(found, waits_for_current):
    weight, bucket = torch.ones(4, device="npu", requires_grad=True), torch.zeros(4, device="npu")
    setup, sender = torch.npu.Stream(), torch.npu.Stream()
    torch.npu.synchronize()
    with setup:
        node = weight.expand_as(weight).grad_fn.next_functions[0][0]

    def send(*_):
        bucket.add_(weight.grad)
        sender.wait_stream(
            torch.npu.current_stream() if waits_for_current else torch.npu.default_stream()
        )
        with sender:
            bucket.sum()

    node.register_hook(send)
    weight.sin().sum().backward()
    assert found() == ([] if waits_for_current else ["race"])
