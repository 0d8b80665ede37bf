"""Captured graphs: their pools, random numbers and updates."""

import copy
import threading

import pytest
import torch
import torch_npu
from torch.utils.checkpoint import checkpoint

import npuloop as npu

pytestmark = pytest.mark.npu(check="collect")


def capture(function, pool=None):
    with torch.npu.graph(graph := torch.npu.NPUGraph(), pool=pool):
        result = function()
    return graph, result


def chain(x):
    for _ in range(16):
        x = x + 1
    return x


@pytest.mark.npu(values=False)
@pytest.mark.parametrize(("is_shared", "mebibytes"), [(True, 40), (False, 100)])
def test_a_capture_reuses_its_own_blocks_and_those_of_a_shared_pool(is_shared, mebibytes):
    x, pool = torch.ones(2**20, device="npu"), torch.npu.graph_pool_handle()
    graphs = [capture(lambda: chain(x), pool if is_shared else None)[0] for _ in range(4)]
    assert torch.npu.memory_reserved() == mebibytes << 20
    graphs.clear()
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 20 << 20


@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_replay_that_overwrites_a_live_tensor_of_its_pool(found, is_in_order):
    x = torch.ones(256, device="npu")
    first, _kept = capture(lambda: x * 7 + 1)
    second, doubled = capture(lambda: x * 2, first.pool())
    for graph in (first, second) if is_in_order else (second, first):
        graph.replay()
    assert doubled[0].item() == (2 if is_in_order else 7)
    assert found() == ([] if is_in_order else ["use-after-free"])


def test_a_replay_into_a_weak_alias_whose_tensor_has_gone(found):
    x, out = torch.ones(256, device="npu"), torch.empty(256, device="npu")
    graph, _ = capture(lambda: torch.neg(x, out=out).shape)
    alias = torch_npu._C._weak_ref_tensor(out)
    graph.replay()
    assert (alias[0].item(), found()) == (-1, [])
    out = None
    graph.replay()
    assert found() == ["use-after-free"]


def test_replays_draw_the_numbers_that_eager_calls_would():
    generator = torch.Generator("npu")

    def draw():
        return torch.rand(3, device="npu") + torch.rand(3, device="npu", generator=generator)

    def seeded(step):
        torch.npu.manual_seed(5)
        generator.manual_seed(6)
        return [step().tolist() for _ in range(3)]

    graph, drawn = capture(draw)
    replayed = seeded(lambda: graph.replay() or drawn)
    assert replayed == seeded(draw)
    assert replayed[0] != replayed[1]


def test_a_generators_state_can_be_saved_and_restored():
    state = torch.npu.get_rng_state()
    first = torch.rand(3, device="npu").tolist()
    torch.npu.set_rng_state(state)
    assert torch.rand(3, device="npu").tolist() == first


@pytest.mark.parametrize("waits", [True, False])
def test_a_task_update_reaches_a_queued_replay_only_if_the_replay_waits(waits):
    x, out = torch.ones(4, device="npu"), torch.zeros(4, device="npu")
    updated, updating = torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        if waits:
            updated.wait()
        torch.npu.graph_task_group_begin(stream := torch.npu.current_stream())
        torch.mul(x, 2, out=out)
        handle = torch.npu.graph_task_group_end(stream)
    graph.replay()
    with updating:
        torch.npu._sleep(10**6)
        torch.npu.graph_task_update_begin(updating, handle)
        torch.mul(x, 5, out=out)
        torch.npu.graph_task_update_end(updating)
        updated.record()
    assert out[0].item() == (5 if waits else 2)


def test_a_second_capture_into_one_graph_is_advice(found):
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    for factor in (2, 3):
        with torch.npu.graph(graph):
            y = x * factor
    graph.replay()
    assert (y.tolist(), found()) == ([3, 3], ["chip-refuses"])


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_global_capture_refuses_another_threads_blocking_copy(mode):
    x, errors = torch.zeros(2, device="npu"), []

    def upload():
        try:
            x.copy_(torch.ones(2))
        except npu.CaptureError as error:
            errors.append(str(error))

    with torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode=mode):
        (thread := threading.Thread(target=upload)).start()
        thread.join()
    assert ['capture_error_mode="thread_local"' in each for each in errors] == [True] * (
        mode == "global"
    )


def test_graphed_modules_train_as_eager_ones_do(found):
    torch.manual_seed(0)
    eager = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).npu()
    graphed = copy.deepcopy(eager)
    samples = [(torch.zeros(3, size, device="npu", requires_grad=size == 8),) for size in (4, 8)]
    graphed[0], graphed[2] = torch.npu.make_graphed_callables(
        (graphed[0], graphed[2]), tuple(samples)
    )
    for x in torch.randn(3, 3, 4).npu():
        for model in (eager, graphed):
            model.zero_grad()
            model(x).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(list(graphed.parameters()), list(eager.parameters()))
    assert "race" not in found()


def test_a_checkpointed_dropout_draws_the_same_again_within_a_replay():
    x = torch.ones(64, device="npu", requires_grad=True)

    def step():
        y = checkpoint(lambda t: torch.nn.functional.dropout(t) * 1, x, use_reentrant=False)
        return y, *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = capture(step)
    graph.replay()
    first = y.tolist()
    graph.replay()
    assert first != y.tolist() == gradient.tolist()
