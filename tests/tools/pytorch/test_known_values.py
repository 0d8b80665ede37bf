"""torch programs in a run with `values=False`."""

import pytest
import torch
import torch_npu  # noqa: F401

pytestmark = pytest.mark.npu(values=False, check="collect")


def unknown(size):
    return torch.randn(size, 4096, device="npu").argmax(-1)


def test_control_flow_follows_small_values(found):
    lengths = torch.tensor([3, 0, 5], device="npu")
    assert lengths.cumsum(0).tolist() == [3, 3, 8]
    assert lengths.nonzero().flatten().tolist() == [0, 2]
    assert torch.ones((), device="npu") == 1
    assert torch.ones(3, 2**16, device="npu")[lengths > 0].shape == (2, 2**16)
    assert found() == []


def test_one_known_operand_can_decide_a_logical_operator(found):
    is_last, is_end = torch.tensor([True, False], device="npu"), unknown(2) == 2
    done = is_last | is_end
    assert done[0]
    assert done.any()
    assert (unknown(2) & ~done)[0] == 0
    assert found() == []
    assert not done.all()
    assert found() == ["unknown-value"]


def test_moves_keep_what_is_known(found):
    tokens = torch.cat([torch.arange(1, 4, device="npu"), unknown(1)])
    order = torch.tensor([2, 0, 1], device="npu")
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(3, device="npu"))
    assert tokens.float()[inverse].tolist() == [2, 3, 1]
    assert found() == []
    assert tokens.tolist() == [1, 2, 3, 0]


def test_a_download_to_pinned_memory_gets_advice_only_when_it_is_read(found):
    host = torch.ones(2, dtype=torch.long).pin_memory()
    host[1:].copy_(unknown(1), non_blocking=True)
    torch.npu.synchronize()
    assert (host[0].item(), found()) == (1, [])
    assert (host[1].item(), found()) == (0, ["unknown-value"])


@pytest.mark.parametrize(("row", "expected"), [(0, []), (5, ["race"]), (None, [])])
def test_an_index_is_judged_if_it_is_known(found, row, expected):
    cache = torch.zeros(8, 2**20, device="npu")
    rows = unknown(2) if row is None else torch.tensor([5, 6], device="npu")
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        cache[row or 0].zero_()
    cache.index_select(0, rows)
    assert found() == expected


def test_writes_that_an_unknown_count_has_skipped_are_no_error(found):
    experts, rows = unknown(4), torch.empty(4, device="npu")
    rows[(experts == 1).nonzero()] = 1
    rows[(experts != 1).nonzero()] = 2
    rows.sum()
    assert set(found()) == {"unknown-value"}


def test_a_graph_draws_the_same_numbers_after_a_replay_that_was_not_computed():
    def last_draw(first_input):
        torch.manual_seed(0)
        p, graph = torch.zeros(64, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            drawn = torch.bernoulli(p)
        for value in (first_input, torch.tensor(0.5, device="npu")):
            p.copy_(value)
            graph.replay()
        return drawn.tolist()

    assert last_draw(unknown(1)) == last_draw(torch.ones(1, device="npu")) != [0] * 64


def test_an_operator_needs_no_kernel_for_the_cpu(found):
    library = torch.library.Library("known_values", "DEF")
    library.define("secret(Tensor x) -> Tensor")
    library.impl("secret", torch.empty_like, "Meta")
    assert torch.ops.known_values.secret(torch.ones(1, device="npu")).item() == 0
    assert found() == ["unknown-value"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"do_sample": True}])
def test_a_7b_llama_generates_its_tokens(found, options):
    transformers = pytest.importorskip("transformers")
    with torch.device("npu"):
        config = transformers.LlamaConfig()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompt = torch.arange(3, 19, device="npu")[None]
    tokens = model.generate(prompt, max_new_tokens=32, **options)
    assert tokens.tolist() == [[*range(3, 19), *[0] * 32]]
    assert set(found()) <= {"unknown-value", "lost-overlap"}
