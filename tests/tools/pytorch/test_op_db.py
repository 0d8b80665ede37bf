"""torch's own table of operators: values and gradients on the NPU must equal those on the CPU."""

import warnings

import pytest
import torch
import torch_npu  # noqa: F401
from torch.utils._pytree import tree_leaves, tree_map

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = [pytest.mark.npu(trace=False), pytest.mark.filterwarnings("ignore")]

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int64, torch.bool
SAMPLES = 6
UNINITIALIZED = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip
SPARSE = {"sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"}
RANDOM = {
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal",
    "normal.in_place", "normal.number_mean", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "uniform", "pca_lowrank", "svd_lowrank", "nn.functional.alpha_dropout",
    "nn.functional.dropout", "nn.functional.dropout2d", "nn.functional.dropout3d",
    "nn.functional.feature_alpha_dropout.with_train", "nn.functional.rrelu",
    "nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d",
    "nn.functional.multi_head_attention_forward", "nn.functional.scaled_dot_product_attention",
}  # fmt: skip
"""Only the shapes and dtypes of these are compared."""
IN_EVERY_RUN = {
    "matmul", "nn.functional.embedding_bag", "nn.functional.layer_norm", "index_put",
    "nn.functional.group_norm", "slice_scatter", "scatter_reduce.amax", "masked_scatter",
    "native_batch_norm",
}  # fmt: skip


def full_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


OPS = [
    pytest.param(op, id=name, marks=[] if name in IN_EVERY_RUN else pytest.mark.slow)
    for op in op_db
    if (name := full_name(op)) not in SPARSE and not name.startswith("jiterator")
]


def moved(value, device):
    """Copy a tensor's whole storage, so that the copy has the same strides and offset."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not torch.is_tensor(value):
        return value
    plain = value.detach().resolve_conj().resolve_neg()
    whole = torch.empty(0, dtype=plain.dtype).set_(plain.untyped_storage()).to(device, copy=True)
    copy = whole.as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def run(op, sample, device):
    """Return the results of a call, and then the gradients of its inputs."""
    given = sample.input, sample.args, sample.kwargs
    first, args, named = given = tree_map(lambda each: moved(each, device), given)
    if op.name == "tensor_split":  # torch wants these indices on the CPU.
        args = sample.args
    results = tree_leaves(op(first, *args, **named))
    inputs = [each for each in tree_leaves(given) if torch.is_tensor(each) and each.requires_grad]
    if roots := [each for each in results if torch.is_tensor(each) and each.requires_grad]:
        seeds = [
            torch.linspace(1, 2, each.numel()).view(each.shape).to(each.dtype).to(each.device)
            for each in roots
        ]
        results += torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
    return [each.detach().cpu() if torch.is_tensor(each) else each for each in results]


def samples_of(op, dtype):
    differentiates = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(op.sample_inputs("cpu", dtype, requires_grad=differentiates))
    for sample in found[:: max(len(found) // SAMPLES, 1)]:
        yield sample
        yield sample.noncontiguous()


def description(values):
    return [(each.shape, each.dtype) if torch.is_tensor(each) else None for each in values]


@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients_are_the_cpus(op):
    compared = 0
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    for dtype, sample in ((d, each) for d in dtypes for each in samples_of(op, d)):
        try:
            expected = run(op, sample, "cpu")
        except (RuntimeError, NotImplementedError):  # The CPU cannot differentiate every sample.
            continue
        found = run(op, sample, "npu")
        assert description(found) == description(expected), sample
        if full_name(op) not in RANDOM | UNINITIALIZED:
            is_half = dtype in (torch.float16, torch.bfloat16)
            tolerance = 5e-2 if is_half else 1e-3
            pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b is not None]
            for one, other in pairs:
                torch.testing.assert_close(
                    one, other, rtol=tolerance, atol=tolerance, equal_nan=True,
                    msg=lambda text: f"{text}\n{sample}",  # noqa: B023
                )  # fmt: skip
        compared += 1
    if not compared:
        pytest.skip("the CPU runs no sample")
