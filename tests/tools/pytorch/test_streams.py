"""Streams, events, and the calls that block the host, by torch_npu's rules."""

import threading

import pytest
import torch
import torch_npu  # noqa: F401

pytestmark = pytest.mark.npu(check="collect")


def slow_work():
    big = torch.ones(512, 512, device="npu")
    for _ in range(12):
        big = big @ big / 512
    torch.npu._sleep(10**7)
    return big


def test_streams_come_from_a_pool_of_32():
    streams = [torch.npu.Stream() for _ in range(33)]
    assert (len(set(streams)), streams[32]) == (32, streams[0])
    assert torch.npu.Stream(priority=-1) not in streams


def test_the_33rd_stream_is_ordered_after_the_first(found):
    first, *_, again = (torch.npu.Stream() for _ in range(33))
    with first:
        x = torch.ones(4, device="npu")
    with again:
        x + 1
    assert found() == []


def test_a_stream_can_be_rebuilt_from_its_ids_and_from_no_others():
    side = torch.npu.Stream()
    ids = {"device_index": 0, "device_type": side.device_type}
    assert torch.npu.Stream(stream_id=side.stream_id, **ids) == side
    assert torch.npu.ExternalStream(side.npu_stream) == side
    with pytest.raises(RuntimeError, match="expected the id of a stream"):
        torch.npu.Stream(stream_id=side.stream_id + 1, **ids)


@pytest.mark.parametrize("waits", [True, False])
def test_torchs_generic_stream_and_event_order_work(found, waits):
    side = torch.Stream("npu")
    with side:
        assert torch.accelerator.current_stream() == torch.npu.current_stream() == side
        x = torch.ones(4, device="npu")
        done = torch.Event("npu")
        done.record()
    if waits:
        done.wait()
    x + 1
    assert found() == ([] if waits else ["race"])


def test_generic_classes_still_serve_the_cpu():
    assert torch.Stream("cpu").device.type == torch.Generator().device.type == "cpu"
    assert isinstance(torch.npu.Stream(), torch.Stream)
    assert isinstance(torch.npu.Event(), torch.Event)
    assert isinstance(torch.Generator("npu"), torch.Generator)


@pytest.mark.npu(devices=2)
def test_torch_accelerator_shares_the_state_of_torch_npu():
    with torch.accelerator.device_index(1):
        x = torch.ones(1000, device="npu")
        assert torch.npu.current_device() == x.device.index == 1
        assert torch.accelerator.memory_allocated() == 4096
    assert (torch.accelerator.current_device_index(), torch.accelerator.memory_allocated()) == (
        0,
        0,
    )


@pytest.mark.npu(devices=2)
def test_an_event_of_one_device_holds_a_stream_of_another():
    blank = torch.npu.Event()
    blank.synchronize()
    with torch.npu.device(1):
        slow_work()
        blank.record()
    blank.wait()
    torch.npu.current_stream(0).synchronize()
    assert blank.query()


def test_a_negative_device_changes_nothing():
    with torch.npu.device(-1), torch.npu.device_of(torch.ones(1)):
        assert torch.npu.current_device() == 0


def test_elapsed_time_waits_for_both_events():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    torch.npu._sleep(18 * 10**6)
    end.record()
    assert not end.query()
    assert start.elapsed_time(end) == pytest.approx(10, rel=0.01)


def mask():
    return torch.arange(4, device="npu") > 1


BLOCKS = {
    "empty_cache": lambda x: torch.npu.empty_cache(),
    "assigning through a mask": lambda x: x.index_put_((mask(),), x[:2].clone()),
    "index_fill with a tensor": lambda x: x.index_fill_(0, mask().long(), x.sum()),
    "normal with a tensor std": lambda x: torch.normal(x, x),
    "histc with no range": torch.histc,
    "a strided pinned upload": lambda x: x.copy_(torch.ones(8).pin_memory()[::2], True),
    "a strided pinned download": lambda x: torch.ones(8).pin_memory()[::2].copy_(x, True),
}
RETURNS_AT_ONCE = {
    "masked_fill": lambda x: x.masked_fill_(mask(), 0),
    "index_fill with a number": lambda x: x.index_fill_(0, mask().long(), 2),
    "histc with a range": lambda x: torch.histc(x, 4, 0, 1),
    "a pinned upload that casts": lambda x: x.copy_(torch.ones(4).half().pin_memory(), True),
    "a download of a strided tensor": lambda x: x[::2].to("cpu", non_blocking=True),
}


@pytest.mark.parametrize("name", [*BLOCKS, *RETURNS_AT_ONCE])
def test_which_calls_block_the_host(name):
    x = torch.ones(4, device="npu")
    torch.npu._sleep(10**8)
    slept = torch.npu.current_stream().record_event()
    (BLOCKS | RETURNS_AT_ONCE)[name](x)
    assert slept.query() == (name in BLOCKS)


@pytest.mark.parametrize(("columns", "kinds"), [(slice(2), ["host-race"]), (slice(4), [])])
def test_the_host_packs_a_strided_source_at_the_call(found, columns, kinds):
    host = torch.zeros(4, 4).pin_memory()
    host.copy_(torch.ones(4, 4, device="npu"), non_blocking=True)
    host[:, columns].to("npu", non_blocking=True)
    assert [kind for kind in found() if kind != "pageable-copy"] == kinds


def test_sync_debug_mode_shows_a_hidden_sync(settings):
    x = torch.ones(1, device="npu")
    torch.npu.set_sync_debug_mode("error")
    x + 1
    with pytest.raises(RuntimeError, match="synchronizing NPU operation"):
        x.item()
    torch.npu.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing NPU operation"):
        x.cpu()


def test_waiting_for_an_external_event_clears_it():
    event, side = torch.npu.ExternalEvent(), torch.npu.Stream()
    event.record()
    event.wait(side)
    event.record()
    side.synchronize()
    event.wait(side)
    side.synchronize()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        (waiting := torch.npu.ExternalEvent()).wait()
    waiting.record(side)
    graph.replay()
    graph.replay()
    torch.npu._sleep(0)
    side.synchronize()
    assert not torch.npu.current_stream().query()
    waiting.record(side)


def test_a_second_wait_for_one_record_is_advice_and_does_not_hang(found):
    event, streams = torch.npu.ExternalEvent(), [torch.npu.Stream() for _ in range(2)]
    x = torch.ones(4, device="npu")
    event.record()
    for stream in streams:
        with stream:
            event.wait()
            assert x.sum().item() == 4
    assert found() == ["chip-refuses"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.double(),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_what_the_chip_refuses_runs_with_advice(found, call):
    assert call(torch.ones(2, 2, 2, 2, device="npu")).numel() == 16
    assert found() == ["chip-refuses"]


def test_pin_memory_works_in_a_thread_and_in_hooks():
    pinned = []

    def pin(*_):
        pinned.append(torch.empty(2, pin_memory=True).is_pinned())

    (thread := threading.Thread(target=pin)).start()
    thread.join()
    x = torch.ones(2, device="npu", requires_grad=True)
    x.register_hook(pin)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: pin() or t, lambda t: pin() or t):
        x.sin().sum().backward()
    assert pinned == [True] * 4


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_blocking_upload_that_idles_the_device_gets_advice(sim, found, is_pinned):
    x = torch.zeros(4, device="npu")
    for _ in range(4):
        torch.npu._sleep(10**6)
        x += torch.tensor([1.0] * 4, pin_memory=is_pinned).to("npu", non_blocking=is_pinned)
        for _ in range(10):
            x = x + 1
    assert found() == ([] if is_pinned else ["lost-overlap"])


@pytest.mark.npu(devices=2)
def test_a_bare_npu_means_the_current_device():
    torch.npu.set_device(1)
    host = torch.ones(1)
    made = [host.to("npu"), host.to(device=torch.device("npu")), torch.tensor(1, device="npu")]
    made += [torch.nn.Linear(1, 1).to("npu").weight, torch.ones_like(host, device="npu")]
    with torch.device("npu"):
        made += [torch.tensor([1]), torch.ones(1)]
    assert {each.device.index for each in made} == {1}


@pytest.mark.npu(devices=2)
@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
def test_data_parallel_gives_the_gradient_of_one_device(found):
    layer, x = torch.nn.Linear(4, 2).npu(), torch.arange(24.0, device="npu").view(6, 4)
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    torch.nn.DataParallel(layer)(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, expected)
    assert found() == []
