import asyncio
import contextlib
import itertools
import random
import signal
import struct
import subprocess
import sys
import tracemalloc
import zlib

import msgspec
import pytest

import npuloop as npu
from npuloop.scheduler.trace import file, recorder
from npuloop.scheduler.trace.trace import body_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(recorder, "SPANS_IN_BLOCK", 16)


async def busy(dev, jobs=4):
    shared = dev.empty(64, "float32")

    async def job(number):
        stream = dev.stream(f"job{number}")
        for _ in range(3):
            with npu.annotate("step"):
                stream.fill(mine := dev.empty(4096, "float32"), 1)
                npu.ops.exp(mine, stream=stream)
                stream.task("racy", 30 + number, writes=[shared])
                dev.default_stream.wait(stream)
                await stream

    await asyncio.gather(*map(job, range(jobs)))


def contents(trace):
    return trace.notes, trace.cut_short, body_of(trace)


def study(trace, folder):
    trace.summary(), trace.explain(), trace.at(trace.start_ns), trace.diff(trace)
    for format in ("html", "perfetto", "ascend")[: 3 if trace.select(kind="kernel") else 2]:
        trace.export(folder / format, format)
    trace.what_if(host_scale=2)


def test_a_streamed_trace_is_the_one_that_memory_would_hold(simulate, tmp_path):
    kept, streamed = (simulate(busy, pipes=True, trace=to) for to in (True, tmp_path / "run.npt"))
    assert len(kept.trace.spans) > 100
    assert kept.trace.findings
    assert contents(streamed.trace) == contents(kept.trace)
    assert contents(npu.Trace.load(tmp_path / "run.npt")) == contents(kept.trace)


def test_an_older_file_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "run.npt").write_text("older")
    with npu.Simulation(trace="run.npt") as sim:
        monkeypatch.chdir(tmp_path.parent)
        npu.host_work(5)
        assert (sim.trace.duration_ns, sim.trace.cut_short) == (5000, False)
        assert path.read_text() == "older"
    assert list(tmp_path.iterdir()) == [path]
    assert npu.Trace.load(path).duration_ns == 5000


def test_a_file_that_something_else_wrote_is_neither_added_to_nor_read(tmp_path):
    def save_midway():
        with npu.Simulation(trace=path) as sim:
            npu.host_work(5)
            sim.trace.save(path)

    path = tmp_path / "run.npt"
    with pytest.raises(npu.TraceError, match="something else has written it"):
        save_midway()
    assert npu.Trace.load(path).duration_ns == 5000
    first, second = (npu.Simulation(trace=path) for _ in range(2))
    first.run(asyncio.sleep, 1), second.run(asyncio.sleep, 2)
    with pytest.raises(npu.TraceError, match="something else has written it"):
        first.trace.summary()


def test_run_says_when_the_program_overrules_its_output(cli, tmp_path):
    (tmp_path / "program.py").write_text("import npuloop\nwith npuloop.Simulation(trace=False): 0")
    assert "run.npt was not written" in cli("run", "program.py", "-o", "run.npt")[2]


def test_a_bad_path_stops_the_run_before_it_starts(tmp_path):
    with pytest.raises(npu.TraceError, match=r"cannot write .*absent"):
        npu.Simulation(trace=tmp_path / "absent" / "run.npt").run(pytest.fail)


def test_memory_stays_flat(tmp_path, round_chip):
    def peak(tasks):
        tracemalloc.start()
        with npu.Simulation(round_chip(queue_depth=64), trace=tmp_path / f"{tasks}.npt"):
            for _ in range(tasks):
                npu.get_device().default_stream.task("work", 100)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(5000) < 1.2 * peak(500)


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("raise KeyboardInterrupt", 130),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (os.stat('run.npt').st_size + 99,) * 2)", 1),
    ],
)
def test_a_run_that_is_cut_short_leaves_a_trace(cli, tmp_path, end, status):
    (tmp_path / "program.py").write_text(
        "import os, resource, signal, npuloop\n"
        f"for _ in range(5000): npuloop.get_device().default_stream.task('work', 1)\n{end}"
    )
    launch = "import sys, npuloop.tools.cli as cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", launch, "run", "program.py", "-o", "run.npt"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (run.returncode, "cannot write" in run.stderr) == (status, status == 1)
    trace = npu.Trace.load(tmp_path / "run.npt")
    assert trace.cut_short
    assert len(trace.select(name="work")) > 4000
    assert ("replay run.npt" in run.stderr) == (status > 0)
    assert "cut short" in cli("summary", "run.npt")[1]
    assert "cut short" in cli("replay", "run.npt", "--at", "1ms", "--json")[1]
    gate, report, _ = cli("diff", "run.npt", "run.npt", "--fail-above", 5)
    assert (gate, "cut short" in report) == (1, True)


def test_an_interrupt_in_the_middle_of_a_block_spares_the_others(simulate, tmp_path, monkeypatch):
    frame, count = file._frame, itertools.count()

    def interrupted(content):
        if next(count) == 3:
            raise KeyboardInterrupt
        return frame(content)

    def program(dev):
        for _ in range(50):
            dev.stream().task("work", 1)

    whole = body_of(simulate(program).trace).spans
    monkeypatch.setattr(file, "_frame", interrupted)
    with pytest.raises(KeyboardInterrupt):
        simulate(program, trace=tmp_path / "run.npt")
    trace = npu.Trace.load(tmp_path / "run.npt")
    assert trace.cut_short
    assert body_of(trace).spans == whole[: len(trace.spans)] != []


def test_a_trace_that_is_cut_anywhere_opens_and_can_be_studied(simulate, tmp_path):
    whole = body_of(simulate(busy, trace=(path := tmp_path / "run.npt")).trace).spans
    data, counts = path.read_bytes(), set()
    for size in range(len(data) - 1, 12 + len(frames(data)[0]) + 8, -len(data) // 20):
        path.write_bytes(data[:size])
        npu.Trace.load(path).save(path)
        trace = npu.Trace.load(path)
        assert (trace.cut_short, len(trace.notes)) == (True, 1)
        assert body_of(trace).spans == whole[: len(trace.spans)]
        counts.add(len(trace.spans))
        study(trace, tmp_path)
    assert len(counts) > 5


def frames(data):
    found, at = [], 12
    while at < len(data):
        length = int.from_bytes(data[at : at + 4], "little")
        found.append(data[at + 8 : (at := at + 8 + length)])
    return found


@pytest.mark.parametrize("seed", range(4))
def test_damaged_bytes_are_never_read_as_other_spans(simulate, tmp_path, seed):
    whole = body_of(simulate(busy, trace=(path := tmp_path / "run.npt")).trace).spans
    chance, data = random.Random(seed), path.read_bytes()
    for _ in range(100):
        at = chance.randrange(len(data))
        damaged = data[:at] + chance.randbytes(chance.randrange(3)) + data[at + 1 :]
        path.write_bytes(damaged)
        with contextlib.suppress(npu.TraceError):
            trace = npu.Trace.load(path)
            assert body_of(trace).spans == whole[: len(trace.spans)]
            assert trace.cut_short or damaged == data


@pytest.mark.parametrize("seed", range(4))
def test_a_wrong_value_with_a_good_checksum_is_read_or_refused(simulate, tmp_path, seed):
    simulate(busy, trace=(path := tmp_path / "run.npt"))
    chance, data, refused = random.Random(seed), path.read_bytes(), 0
    for _ in range(40):
        parts = [msgspec.msgpack.decode(frame) for frame in frames(data)[:-1]]
        holder, key = parts, chance.randrange(len(parts))
        while isinstance(inner := holder[key], list | dict) and inner and chance.random() < 0.95:
            holder, key = (
                inner,
                chance.choice(list(inner if type(inner) is dict else range(len(inner)))),
            )
        holder[key] = chance.choice([None, -1, 0, 1, 7, 2**63, 0.5, "", "x", [], {}, [3]])
        payloads = [*map(msgspec.msgpack.encode, parts), b""]
        framed = (struct.pack("<II", len(each), zlib.crc32(each)) + each for each in payloads)
        path.write_bytes(data[:12] + b"".join(framed))
        try:
            study(npu.Trace.load(path), tmp_path)
        except npu.NpuError:
            refused += 1
    assert 0 < refused < 40
