import asyncio
import os
import subprocess
import sys

import pytest

import npuloop as npu
from npuloop.tools.traces.analysis.summary import summarize


async def two_streams(dev):
    a, b = dev.stream("a"), dev.stream("b", priority=2)
    with npu.annotate("step"):
        a.task("first", 10)
        event = a.record()
        a.task("second", 10)
        b.wait(event)
        b.task("third", 40, cores=2)
        await b


def test_selections_measure_work_and_never_waits(simulate):
    trace = simulate(two_streams).trace
    a, b = trace.select(stream="a"), trace.select(stream="b", device=0)
    assert [span.name for span in b] == ["wait", "third"]
    assert (trace.duration_ns, a.busy_ns, b.busy_ns) == (50_000, 20_000, 40_000)
    assert (a.overlap(b), b.overlap(a), trace.select(name="absent").overlap(a)) == (0.5, 0.25, 0)
    assert trace.select(name="step")[0].duration_ns == 50_000
    summary = summarize(trace)
    assert summary.computing_ns == 50_000
    assert [(s.name, s.tasks, s.waiting_ns) for s in summary.streams] == [
        ("a", 2, 0),
        ("b", 1, 10_000),
    ]


def test_spans_keep_their_causes_sites_and_demands(simulate):
    trace = simulate(two_streams, {"launch_call_ns": 1000}).trace
    span = {span.name: span for span in trace.select(device=0)}
    assert {name: s.cause for name, s in span.items()} == {
        "first": "host",
        "record": "stream order",
        "second": "stream order",
        "wait": "event",
        "third": "stream order",
    }
    assert span["wait"].after == (span["record"].id,)
    third = span["third"]
    [call] = [s for s in trace.select(kind="host") if s.id == third.parent]
    assert (call.name, call.end_ns, third.queued_ns) == ("stream.task", 3000, 3000)
    assert (third.cost.resource, third.cost.units, third.cost.basis) == ("vector", 2, "given")
    assert trace.lanes[third.lane].priority == 2
    site = trace.sites[third.site]
    assert (site.file, site.text) == (__file__, 'b.task("third", 40, cores=2)')
    assert trace.chip["launch_call_ns"] == 1000


def test_each_host_task_has_a_lane_that_says_what_woke_it(simulate):
    async def consumer(queue):
        await queue.get()
        stream = npu.get_device().default_stream
        stream.task("work", 5)
        await stream

    async def program(dev):
        queue = asyncio.Queue()
        task = asyncio.create_task(consumer(queue), name="worker")
        await asyncio.sleep(1e-6)
        npu.host_work(2)
        queue.put_nowait(1)
        await task

    trace = simulate(program).trace
    [work], [host_work] = trace.select(name="work"), trace.select(name="host_work")
    awaits = {trace.sites[s.site].text: s for s in trace.select(kind="await") if s.site}
    assert {text: (s.cause, s.start_ns, s.end_ns) for text, s in awaits.items()} == {
        "await asyncio.sleep(1e-6)": ("timer", 0, 1000),
        "await queue.get()": ("task", 0, 3000),
        "await stream": ("device", 3000, 8000),
        "await task": ("task", 3000, 8000),
    }
    assert awaits["await queue.get()"].after == (host_work.id,)
    assert awaits["await stream"].after == (work.id,)
    assert trace.lanes[awaits["await stream"].lane].name == "worker"


def test_a_saved_trace_opens_whole(simulate, tmp_path):
    def program(dev):
        held = dev.empty(3, "int8")
        for _ in range(9000):  # more than one block
            dev.default_stream.task("名前", 1, writes=[held])

    trace = simulate(program).trace
    trace.save(tmp_path / "run.npt")
    loaded = npu.Trace.load(str(tmp_path / "run.npt"))
    for part in ("spans", "lanes", "sites", "memory", "chip"):
        assert getattr(loaded, part) == getattr(trace, part)


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    (tmp_path / "program.py").write_text("""
import asyncio, sys, npuloop as npu
async def job(us):
    try:
        await asyncio.sleep(9)
    finally:
        npu.get_device().default_stream.task("clean up", us)
async def main():
    async with asyncio.timeout(1), asyncio.TaskGroup() as group:
        for us in range(30):
            group.create_task(job(us))
for name in sys.argv[1:]:
    sim = npu.Simulation(seed=3)
    try:
        sim.run(main)
    except TimeoutError:
        sim.trace.save(name)
""")
    for hash_seed in "12":
        command = [sys.executable, "program.py", f"{hash_seed}a.npt", f"{hash_seed}b.npt"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    contents = [path.read_bytes() for path in tmp_path.glob("*.npt")]
    assert (len(contents), len(set(contents))) == (4, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "found an empty file"),
        (lambda data: b'{"traceEvents": []}', "expected an npuloop trace"),
        (lambda data: data[:8] + b"\x09" + data[9:], "format 1, found 9"),
        (lambda data: data[:30], "cut short: expected a whole header"),
        (lambda data: data[:40] + b"??" + data[42:], "fails its checksum"),
        (lambda data: data + data, "goes on after its end"),
    ],
)
def test_a_file_that_is_no_trace(simulate, tmp_path, damage, message):
    path = tmp_path / "run.npt"
    simulate(two_streams).trace.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(npu.TraceError, match=f"run.npt: .*{message}"):
        npu.Trace.load(path)


def test_a_failed_save_leaves_nothing_behind(simulate, tmp_path):
    trace, folder = simulate(two_streams).trace, tmp_path / "out"
    (folder / "taken").mkdir(parents=True)
    with pytest.raises(npu.TraceError, match="cannot write"):
        trace.save(folder / "taken")
    assert os.listdir(folder) == ["taken"]


def test_select_refuses_an_unknown_kind_but_not_an_absent_one(simulate):
    trace = simulate(lambda dev: dev.default_stream.task("work", 1)).trace
    assert trace.select(kind="collective") == ()
    with pytest.raises(npu.ArgumentError, match=r"a kind among kernel, copy, .* found 'kernal'"):
        trace.select(kind="kernal")
