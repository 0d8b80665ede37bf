"""torch_npu's fused operators, against their definitions in plain torch."""

import pytest
import torch
import torch_npu
from torch.nn import functional
from torch.testing import assert_close

import npuloop as npu
from npuloop import ops
from npuloop.kernels import kernel, library
from npuloop.testing import stand_in

pytestmark = pytest.mark.npu(check="collect")
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(q, k, v, hidden=None):
    """The axes are [..., tokens, heads, width]."""
    seen = None if hidden is None else ~hidden
    operands = (each.transpose(-2, -3) for each in (q, k, v))
    return functional.scaled_dot_product_attention(
        *operands, seen, scale=0.3, enable_gqa=True
    ).transpose(-2, -3)


def from_end(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def fusion(q, k, v, layout, **options):
    return torch_npu.npu_fusion_attention(q, k, v, 4, layout, scale=0.3, **options)[0]


EXPERTS = torch.tensor([[2, 0], [1, 2], [0, 1]])
ORDER = EXPERTS.flatten().argsort(stable=True)
PADDED, PACKED = [(2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8)], [(5, 4, 8), (7, 2, 8), (7, 2, 8)]
WITH_GRADIENTS = {
    "rms_norm": (
        lambda x, w: torch_npu.npu_rms_norm(x, w)[0],
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
        [(3, 2, 8), (2, 8)],
    ),
    "swiglu": (
        lambda x: torch.ops.npu.npu_swiglu(x, dim=0),
        lambda x: functional.silu(x[:2]) * x[2:],
        [(4, 3)],
    ),
    "fast_gelu": (torch_npu.npu_fast_gelu, lambda x: x * (1.702 * x).sigmoid(), [(9,)]),
    "rotary_mul": (torch_npu.npu_rotary_mul, rotate, [(2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8)]),
    "attention": (
        lambda *x: fusion(*(each.flatten(2).transpose(0, 1) for each in x), "SBH"),
        lambda *x: attention(*x).flatten(2).transpose(0, 1),
        PADDED,
    ),
    "causal attention": (
        lambda *x: fusion(*x, "BSND", atten_mask=CAUSAL.npu(), sparse_mode=3),
        lambda *x: attention(*x, from_end(3, 5)),
        PADDED,
    ),
    "masked attention": (
        lambda *x: fusion(*x, "BSND", atten_mask=torch.eye(3, 5, dtype=torch.bool).npu()),
        lambda *x: attention(*x, torch.eye(3, 5, dtype=torch.bool)),
        PADDED,
    ),
    "packed attention": (
        lambda *x: fusion(*x, "TND", actual_seq_qlen=[2, 5], actual_seq_kvlen=[4, 7]),
        lambda q, k, v: torch.cat([attention(q[:2], k[:4], v[:4]), attention(q[2:], k[4:], v[4:])]),
        PACKED,
    ),
    "softmax gate": (
        lambda x: torch_npu.npu_moe_gating_top_k(x, 2, routed_scaling_factor=3)[0],
        lambda x: 3 * x.softmax(-1).topk(2).values,
        [(3, 8)],
    ),
    "sigmoid gate": (
        lambda x: torch_npu.npu_moe_gating_top_k(x, 2, norm_type=1)[0],
        lambda x: functional.normalize(x.sigmoid().topk(2).values, 1, -1),
        [(3, 8)],
    ),
    "permute": (
        lambda x: torch_npu.npu_moe_token_permute(x, EXPERTS.npu())[0],
        lambda x: x[ORDER // 2],
        [(3, 4)],
    ),
    "unpermute": (
        lambda x, p: torch_npu.npu_moe_token_unpermute(x, ORDER.argsort().int().npu(), p),
        lambda x, p: (x[ORDER.argsort().view(3, 2)] * p[..., None]).sum(1),
        [(6, 4), (3, 2)],
    ),
}


@pytest.mark.parametrize(("fused", "plain", "shapes"), WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
def test_values_and_gradients(found, fused, plain, shapes):
    on_cpu = [torch.randn(shape, requires_grad=True) for shape in shapes]
    on_npu = [each.detach().npu().requires_grad_() for each in on_cpu]
    expected, result = plain(*on_cpu), fused(*on_npu)
    expected.backward(grad := torch.randn_like(expected))
    result.backward(grad.npu())
    assert_close(result.cpu(), expected, atol=1e-5, rtol=1e-4)
    assert_close([x.grad.cpu() for x in on_npu], [x.grad for x in on_cpu], atol=1e-5, rtol=1e-4)
    assert set(found()) <= {"lost-overlap"}


def test_the_backward_pass_keeps_no_tensor_that_it_does_not_need():
    x, experts = torch.ones(3, 4096, device="npu", requires_grad=True), EXPERTS.npu()
    before = torch.npu.memory_allocated()
    result = torch_npu.npu_moe_token_unpermute(*torch_npu.npu_moe_token_permute(x * 2, experts))
    assert torch.npu.memory_allocated() - before <= result.nbytes + 1024


def test_dropout_in_attention_uses_one_mask_in_both_passes():
    q, v = torch.zeros(1, 64, 4, 64, device="npu"), torch.eye(64, device="npu").requires_grad_()
    weights = fusion(q, q, v[None, :, None].expand(1, 64, 4, 64), "BSND", keep_prob=0.75)
    weights.sum().backward()
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(v.grad[:, 0], weights.sum((0, 1, 2)))


def test_a_fused_operator_is_one_task_with_the_time_of_ours(sim):
    x, gamma = torch.ones(512, 4096, device="npu"), torch.ones(4096, device="npu")
    ops.rms_norm(x, gamma)  # After this, both of the next calls find their inputs in L2.
    torch_npu.npu_rms_norm(x, gamma)
    ops.rms_norm(x, gamma)
    torch.npu.synchronize()
    _, _, _, fused, native = sim.trace.select(kind="kernel")
    assert (fused.name, fused.cost) == ("rms_norm", native.cost)


class Paged:
    """Sequences of 6 and 3 tokens in blocks of four. The rest of the cache is unwritten."""

    def __init__(self):
        self.k, self.v = torch.randn(2, 9, 2, 8)
        self.q = torch.randn(3, 4, 8)
        self.caches = torch.empty(2, 8, 4, 2, 8, device="npu")
        self.table = torch.tensor([[5, 2], [1, 99]], dtype=torch.int32).npu()
        slots = torch.tensor([20, 21, 22, 23, 8, 9, 4, 5, 6]).npu()
        torch_npu._npu_reshape_and_cache(self.k.npu(), self.v.npu(), *self.caches, slots)
        self.options = {
            "block_table": self.table, "input_layout": "TND", "block_size": 4, "sparse_mode": 3,
            "atten_mask": CAUSAL.npu(), "num_key_value_heads": 2,
        }  # fmt: skip

    def expected(self, queries, first_length=6):
        q, k, v, first = self.q, self.k, self.v, slice(first_length)
        return torch.cat([
            attention(q[:queries], k[first], v[first], from_end(queries, first_length)),
            attention(q[queries : queries + 1], k[6:], v[6:]),
        ])  # fmt: skip


def test_the_paged_calls_agree_with_each_other_and_with_ops(found):
    p = Paged()
    q, flat, decoded = p.q.npu(), p.caches.flatten(-2), torch.empty(2, 4, 8, device="npu")
    first, _ = torch_npu.npu_fused_infer_attention_score(
        q, *flat, actual_seq_lengths=[2, 3], actual_seq_lengths_kv=[6, 3], num_heads=4, scale=0.3,
        **p.options,
    )  # fmt: skip
    second, lse = torch_npu.npu_fused_infer_attention_score_v2(
        q, *p.caches.transpose(2, 3), actual_seq_qlen=[2, 3], actual_seq_kvlen=[6, 3],
        num_query_heads=4, softmax_scale=0.3, return_softmax_lse=True, **p.options,
    )  # fmt: skip
    native = ops.paged_attention(q, *p.caches, p.table, [6, 3], [2, 1], scale=0.3)
    torch_npu._npu_paged_attention(
        q[:2], *p.caches, 2, 4, 0.3, p.table, torch.tensor([6, 3]), decoded
    )
    assert_close([each.cpu() for each in (first, second, native)], [p.expected(2)] * 3)
    assert_close(decoded.cpu(), p.expected(1))
    assert_close(lse[2, 0, 0].cpu(), (p.k[6:, 0] @ p.q[2, 0] * 0.3).logsumexp(0))
    assert set(found()) <= {"lost-overlap"}


@pytest.mark.parametrize(("block", "place", "expected"), [(2, 1, ["race"]), (2, 2, []), (0, 0, [])])
def test_attention_is_judged_by_the_tokens_that_it_reads(found, block, place, expected):
    p = Paged()
    q = p.q[:2].npu()
    torch.npu.synchronize()
    torch_npu._npu_paged_attention(q, *p.caches, 2, 4, 0.3, p.table, torch.tensor([6, 3]), q)
    with torch.npu.stream(torch.npu.Stream()):
        p.caches[0, block, place].zero_()
    assert [kind for kind in found() if kind != "lost-overlap"] == expected


def test_the_out_form_is_updated_in_a_graph():
    p, graph, stream = Paged(), torch.npu.NPUGraph(), torch.npu.Stream()
    operands = p.q[:2].npu(), *p.caches.flatten(-2)
    options = p.options | {"actual_seq_lengths": [1, 2], "num_heads": 4, "scale": 0.3}
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(*operands, **options)
    out = [torch.empty(2, 4, 8, device="npu"), torch.empty(1, device="npu")]

    def attend(length):
        torch_npu.npu_fused_infer_attention_score.out(
            *operands, actual_seq_lengths_kv=[length, 3], workspace=workspace, out=out, **options
        )

    with torch.npu.graph(graph, stream=stream):
        torch.npu.graph_task_group_begin(stream)
        attend(1)
        handle = torch.npu.graph_task_group_end(stream)
    for length in (5, 6):
        with torch.npu.stream(stream):
            torch.npu.graph_task_update_begin(stream, handle)
            attend(length)
            torch.npu.graph_task_update_end(stream)
            graph.replay()
            assert_close(out[0].cpu(), p.expected(1, length))


def test_a_quantized_layer_of_experts_on_one_of_two_ranks(found):
    x, experts = torch.randn(3, 16), EXPERTS.int().npu()
    weight, scale = torch.randint(-9, 9, (2, 16, 8), dtype=torch.int8), torch.rand(2, 8)
    rows, places, sizes, row_scale = torch_npu.npu_moe_init_routing_v2(
        x.npu(), experts, expert_num=3, active_expert_range=[1, 3], quant_mode=1,
        expert_tokens_num_type=1, expert_tokens_num_flag=True,
    )  # fmt: skip
    [products] = torch_npu.npu_grouped_matmul(
        [rows], [weight.npu()], scale=[scale.npu()], per_token_scale=[row_scale], group_list=sizes,
        split_item=2, group_type=0, group_list_type=1, output_dtype=torch.float32,
    )  # fmt: skip
    result = torch_npu.npu_moe_token_unpermute(products, places, torch.ones(3, 2, device="npu"))
    dense = torch.cat([torch.zeros(1, 16, 8), weight * scale[:, None]])
    assert_close(result.cpu(), torch.einsum("tk,tjkn->tn", x, dense[EXPERTS]), atol=0.5, rtol=0)
    assert (sizes.tolist(), set(found()) - {"lost-overlap"}) == ([2, 2], set())


@pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2])
def test_quant_matmul_is_exact_on_whole_numbers(dtype):
    x, weight = torch.randint(-8, 8, (2, 16, 16)).float()
    one, bias = torch.ones(1, device="npu"), torch.arange(16, dtype=torch.int32)
    a, b = (torch_npu.npu_quantize(each.npu(), one, None, dtype, -1, False) for each in (x, weight))
    scale = torch_npu.npu_trans_quant_param(one / 2)
    result = torch_npu.npu_quant_matmul(a, b.T, scale, bias=bias.npu(), output_dtype=torch.float16)
    assert_close(result.cpu(), ((x @ weight.T + bias) / 2).half())


def test_reading_a_paged_cache_back():
    p, rows = Paged(), torch.zeros(2, 9, 2, 8, device="npu")
    torch_npu.npu_gather_pa_kv_cache(*p.caches, p.table, torch.tensor([6, 3]).npu(), *rows)
    assert_close(rows.cpu(), torch.stack([p.k, p.v]))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"pse_shift": torch.ones(1)}, "the option pse_shift"),
        ({"actual_shared_prefix_len": [1]}, "the option actual_shared_prefix_len"),
        ({"sparse_mode": 9}, "sparse_mode=9"),
    ],
)
def test_an_option_that_is_not_modelled_raises_by_name(options, name):
    q = torch.ones(1, 2, 8, device="npu")
    with pytest.raises(npu.NpuError, match=f"{name} of npu_fused_infer_attention_score is not"):
        torch_npu.npu_fused_infer_attention_score(q, q, q, **options)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def packed(queries, keys, heads=4, **options):
    q = ones(5, heads, 8)
    return fusion(q, q, q, "TND", actual_seq_qlen=queries, actual_seq_kvlen=keys, **options)


def cached(*shape, **options):
    table = ones(1, 1, dtype=torch.int32)
    return torch_npu.npu_fused_infer_attention_score(
        ones(1, 1, 16), ones(*shape), ones(*shape), block_table=table, actual_seq_lengths_kv=[1],
        num_heads=2, **options,
    )  # fmt: skip


def write(key):
    cache = ones(2, 4, 2, 8)
    torch_npu._npu_reshape_and_cache(key, key, cache, cache.clone(), ones(1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packed([3, 2], [3, 5]), "expected running sums"),
        (lambda: packed([3, 5], [5]), "expected lengths that fit"),
        (lambda: packed([5], [5], heads=2), "expected 4 heads"),
        (lambda: packed([5], [5], atten_mask=ones(2, 2).bool()), "a mask of at least 5 by 5"),
        (lambda: packed([5], [5], atten_mask=~CAUSAL.npu(), sparse_mode=3), "above the diagonal"),
        (lambda: cached(2, 4, 2, 8), "expected 2 heads"),
        (lambda: cached(2, 4, 16, block_size=128), "expected blocks of 128"),
        (lambda: cached(2, 4, 16, query_rope=ones(1, 1, 16)), "query_rope and key_rope"),
        (lambda: write(ones(1, 3, 8)), "rows that fit"),
        (lambda: write(ones(1, 2, 8).half()), "rows that fit"),
        (lambda: torch_npu.npu_moe_gating_top_k_softmax(ones(1, 4), k=6), "from 1 to 4, found 6"),
        (
            lambda: torch_npu.npu_add_rms_norm(*[ones(2).requires_grad_()] * 3)[0].sum().backward(),
            "the gradient of add_rms_norm is not modelled",
        ),
    ],
)
def test_a_wrong_call_says_what_was_expected(call, message):
    with pytest.raises((RuntimeError, npu.NpuError), match=message):
        call()
        torch.npu.synchronize()


def test_the_padding_of_a_packed_batch_is_never_read(found):
    x, grad = torch.empty(2, 8, 4, 8, device="npu")
    x[:5], grad[:5] = 1, 1
    x = x.requires_grad_()
    out = fusion(x, x, x, "TND", actual_seq_qlen=[5], actual_seq_kvlen=[5])
    torch.autograd.grad(out, x, grad)
    options = {"group_list": torch.tensor([2, 5]).npu(), "split_item": 3, "group_type": 2}
    torch_npu.npu_grouped_matmul([grad.flatten(1).T], [grad.flatten(1)], **options)
    assert "uninitialized" not in found()


def test_histc_counts_integers_as_the_experts_of_transformers_ask():
    assert torch.histc(torch.tensor([0, 1, 1]).int().npu(), 2, 0, 1).tolist() == [1, 2]


def test_a_stand_in_whose_shapes_need_values_must_be_told_them():
    stand_in("ours::head(Tensor x, Tensor n) -> Tensor")(lambda x, n: x[: int(n)].clone())
    operands = ones(4), torch.tensor(2).npu()
    with pytest.raises(npu.ArgumentError, match="register_fake"):
        torch.ops.ours.head(*operands)
    torch.library.register_fake("ours::head", lambda x, n: x.new_empty(2))
    assert torch.ops.ours.head(*operands).tolist() == [1, 1]
    with pytest.raises(npu.ArgumentError, match="returns only tensors"):
        stand_in("ours::count(Tensor x) -> int")(len)


def test_a_fused_operator_refuses_the_cpu():
    with pytest.raises(NotImplementedError, match="expected tensors on an NPU"):
        torch_npu.npu_swiglu(torch.ones(2))


def test_ops_and_kernels_take_torch_tensors_on_the_current_stream(sim, found):
    x, side = torch.arange(1024.0, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        library.add[1](x, x, doubled := torch.empty_like(x), 256)
        best, _ = ops.top_k(ops.add(1, doubled), 2)
        assert ops.mul(best, 2, out=best) is ops.fill(best[1:], 0)._base
        assert best.tolist() == [4094, 0]
    ops.add(x, x, stream=side)
    assert found() == []
    assert [span.stream for span in sim.trace.select(kind="kernel")][1:] == ["side"] * 6


def test_a_tensor_on_the_cpu_is_named_as_torchs():
    with pytest.raises(npu.ArgumentError, match=r"found a torch\.Tensor on cpu"):
        ops.relu(torch.ones(2))


def test_a_function_stands_in_for_a_projects_operator(sim, found):
    @stand_in("ours::bump(Tensor! x, int by=2) -> Tensor", us=lambda x, by: x.size * by)
    def bump(x, by):
        return x.add_(by).sum()

    x = torch.ones(3, device="npu")
    assert torch.ops.ours.bump(x).item() == 9
    with torch.npu.stream(torch.npu.Stream()):
        x.sum()
    torch.ops.ours.bump(x, by=1)
    assert found() == ["race"]
    assert [(s.duration_ns, s.cost.basis) for s in sim.trace.select(name="bump")] == [
        (6000, "given"),
        (3000, "given"),
    ]


def test_a_tile_kernel_stands_in_for_an_operator_that_is_defined():
    torch.library.define("ours::mark", "(Tensor(a!) x, int value) -> ()")

    @stand_in("ours::mark", blocks=2)
    @kernel
    def mark(core, x, value):
        core.set(x, (core.index, 0), value)

    x = torch.zeros(3, 64, dtype=torch.int32, device="npu")
    torch.ops.ours.mark(x, 7)
    assert x[:, 0].tolist() == [7, 7, 0]


@pytest.mark.parametrize("operator", ["ours::absent", "ours::bad(Tensr x", "f(Tensor x) -> ()"])
def test_a_stand_in_needs_a_schema(operator):
    with pytest.raises(npu.ArgumentError, match="expected a schema"):
        stand_in(operator)(print)
