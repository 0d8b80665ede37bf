"""Every collective of torch.distributed, against values that are worked out from the ranks."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu
from torch.distributed import ReduceOp

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,npu:hccl")
rank, size = dist.get_rank(), dist.get_world_size()
RANKS = range(size)
NEXT, PREVIOUS = (rank + 1) % size, (rank - 1) % size


def of(rank, count=6, dtype=torch.float32):
    return (torch.arange(count) % 3 + rank + 1).to(dtype)


def own(count=6, dtype=torch.float32):
    return of(rank, count, dtype).npu()


def same(found, expected):
    torch.testing.assert_close(found, expected, check_device=False)


def empty(count):
    return torch.empty(count, device="npu")


def test_reductions():
    dist.all_reduce(count := torch.tensor([-(dist.get_rank() ** 2)]).npu(), ReduceOp.AVG)
    assert count.item() == -1  # The average of integers is truncated.
    for op, reference in [
        (ReduceOp.SUM, torch.sum),
        (ReduceOp.AVG, torch.mean),
        (ReduceOp.PRODUCT, torch.prod),
        (ReduceOp.MIN, torch.amin),
        (ReduceOp.MAX, torch.amax),
    ]:
        expected = reference(torch.stack([of(r, 2 * size) for r in RANKS]), 0)
        dist.all_reduce(x := own(2 * size), op)
        same(x, expected)
        dist.reduce(x := own(2 * size), 1, op)
        same(x, expected if rank == 1 else of(rank, 2 * size))
        dist.reduce_scatter_tensor(share := empty(2), own(2 * size), op)
        same(share, expected.chunk(size)[rank])
        dist.reduce_scatter(share := empty(2), list(own(2 * size).chunk(size)), op)
        same(share, expected.chunk(size)[rank])


def test_types():
    for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex64):
        dist.all_reduce(x := own(dtype=dtype))
        same(x, sum(of(r, dtype=dtype) for r in RANKS))
    dist.all_reduce(flags := torch.tensor([rank == 0, False], device="npu"))
    assert flags.tolist() == [True, False]


def test_moves():
    dist.broadcast(x := own(), 1)
    same(x, of(1))
    dist.all_gather_into_tensor(whole := empty(6 * size), own())
    same(whole, torch.cat([of(r) for r in RANKS]))
    dist.all_gather(parts := [empty(r + 1) for r in RANKS], own(rank + 1))
    same(parts, [of(r, r + 1) for r in RANKS])
    parts = [empty(6) for _ in RANKS] if rank == 1 else None
    dist.gather(own(), parts, 1)
    same(parts, [of(r) for r in RANKS] if rank == 1 else None)
    dist.scatter(x := empty(6), parts, 1)
    same(x, of(rank))


def test_all_to_all():
    dist.all_to_all_single(x := empty(size), torch.arange(size, device="npu") + 10.0 * rank)
    same(x, torch.tensor([10.0 * r + rank for r in RANKS]))
    sends = [torch.full((r, 2), 10.0 * rank + r, device="npu") for r in RANKS]
    expected = [torch.full((rank, 2), 10.0 * r + rank) for r in RANKS]
    dist.all_to_all(parts := [empty((rank, 2)) for _ in RANKS], sends)
    same(parts, expected)
    x = empty((rank * size, 2))
    dist.all_to_all_single(x, torch.cat(sends), [rank] * size, list(RANKS))
    same(x, torch.cat(expected))


def test_the_vendors_uneven_calls():
    sizes, total = [r + 1 for r in RANKS], sum(r + 1 for r in RANKS)
    torch_npu.distributed.all_gather_into_tensor_uneven(x := empty(total), own(rank + 1), sizes)
    same(x, torch.cat([of(r, r + 1) for r in RANKS]))
    torch_npu.distributed.reduce_scatter_tensor_uneven(x := empty(rank + 1), own(total), sizes)
    same(x, sum(of(r, total) for r in RANKS).split(sizes)[rank])


def test_a_ring_in_one_batch():
    x = empty(6)
    batch = [dist.P2POp(dist.isend, own(), NEXT), dist.P2POp(dist.irecv, x, PREVIOUS)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(x, of(PREVIOUS))


def test_a_reply_shows_that_a_send_is_over():
    x = own()
    if rank == 0:
        dist.isend(x, 1)
        dist.recv(x[:3], 1)
        x.zero_()
    elif rank == 1:
        dist.recv(x, 0)
        dist.send(x[:3], 0)
        same(x, of(0))


def test_order_that_passes_through_another_rank():
    dist.barrier(group := dist.new_group(backend="hccl"))
    x, side = own(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    if rank == 0:
        with torch.npu.stream(side):
            x.add_(1)
            dist.all_reduce(own(), group=group)
    else:
        dist.all_reduce(own(), group=group)
    dist.all_reduce(own())
    same(x, of(rank) + (rank == 0))


def test_coalescing():
    tensors = [own(2), own(3)]
    with dist._coalescing_manager(device=torch.device("npu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    same(tensors, [sum(of(r, count) for r in RANKS) for count in (2, 3)])


def test_objects():
    dist.barrier(group := dist.new_group(backend="hccl"))
    dist.all_gather_object(found := [None] * size, "x" * 50 * rank, group)
    assert found == ["x" * 50 * r for r in RANKS]
    dist.broadcast_object_list(found := [{"rank": rank}], 1, group)
    assert found == [{"rank": 1}]


def test_subgroups():
    ends = [0, size - 1]
    group = dist.new_group(ends)
    if rank in ends:
        dist.all_reduce(x := own(), group=group)
        same(x, of(0) + of(size - 1))
        dist.destroy_process_group(group)


def test_functional_collectives():
    world = dist.group.WORLD
    same(functional.all_reduce(own(), "sum", world) * 1, sum(of(r) for r in RANKS))
    gathered = functional.all_gather_into_tensor_coalesced([own(1), own(2)], world)
    same([each * 1 for each in gathered], [torch.cat([of(r, n) for r in RANKS]) for n in (1, 2)])


def test_futures():
    future = dist.all_reduce(own(), async_op=True).get_future().then(lambda f: f.value()[0] * 2)
    same(torch.futures.wait_all([future])[0], 2 * sum(of(r) for r in RANKS))


def test_a_poll_counts_as_a_wait():
    work = dist.all_reduce(x := own(2**16), async_op=True)
    assert not work.is_completed()
    while not work.is_completed():
        pass
    same(x, sum(of(r, 2**16) for r in RANKS))


def test_an_input_may_be_dropped_in_flight():
    work = dist.all_gather_into_tensor(x := empty(size * 2**16), own(2**16), async_op=True)
    torch.zeros(2**16, device="npu")
    work.wait()
    same(x, torch.cat([of(r, 2**16) for r in RANKS]))


def test_a_graph():
    x, graph = torch.ones(4, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x)
    for _ in range(3):
        graph.replay()
    same(x, torch.full([4], float(size**3)))


def test_version_counters_stand_still():
    x = own()
    before = x._version
    dist.all_reduce(x, ReduceOp.AVG)
    assert x._version == before


def test_gloo_and_the_store_join_the_clocks():
    def now():
        (event := torch.npu.Event(enable_timing=True)).record()
        return event.recorded_time()

    def delay_rank_1():
        if rank == 1:
            torch.npu._sleep(18_000_000)  # 10 ms
            torch.npu.synchronize()

    store, start = dist.distributed_c10d._get_default_store(), now()
    delay_rank_1()
    dist.all_reduce(x := of(rank))
    same(x, sum(of(r) for r in RANKS))
    assert 9e6 < now() - start < 12e6
    delay_rank_1()
    if rank == 1:
        store.set("key", "value")
    assert store.get("key") == b"value"
    assert 19e6 < now() - start < 22e6


def test_gloo_transfers():
    x = of(rank)
    if rank == 0:
        for tag in (3, 4):
            dist.send(x, 1, tag=tag)
    elif rank == 1:
        assert dist.recv(x, tag=3) == 0
        dist.irecv(x, 0, tag=4).wait()
        same(x, of(0))


def test_bad_calls():
    for call, message in [
        (lambda: dist.recv(own()), "any source"),
        (lambda: dist.all_gather_into_tensor(empty(5), own()), "expected .* elements in all"),
        (lambda: dist.all_to_all_single(empty(6), own(), [1] * size), "add up to 6"),
        (lambda: dist.all_gather_into_tensor(empty(size).half(), own(1)), "one dtype"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


tests = [test for name, test in list(globals().items()) if name.startswith("test_")]
for test in tests:
    test()
dist.destroy_process_group()
print(f"rank {rank} passed {len(tests)}")
