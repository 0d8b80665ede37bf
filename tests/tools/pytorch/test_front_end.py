import asyncio
import copy
import importlib.util
import io
import pickle
import runpy
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch.utils.checkpoint import checkpoint

import npuloop as npu
from npuloop.tools.pytorch.operators import records

pytestmark = pytest.mark.npu(strict=["pageable-copy"])
EXAMPLES = Path(__file__).parents[3] / "examples"


def written(x):
    x[1:, ::2] = 7
    x.t()[0].mul_(2)
    x[torch.tensor([0, 2])] += 1
    return x.masked_fill_(x < 0, 0)


def out_and_resize(x):
    out = torch.add(x, 1, out=torch.empty(0, device=x.device))
    return out.resize_(30)[:24]


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


CASES = {
    "arithmetic": lambda x: (2 - x / 3).square() * torch.tensor(1.5) + x[0],
    "views": lambda x: x.t()[1:].unsqueeze(0).expand(2, -1, -1).reshape(-1).view(torch.int32),
    "in place": written,
    "out": out_and_resize,
    "several results": lambda x: torch.cat([each.float() for each in x.topk(2)]),
    "factories": lambda x: torch.arange(6, device=x.device) + torch.eye(4, 6, device=x.device),
    "dtypes": lambda x: x.half().to(torch.bfloat16).long() + x.bool(),
    "sized by values": lambda x: torch.cat([x[x > 0], x.nonzero()[0], x.long().unique()]),
    "empty": lambda x: x[:0].sum(0) + x[:0].clone().sum(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, x[:, :4] < 1),
    "decomposed attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "no meta kernel": lambda x: torch.histogram(x, 3, range=(0, 1))[0],
    "conjugated": lambda x: torch.fft.ifft(x),
    "written through a conjugate": lambda x: (x * 1j).conj().copy_(x * 2j).imag.clone(),
    "noise that is only written": lambda x: F.rrelu(x),
    "numbers from C++": lambda x: x.take_along_dim(x.argmax(1, True), 1),
    "harmless reads of fresh memory": lambda x: (
        F.pad(x.cummax(0)[0][None], (1,) * 4, "circular") + x.mv(x[0])[0]
    ),
    "deep copy": copy.deepcopy,
    "saved and loaded": saved_and_loaded,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "through DLPack": lambda x: torch.from_dlpack(x[1:].t()) + 1,
    "a number copied in": lambda x: x.copy_(3),
    "conjugate operands": lambda x: (x * (1 + 2j)) @ (x * (3 - 1j)).mH,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_values_are_the_cpus(name, mode):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    with mode():
        found = CASES[name](x.to("npu"))
        assert (found.device, type(found)) == (torch.device("npu:0"), torch.Tensor)
        torch.testing.assert_close(found.cpu(), CASES[name](x.clone()))


def test_a_transformer_layer_has_the_cpus_gradients():
    layer, x = (
        torch.nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True),
        torch.randn(2, 5, 16),
    )
    twin = copy.deepcopy(layer).npu()
    layer(x).square().sum().backward()
    twin(x.npu()).square().sum().backward()
    torch.testing.assert_close(
        [p.grad.cpu() for p in twin.parameters()], [p.grad for p in layer.parameters()]
    )


def test_a_prefetcher_gives_the_cpus_losses_and_overlaps(sim):
    example = runpy.run_path(str(EXAMPLES / "prefetch.py"))
    assert example["train"]("npu") == pytest.approx(example["train"]("cpu"), rel=1e-6)
    torch.npu.synchronize()
    uploads = sim.trace.select(stream="side", kind="copy")
    assert sim.trace.select(kind="kernel").overlap(uploads) > 0.5


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_generation_with_a_tiny_random_model(sim):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 99, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    prompt = torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=8).tolist()
    assert model.to("npu").generate(prompt.npu(), max_new_tokens=8).tolist() == expected
    assert (len(set(expected[0])) > 4, sim.findings) == (True, [])


def test_times_come_from_our_operators_or_are_marked_as_estimates(sim):
    x = torch.ones(256, 256).npu()
    (x @ x).cumsum(0)[0, 0].item()
    ours = npu.get_device().tensor(x.cpu().numpy())
    npu.ops.matmul(ours, ours)
    torch.npu.synchronize()
    mm, cumsum, matmul = (span.cost for span in sim.trace.select(kind="kernel"))
    assert (mm, cumsum.basis) == (matmul, "estimated")
    assert "aten::item (a hidden sync)" in [span.name for span in sim.trace.select(kind="blocked")]


def test_rows_of_a_cache_are_judged_one_by_one():
    cache, streams = torch.empty(4, 8, device="npu"), [torch.npu.Stream() for _ in range(2)]
    indices, rows = [torch.tensor([row], device="npu") for row in range(2)], []
    for index, stream in zip(indices, streams, strict=True):
        with torch.npu.stream(stream):
            cache[index] = torch.ones(8, device="npu")
            rows.append(cache[index])
    torch.npu.synchronize()
    assert torch.cat(rows).sum().item() == 16


def test_random_numbers_follow_the_seed_and_leave_the_cpus_alone():
    def draw():
        torch.manual_seed(1)
        on_device = torch.rand(2, 3, device="npu").tolist(), torch.rand(2, 3, device="npu").tolist()
        return *on_device, torch.rand(1).item()

    first, second, on_host = draw()
    torch.manual_seed(1)
    assert (on_host, first != second) == (torch.rand(1).item(), True)
    assert draw() == (first, second, on_host)


async def test_streams_and_events_are_awaitable():
    stream, (start, end) = torch.npu.Stream(), (torch.npu.Event(True) for _ in range(2))
    with stream:
        start.record()
        total = torch.ones(4, device="npu").sum()
        end.record()
    await end
    await stream
    assert (total.item(), start.elapsed_time(end) > 0, end.query()) == (4, True, True)


async def test_an_await_in_a_stream_scope_is_advice(sim):
    async def scoped():
        with torch.npu.stream(torch.npu.Stream()):
            await asyncio.sleep(0.001)

    async def bystander():
        torch.ones(4, device="npu")

    await asyncio.gather(scoped(), bystander())
    assert [(each.kind, each.severity) for each in sim.findings] == [("stream-scope", "advice")]


def test_the_current_stream_is_the_threads():
    seen = []
    with torch.npu.stream(side := torch.npu.Stream()):
        (thread := threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))).start()
        thread.join()
        assert (torch.npu.current_stream(), seen) == (side, [torch.npu.default_stream()])


def test_a_graph_waits_for_an_external_event():
    x, ready, graph = torch.zeros(2, device="npu"), torch.npu.ExternalEvent(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        ready.wait()
        ready.reset()
        y = x * 2
    graph.replay()
    with torch.npu.stream(torch.npu.Stream()):
        x.fill_(4)
        ready.record()
    assert y.tolist() == [8, 8]


@pytest.mark.npu(devices=2)
def test_two_devices():
    x = torch.ones(3, device="npu") * 2
    with torch.npu.device(1):
        y = x.npu() + torch.ones(3, device="npu")
    assert (y.device.index, y.tolist(), torch.npu.device_count()) == (1, [3] * 3, 2)
    with pytest.raises(RuntimeError, match="same device, but found npu:0 and npu:1"):
        x + y


def test_the_import_hook_ends_with_the_test(pytester):
    pytester.makepyfile(
        """
        import importlib.util, sys, pytest

        @pytest.mark.npu
        def test_marked():
            assert importlib.util.find_spec("torch_npu")

        def test_unmarked():
            assert not importlib.util.find_spec("torch_npu")
            assert "npuloop" in sys.modules and "torch" not in sys.modules
        """
    )
    pytester.runpytest_subprocess("-p", "no:cacheprovider").assert_outcomes(passed=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking beside threads
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(workers):
    rows = torch.arange(64.0).reshape(16, 4)
    loader = torch.utils.data.DataLoader(rows, 4, num_workers=workers, pin_memory=True)
    total = torch.zeros(4, device="npu")
    for batch in loader:
        assert batch.is_pinned()
        total += batch.to("npu", non_blocking=True).sum(0)
    assert total.tolist() == rows.sum(0).tolist()


def test_moving_a_module_keeps_its_parameters():
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    weight = layers[1].weight = layers[0].weight
    optimizer, expected = torch.optim.SGD(layers.parameters(), lr=1), copy.deepcopy(layers)
    layers.npu().cpu().to("npu")
    assert layers[0].weight is layers[1].weight is weight
    layers(torch.ones(2, device="npu")).sum().backward()
    optimizer.step()
    expected(torch.ones(2)).sum().backward()
    weight.data = weight.data.cpu()
    torch.testing.assert_close(weight, expected[0].weight - expected[0].weight.grad)
    assert torch.npu.memory_allocated() == 512  # its gradient


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_dropout_draws_the_same_again(reentrant):
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5) * 1, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_have_the_cpus_gradients(kind):
    layer, x = kind(4, 3), torch.randn(5, 2, 4)
    moved = copy.deepcopy(layer).npu()
    layer(x)[0].sum().backward()
    moved(x.npu())[0].sum().backward()
    for expected, found in zip(layer.parameters(), moved.parameters(), strict=True):
        torch.testing.assert_close(found.grad.cpu(), expected.grad)


@pytest.mark.npu(check="collect")
def test_printing_a_download_in_flight_is_a_race(sim):
    repr(torch.ones(4, device="npu").to("cpu", non_blocking=True))
    torch.npu.synchronize()
    assert "host-race" in [finding.kind for finding in sim.findings]


def test_a_host_tensor_can_be_resized_after_a_copy():
    host = torch.ones(2)
    host.copy_(host.npu() * 2)
    assert host.resize_(100)[:2].tolist() == [2, 2]


def test_a_custom_operator_runs_its_own_kernel_or_the_cpus():
    @torch.library.custom_op("front_end::double", mutates_args=(), device_types="npu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("front_end::triple", mutates_args=(), device_types="cpu")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    assert triple(double(torch.ones(2, device="npu"))).tolist() == [6, 6]


def test_an_error_in_a_cost_rule_is_raised_and_not_estimated(monkeypatch):
    broken = records.Record(native=lambda arguments, out: arguments["misspelt"])
    monkeypatch.setitem(records._RECORDS, "neg", broken)
    with pytest.raises(KeyError, match="misspelt"):
        -torch.ones(2, device="npu")


@pytest.mark.npu(check="collect")
def test_a_pinned_scalar_is_read_by_the_host_at_the_call(sim, found):
    x, scalar = torch.ones(4, device="npu"), torch.tensor(2.0).pin_memory()
    assert x.fill_(scalar).tolist() == [2] * 4
    assert found() == []
    scalar.copy_(x.sum(), non_blocking=True)
    x * scalar
    assert found() == ["host-race"]
