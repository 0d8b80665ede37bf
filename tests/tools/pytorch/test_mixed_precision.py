import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

pytestmark = pytest.mark.npu


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_follows_the_lists(low):
    x = torch.ones(4, 4, device="npu")
    with torch.autocast("npu", low):
        product = x @ x
        lowered = [product, F.linear(x, x), F.conv1d(x[None], x[..., None]), product.relu()]
        raised = [product.exp(), product.sum(), F.layer_norm(product, (4,)), product.softmax(0)]
        raised.append(torch.addcmul(product, product, x))
        with torch.npu.amp.autocast(enabled=False):
            raised.append(x @ x)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert ({each.dtype for each in lowered}, {each.dtype for each in raised}) == ({low}, {x.dtype})


def test_a_weight_is_cast_once_in_a_scope_and_again_in_the_next(sim):
    weight, x = torch.ones(2, 2, device="npu", requires_grad=True), torch.ones(2, 2).half().npu()
    for expected in (4, 16):
        with torch.autocast("npu"):
            assert (x @ weight @ weight)[0, 0].item() == expected
        with torch.no_grad():
            weight *= 2
    assert len(sim.trace.select(kind="kernel", name="copy_")) == 2


@pytest.mark.parametrize(
    ("make", "steps", "scale"),
    [
        (lambda: torch.npu.amp.GradScaler(2.0**17), 1, 2.0**15),
        (lambda: torch.amp.GradScaler("npu", 2.0**17), 1, 2.0**15),
        (lambda: torch.npu.amp.GradScaler(8.0, dynamic=False), 3, 8.0),
    ],
)
def test_a_scaler_skips_the_steps_that_overflow(make, steps, scale):
    weight, scaler = torch.zeros(1, 1, device="npu", requires_grad=True), make()
    optimizer = torch.optim.SGD([weight], lr=1)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("npu"):
            loss = (weight @ torch.ones(1, 1, device="npu")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (-steps, scale)
