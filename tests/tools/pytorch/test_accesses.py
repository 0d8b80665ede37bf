"""An operator is judged by the elements that it really touches."""

import pytest
import torch
import torch_npu  # noqa: F401

pytestmark = pytest.mark.npu(check="collect")


def chosen(index):
    """A mask that selects, in a 4 x 4 tensor, the elements of row 1 that `index` names."""
    mask = torch.zeros(4, 4, dtype=torch.bool, device="npu")
    return mask.index_put_((torch.ones_like(index), index), torch.ones_like(index).bool())


def ones(*shape):
    return torch.ones(shape, device="npu")


WRITES = {
    "two indices": lambda x, i: x.index_put_((torch.ones_like(i), i), ones(2)),
    "a slice and an index": lambda x, i: x.__setitem__((slice(None), i), 1.0),
    "index_copy": lambda x, i: x.index_copy_(1, i, ones(4, 2)),
    "index_add": lambda x, i: x.index_add_(1, i, ones(4, 2)),
    "index_fill": lambda x, i: x.index_fill_(1, i, 1),
    "scatter": lambda x, i: x.scatter_(1, i[None], 1),
    "scatter_add": lambda x, i: x.scatter_add_(1, i[None], ones(1, 2)),
    "put": lambda x, i: x.put_(i, ones(2)),
    "masked_fill": lambda x, i: x.masked_fill_(chosen(i), 1),
    "masked_scatter": lambda x, i: x.masked_scatter_(chosen(i), ones(2)),
}
READS = {
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "take": lambda x, i: x.take(i),
    "embedding": lambda x, i: torch.embedding(x.t(), i),
}


@pytest.mark.parametrize(("other", "kinds"), [([2, 3], []), ([1, -1], ["race"])])
@pytest.mark.parametrize("name", [*WRITES, *READS])
def test_two_streams_race_only_on_the_same_elements(found, name, other, kinds):
    x, streams = ones(4, 4), [torch.npu.Stream() for _ in range(2)]
    first, second = (torch.tensor(each, device="npu") % 4 for each in ([0, 1], other))
    torch.npu.synchronize()
    with streams[0]:
        WRITES.get(name, WRITES["index_copy"])(x, first)
    with streams[1]:
        (WRITES | READS)[name](x, second)
    assert found() == kinds


def half_written():
    x = torch.empty(2, 4, device="npu")
    x[0] = 1
    return x


MOVES = {
    "clone": torch.clone,
    "cast": lambda x: x.half(),
    "transpose": lambda x: x.t().contiguous().t(),
    "cat": lambda x: torch.cat([x, x], 1),
    "flip twice": lambda x: x.flip(0).flip(0),
    "a round trip through pinned memory": lambda x: x.to("cpu", non_blocking=True).npu(),
    "pad": lambda x: torch.nn.functional.pad(x, (1, 1)),
}


@pytest.mark.parametrize(("row", "kinds"), [(0, []), (1, ["uninitialized"])])
@pytest.mark.parametrize("name", MOVES)
def test_unwritten_memory_may_be_moved_but_not_used(found, name, row, kinds):
    MOVES[name](half_written())[row].sum()
    assert found() == kinds


@pytest.mark.parametrize(("kept_row", "kinds"), [(0, []), (1, ["uninitialized"])])
@pytest.mark.parametrize("hide", [torch.where, lambda keep, x, fill: x.masked_fill(~keep, fill)])
def test_unwritten_memory_may_be_masked_out(found, hide, kept_row, kinds):
    keep = (torch.arange(2, device="npu") == kept_row)[:, None]
    hide(keep, half_written(), 0).sum()
    assert found() == kinds


def test_a_module_may_be_cast_before_its_weights_are_loaded(found):
    layer = torch.nn.Linear(4, 4, device="meta").to_empty(device="npu").to(torch.bfloat16)
    layer.load_state_dict(torch.nn.Linear(4, 4).state_dict())
    layer(ones(1, 4).bfloat16())
    assert found() == []


def test_a_scatter_into_a_copy_of_a_view_ignores_the_rest_of_the_storage(found):
    column = torch.empty(4, 2, device="npu")[:, 1].fill_(1)
    assert torch.slice_scatter(column, ones(1) * 0, 0, 0, 1).sum().item() == 3
    assert found() == []
