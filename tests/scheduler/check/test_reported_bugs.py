"""Faults from public reports, each beside its fix. Every test names where it was reported."""

import asyncio
import contextlib

import numpy as np
import pytest

import npuloop as npu
from npuloop import testing

pair = pytest.mark.parametrize("fixed", [False, True], ids=["fault", "fix"])


def errors(sim):
    return [finding.kind for finding in sim.findings if finding.severity == "error"]


@pair
def test_offload_reads_a_block_that_compute_is_writing(kinds, fixed):
    """vllm-project/vllm#31341"""

    async def program(dev):
        a, b, x, h = dev.stream(), dev.stream(), dev.empty(64, "f2"), npu.pinned_empty(64, "f2")
        a.task("attention", 5000, writes=[x], run=lambda x: x.fill(1))
        if fixed:
            b.wait(a.record())
        b.memcpy(h, x)
        await b
        h.numpy().tolist()

    assert kinds(program) == ([] if fixed else ["race"])


@pair
@pytest.mark.parametrize("reduce_us", [1, 5000])
def test_two_gradient_buffers_with_no_back_edge(simulate, fixed, reduce_us):
    """deepspeedai/DeepSpeed#5606"""

    def program(dev):
        a, b, x = dev.stream(), dev.stream(), dev.empty((2, 64), "f4")
        for step in range(4):
            a.task("backward", 100, writes=[x[step % 2]])
            if fixed:
                a.wait(b)
            b.wait(a)
            b.task("reduce", reduce_us, reads=[x[step % 2]])

    assert errors(simulate(program)) == ([] if fixed else ["race"])


@pair
def test_waiting_for_only_one_of_several_producers(simulate, fixed):
    """deepspeedai/DeepSpeed#8080"""

    def program(dev):
        a, b, c, x = *map(dev.stream, "abc"), dev.empty(64, "f4", "x")
        a.task("first half", 900, writes=[x[:32]])
        b.task("second half", 10, writes=[x[32:]])
        for producer in (a, b) if fixed else (b,):
            c.wait(producer)
        c.task("reduce", 10, reads=[x])

    found = [str(finding).splitlines()[0] for finding in simulate(program).findings]
    report = "race: x[0:32] (bytes 0-128) is read on 'c' with no order after its write on 'a'"
    assert found == ([] if fixed else [report])


@pair
def test_the_next_step_overwrites_the_source_of_an_upload(kinds, fixed):
    """vllm-project/vllm-ascend#12071"""
    seen = []

    def program(dev):
        a, x, h = dev.stream(), dev.empty(16, int), npu.pinned_empty(16, int)
        view = h.numpy()
        a.task("long", 5000)
        for step in range(2):
            view[:] = step
            a.memcpy(x, npu.pinned(view) if fixed else h)
            a.task("use", 10, reads=[x], run=lambda x: seen.append(x[0]))

    assert (kinds(program), seen) == (([], [0, 1]) if fixed else (["host-race"], [1, 1]))


@pair
def test_the_host_reads_a_download_before_it_lands(kinds, fixed):
    """vllm-project/vllm-ascend#8764"""

    async def program(dev):
        a, x, h = dev.stream(), dev.empty(4, int), npu.pinned(np.zeros(4, int))
        view = h.numpy()
        a.fill(x, 3)
        a.memcpy(h, x)
        await (a.record() if fixed else asyncio.sleep(1))
        assert view[0] == 3

    assert kinds(program) == ([] if fixed else ["host-race"])


@pair
@pytest.mark.parametrize("experts", [1, 8])
def test_one_branch_loses_an_accidental_synchronisation(simulate, fixed, experts):
    """vllm-project/vllm-ascend#3005"""

    def program(dev):
        a, x, h = dev.stream(), dev.tensor(np.ones(4, int)), npu.pinned_empty(4, int)
        a.memcpy(h, x)
        if experts > 1:
            a.memcpy(np.empty(4, int), x)  # blocks, as a side effect
        elif fixed:
            a.synchronize()
        h.numpy().tolist()

    assert errors(simulate(program)) == ([] if fixed or experts > 1 else ["host-race"])


@pytest.mark.parametrize("events", ["shared", "one for each step", "reused after each wait"])
def test_one_event_recorded_again_delays_results(simulate, events):
    """vllm-project/vllm#39115"""

    async def program(dev):
        b, shared, results = dev.stream(), dev.event(), []
        x, h = dev.tensor(np.ones(4)), npu.pinned_empty((2, 4), float)
        for step in range(2):
            b.task("step", 9000)
            b.memcpy(h[step], x)
            results.append((b.record(None if events == "one for each step" else shared), h[step]))
            if events == "reused after each wait":
                await shared
        for event, result in results:
            await event
            result.numpy().sum()

    found = [(f.kind, "costing 9 ms" in str(f)) for f in simulate(program).findings]
    assert found == [("broad-wait", True)] * (events == "shared")


@pair
def test_cancellation_releases_staging_pages_under_a_running_copy(simulate, fixed):
    """LMCache/LMCache-Ascend#272"""

    async def send(pool, stream, x):
        h = await pool.get()
        try:
            h.numpy().fill(1)
            stream.memcpy(x, h)
            await stream
        except asyncio.CancelledError:
            if fixed:
                await asyncio.shield(stream)
            raise
        finally:
            pool.put_nowait(h)

    async def program(dev):
        pool, stream, x = asyncio.Queue(), dev.stream(), dev.empty(10**6, np.int8)
        pool.put_nowait(npu.pinned_empty(10**6, np.int8))
        first = asyncio.create_task(send(pool, stream, x))
        await asyncio.sleep(1e-6)
        first.cancel()
        await send(pool, stream, x)

    found = [(f.kind, "was cancelled" in f.fix) for f in simulate(program).findings]
    assert found == ([] if fixed else [("host-race", True)])


@pair
def test_cancellation_leaks_cache_memory(fixed):
    """bigscience-workshop/petals#163"""

    async def main():
        capacity, lock = asyncio.Semaphore(1), asyncio.Lock()

        async def release():
            async with lock:
                await asyncio.sleep(1e-3)
                capacity.release()

        async def session():
            await capacity.acquire()
            try:
                await npu.get_device()
            finally:
                await (asyncio.shield(release()) if fixed else release())

        await asyncio.gather(session(), session(), return_exceptions=True)

    failures = npu.explore(main, runs=3, cancel=True).failures
    assert [type(failure.error) for failure in failures] == ([] if fixed else [npu.DeadlockError])
    for failure in failures:
        with pytest.raises(npu.DeadlockError, match=r"(?s)Semaphore.acquire.*cancelled 'session'"):
            npu.run(main, seed=failure.seed, cancel_at=failure.cancel_at)


@pair
def test_a_download_blocks_the_event_loop(simulate, fixed):
    """michaelfeil/infinity#155"""

    async def heartbeat():
        while True:
            await asyncio.sleep(1e-3)

    async def program(dev):
        beating, a, x = asyncio.create_task(heartbeat()), dev.stream(), dev.empty(4, int)
        await asyncio.sleep(0)
        a.task("encode", 50_000, writes=[x])
        if fixed:
            await a.download(x)
        else:
            a.synchronize()
            x.numpy()
        beating.cancel()

    sim = simulate(program)
    if fixed:
        assert sim.findings == []
        testing.assert_loop_stall(sim.trace, at_most_us=100)
        return
    [finding] = sim.findings
    assert "loop for 50 ms, and delayed 'heartbeat' by 49 ms" in str(finding)
    with pytest.raises(AssertionError, match=r"held it for 50 ms, 50 ms of that in stream\.sync"):
        testing.assert_loop_stall(sim.trace, at_most_us=100)


@pair
def test_an_upload_from_pageable_memory_blocks(simulate, fixed):
    """vllm-project/vllm-ascend#4113"""

    def program(dev):
        a, x = dev.stream(), dev.empty(32, int)
        for _ in range(2):
            a.memcpy(x, npu.pinned(np.arange(32)) if fixed else np.arange(32))
            npu.host_work(900)
            a.task("step", 16_000, reads=[x])

    sim = simulate(program)
    assert [finding.kind for finding in sim.findings] == ([] if fixed else ["pageable-copy"])
    holds(fixed, "host had not queued it yet", testing.assert_duration, sim.trace, 33_000)


@pair
def test_a_correct_but_too_broad_wait(simulate, fixed):
    """deepspeedai/DeepSpeed#8364"""

    def program(dev):
        a, b, x = dev.stream("a"), dev.stream("b"), dev.empty((2, 64), "f4")
        a.task("fill", 100, writes=[x[0]])
        b.wait(a)
        b.task("reduce", 6000, reads=[x[0]])
        reduced = b.record()
        a.task("fill", 100, writes=[x[1]])
        if not fixed:
            a.wait(b)
        a.task("compute", 7000)
        a.wait(reduced)
        a.task("refill", 100, writes=[x[0]])

    sim = simulate(program)
    found = [(f.kind, "'compute', which follows, needs none" in str(f)) for f in sim.findings]
    assert found == ([] if fixed else [("broad-wait", True)])
    spans = sim.trace.select(name="reduce"), sim.trace.select(name="compute")
    holds(fixed, r"compute on 'a' .* held 5.9 ms by the wait", testing.assert_overlap, *spans)


@pair
def test_small_uploads_queue_behind_a_bulk_load(simulate, fixed):
    """sgl-project/sglang#38449"""

    def program(dev):
        a, b, x = dev.stream("a"), dev.stream("b"), dev.empty((5, 4_000_000), np.int8)
        h = npu.pinned(np.ones(4_000_000, np.int8))
        if fixed:
            a.memcpy(x[4, :8], h[:8])
            b.wait(a.record())
        for layer in range(4):
            b.memcpy(x[layer], h)
        if not fixed:
            a.memcpy(x[4, :8], h[:8])
        a.task("layers", 1000, reads=[x[4, :8]])

    sim = simulate(program)
    assert sim.findings == []
    spans = sim.trace.select("a"), sim.trace.select("b")
    holds(fixed, "h2d copy engine, held by memcpy on 'b'", testing.assert_overlap, *spans)


@pair
def test_two_streams_but_no_free_cores(simulate, fixed):
    """NVIDIA/cutlass#335"""

    def program(dev):
        dev.stream("a").task("large", 3500 if fixed else 3200, cores=3 if fixed else 4)
        dev.stream("b").task("small", 650, cores=1)

    trace = simulate(program).trace
    why = "held 3.2 ms waiting for the vector cores, held by large on 'a'"
    holds(fixed, why, testing.assert_overlap, trace.select("b"), trace.select("a"))


def holds(fixed, why_not, assertion, *arguments):
    if fixed:
        assertion(*arguments)
    else:
        with pytest.raises(AssertionError, match=f"(?s)simulated time.*{why_not}"):
            assertion(*arguments)


@pair
def test_a_sender_thread_synchronises_the_wrong_stream(kinds, fixed):
    """vllm-project/vllm-ascend#4574"""

    def send(x, written):
        (written if fixed else x.device.default_stream).synchronize()
        return x.numpy()

    async def program(dev):
        a, x = dev.stream(), dev.empty(64, "f2")
        a.task("attention", 5000, writes=[x])
        await asyncio.to_thread(send, x, a.record())

    assert kinds(program) == ([] if fixed else ["host-race"])


@pytest.mark.parametrize("fix", [None, "record_stream", "wait"])
def test_a_correct_wait_but_no_record_stream(simulate, fix):
    """vllm-project/vllm-ascend#13394"""
    seen = []

    def program(dev):
        a, b = dev.stream("a"), dev.stream("b")
        x = dev.empty(64, "f4", pool=b)
        b.fill(x, 1)
        a.wait(b)
        a.task("sample", 900, reads=[x], run=lambda x: seen.append(x[0]))
        if fix:
            x.record_stream(a) if fix == "record_stream" else b.wait(a.record())
        del x
        y = dev.empty(64, "f4", pool=b)
        b.fill(y, 2)

    found = [finding.fix for finding in simulate(program).findings]
    both = "before x is released, call x.record_stream(a); or else add b.wait(a.record()) there"
    assert (found, seen) == (([], [1]) if fix else ([both], [2]))


@pair
def test_a_graphs_update_signal_arrives_an_iteration_early(simulate, fixed):
    """vllm-project/vllm-ascend#4233"""

    async def program(dev):
        a, b, updated = dev.stream(), dev.stream(), dev.event(external=True)
        with a.capture() as graph:
            a.wait(updated)
            a.reset(updated)
            a.task("attention", 100)
        a.task("busy", 5000)
        for _ in range(2):
            a.replay(graph)
            b.record(updated)
            if fixed:
                await a
        await a

    deadlocks(fixed, "merged with the one before, and the reset at .* cleared", simulate, program)


@pair
def test_a_wait_binds_to_the_next_replay_and_closes_a_cycle(simulate, fixed):
    """sgl-project/sglang#31072"""

    async def program(dev):
        a, b, prerequisite = dev.stream("a"), dev.stream("b"), dev.notify()
        a.task("replay 1", 100)
        done = a.record()
        a.wait(prerequisite)
        a.task("replay 2", 100)
        a.record(None if fixed else done)
        b.wait(done)
        b.task("copy 1", 10)
        copied = b.record()
        b.record(prerequisite)
        await copied

    cycle = "for stream 'b'.*'a' waits for notify prerequisite.*'b' waits for the record .* on 'a'"
    deadlocks(fixed, cycle, simulate, program)


@pair
def test_two_ranks_order_two_collectives_differently(simulate, fixed):
    """vllm-project/vllm-ascend#17233"""

    def program(dev):
        g, h = npu.group([0, 1], "G"), npu.group([0, 1], "H")
        for rank, groups in enumerate([(g, h), (g, h) if fixed else (h, g)]):
            for group in groups:
                group.all_reduce(npu.get_device(rank).tensor([1.0]))
        dev.synchronize()

    report = "rank 0 in collective 1 of 'G', and needs rank 1.*rank 1 in .* 'H', and needs rank 0"
    deadlocks(fixed, report, lambda program: simulate(program, devices=2), program)


def deadlocks(fixed, report, simulate, program):
    if fixed:
        assert simulate(program).findings == []
    else:
        with pytest.raises(npu.DeadlockError, match=f"(?s){report}"):
            simulate(program)


@pair
def test_an_innocent_operator_synchronises_during_capture(dev, fixed):
    """vllm-project/vllm-ascend#2473"""
    a, x = dev.stream(), dev.empty(8, int)
    refused = pytest.raises(npu.CaptureError, match=r"(?s)107027.*a.capture\(\).*a.synchronize\(\)")
    with contextlib.nullcontext() if fixed else refused, a.capture():
        a.fill(x, 1)
        if not fixed:
            a.synchronize()
    assert a.query()


@pair
def test_a_forked_stream_never_rejoins_the_capture(dev, fixed):
    """vllm-project/vllm-ascend#13792"""
    a, b = dev.stream("a"), dev.stream("b")
    report = r'(?s)\'b\' entered the capture at .* add a.wait\(b.record.*107025.*b.task\("experts"'
    with (
        contextlib.nullcontext() if fixed else pytest.raises(npu.CaptureError, match=report),
        a.capture(),
    ):
        b.wait(a.record())
        b.task("experts", 10)
        if fixed:
            a.wait(b)
    assert b.query()


@pair
@pytest.mark.parametrize("pooled", [False, True])
def test_a_weight_reload_leaves_the_graph_on_the_old_address(simulate, lines, fixed, pooled):
    """vllm-project/vllm-ascend#13902"""

    def program(dev):
        a = dev.stream()
        weights = dev.empty(8, "f4", pool=a if pooled else None)
        a.fill(weights, 1)
        with a.capture() as graph:
            a.task("layer", 10, reads=[weights])
        a.replay(graph)
        if not fixed:
            weights = dev.empty(8, "f4")
        a.fill(weights, 2)
        a.replay(graph)

    found = [(finding.kind, *lines(finding)) for finding in simulate(program).findings]
    report = (
        "use-after-free",
        'a.task("layer", 10, reads=[weights])',
        'weights = dev.empty(8, "f4")',
    )
    assert found == ([] if fixed else [report])


@pair
def test_an_earlier_fault_is_reported_at_a_later_sync(dev, fixed):
    """vllm-project/vllm-ascend#13218"""
    dev.set_failure_mode("stop")
    a = dev.stream()
    a.task("k1", 10, run=lambda: 1 / fixed)
    for _ in range(3):
        a.task("later", 10)
    report = r'(?s)a.task\("k1".*3 later tasks did not run'
    with contextlib.nullcontext() if fixed else pytest.raises(npu.TaskError, match=report):
        a.synchronize()
    assert len(npu.current().trace.select(name="later")) == 3 * fixed


@pair
def test_the_traceback_blames_the_next_operator(dev, fixed):
    """vllm-project/vllm-ascend#7360"""
    dev.set_failure_mode("stop")
    dev.default_stream.task("convolution", 10, run=lambda: 1 / fixed)
    npu.host_work(50)
    report = r"(?s)'convolution' failed.*queued at .*task\(\"convolution\""
    with contextlib.nullcontext() if fixed else pytest.raises(npu.TaskError, match=report):
        dev.default_stream.task("gating", 10)
    assert npu.current().findings == []
