"""The caching allocator."""

import copy
import random

import pytest
import torch
import torch_npu

pytestmark = pytest.mark.npu(check="collect")
MIB = 2**20


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize(
    ("nbytes", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (480, 512, 2 * MIB),
        (481, 1024, 2 * MIB),
        (MIB, MIB + 512, 20 * MIB),
        (15 * MIB + MIB // 2, 16 * MIB, 16 * MIB),
    ],
)
def test_sizes_are_rounded_as_by_torch_npu(nbytes, block, segment):
    kept = empty(nbytes)
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved()) == (block, segment)
    del kept
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(), torch.npu.max_memory_reserved()) == (0, segment)


def test_blocks_split_and_merge():
    start = empty(16 * MIB).data_ptr()
    first, second = empty(4 * MIB), empty(4 * MIB)
    assert (first.data_ptr(), second.data_ptr()) == (start, start + 4 * MIB + 512)
    del first, second
    assert empty(16 * MIB).data_ptr() == start


def test_each_stream_has_its_own_pool():
    address = empty(1000).data_ptr()
    with torch.npu.Stream():
        assert empty(1000).data_ptr() != address
    assert empty(1000).data_ptr() == address


def test_the_statistics_agree_with_the_snapshot_after_random_use():
    chance, live, side = random.Random(1), [], torch.npu.Stream()
    for _ in range(300):
        if live and chance.random() < 0.45:
            tensor = live.pop(chance.randrange(len(live)))
            if chance.random() < 0.3:
                with side:
                    torch.npu._sleep(10**6)
                tensor.record_stream(side)
            del tensor
        else:
            live.append(empty(chance.randrange(1, 2 ** chance.randrange(4, 25))))
    segments, stats = torch.npu.memory_snapshot(), torch.npu.memory_stats()
    blocks = [block for segment in segments for block in segment["blocks"]]
    assert {block["state"] for block in blocks} == {
        "active_allocated", "active_pending_free", "inactive",
    }  # fmt: skip
    assert stats["allocation.all.current"] == len(live)
    assert stats["requested_bytes.all.current"] == sum(map(len, live))
    for key, field in ("allocated", "allocated"), ("active", "active"), ("reserved", "total"):
        assert stats[f"{key}_bytes.all.current"] == sum(each[f"{field}_size"] for each in segments)
    assert "Allocated memory" in torch.npu.memory_summary()


@pytest.mark.npu(values=False)
def test_running_out_waits_and_frees_the_cache_before_it_raises():
    empty(40 << 30).zero_()
    kept = empty(41 << 30)
    assert torch.npu.memory_stats()["num_alloc_retries"] == 1
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.* allocate 41"):
        empty(41 << 30)
    assert (torch.npu.memory_stats()["num_ooms"], len(kept)) == (1, 41 << 30)


def test_a_fraction_limits_the_process():
    torch.npu.set_per_process_memory_fraction(0.25)
    empty(15 << 30)
    with pytest.raises(torch.OutOfMemoryError, match="16 GiB allowed"):
        empty(17 << 30)


def test_a_mem_pool_keeps_its_segments_until_it_is_dropped():
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        empty(100)
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(), len(pool.snapshot())) == (2 * MIB, 1)
    del pool
    assert torch.npu.memory_reserved() == 0


def test_a_storage_resizes_with_all_its_views():
    x = torch.arange(4.0, device="npu")
    view, storage = x[2:], x.untyped_storage()
    storage.resize_(4000)
    assert (view.tolist(), torch.npu.memory_allocated()) == ([2, 3], 4096)
    storage.resize_(0)
    assert torch.npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="it has been resized"):
        view + 1
    storage.resize_(16)
    x.fill_(7)
    assert view.tolist() == [7, 7]


def used_on_a_side_stream(side):
    x = torch.ones(1024, 1024, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with side:
        x.sum()
    return x


SAFE_RELEASES = {
    "record_stream": lambda x, side: x.record_stream(side),
    "a wait back": lambda x, side: torch.npu.current_stream().wait_stream(side),
    "a wait of the host": lambda x, side: side.synchronize(),
}


@pytest.mark.parametrize("guard", [None, *SAFE_RELEASES])
@pytest.mark.parametrize("next_size", [0, 600])
def test_a_release_without_record_stream(found, guard, next_size):
    x = used_on_a_side_stream(side := torch.npu.Stream())
    if guard:
        SAFE_RELEASES[guard](x, side)
    del x
    torch.zeros(next_size, next_size, device="npu")
    if guard:
        assert found() == []
    else:
        assert found()[-1] == ("race" if next_size else "missing-record-stream")


def test_erase_stream_undoes_record_stream(found):
    x = used_on_a_side_stream(side := torch.npu.Stream())
    x.record_stream(side)
    torch_npu.erase_stream(x, side)
    del x
    assert found() == ["missing-record-stream"]


def test_a_format_is_a_label_that_a_copy_keeps(settings):
    x = torch.arange(6.0, device="npu").view(2, 3)
    with pytest.warns(UserWarning, match="allow_internal_format is off"):
        assert torch_npu.npu_format_cast(x, 29) is x
    torch.npu.config.allow_internal_format = True
    nz = torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ)
    formats = [torch_npu.get_npu_format(each) for each in (x, nz, nz[0], copy.deepcopy(nz))]
    assert (formats, nz.tolist()) == ([2, 29, 29, 29], x.tolist())


def test_the_legacy_classes_make_and_recognize_tensors():
    x = torch.npu.HalfTensor([1, 2])
    assert (x.dtype, x.tolist(), torch.npu.FloatTensor(2, 3).shape) == (torch.half, [1, 2], (2, 3))
    assert isinstance(x, torch.npu.HalfTensor)
    assert not isinstance(x.cpu(), torch.npu.HalfTensor)
    assert torch.ones(1).type(torch.npu.LongTensor).type() == "torch.npu.LongTensor"
