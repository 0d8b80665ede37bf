import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import kernel, library
from npuloop.scheduler.debug.dumps import watch


def model(dev, scale=1):
    x = dev.tensor(np.float16([1, 2, 3, 4] * 4))
    for step in range(3):
        npu.current().dump.step = step
        grown = ops.mul(x, 2 * scale if step == 1 else 2)
        ops.add(x, grown, out=x)
    library.add[1](x, grown, dev.empty(16, "f2"), 16)


def dumped(simulate, program=model, **options):
    simulate(program, dump=npu.Dump(sink := npu.MemorySink(), **options))
    return sink


def names(sink):
    return [each.name for each in npu.read_dumps(sink)]


def test_inputs_are_as_they_were_before_the_task(simulate):
    files = [each.read() for each in npu.read_dumps(dumped(simulate))]
    assert [each.name for each in files] == ["mul0", "add0", "mul1", "add1", "mul2", "add2", "add3"]
    assert [each.array[0] for each in files[1].inputs + files[1].outputs] == [1, 2, 3]
    assert [each.array[0] for each in files[-1].inputs + files[-1].outputs] == [27, 18, 45]
    assert files[1].attributes["source"] == "ops.add(x, grown, out=x)"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"names": "grown"}, ["mul0", "mul1", "mul2"]),
        ({"names": ["add*"], "exclude": "add1", "level": "op"}, ["add0", "add2"]),
        ({"steps": "0|2-9", "names": "mul"}, ["mul0", "mul2"]),
        ({"steps": [1]}, ["mul1", "add1"]),
        ({"kinds": "overflow"}, []),
    ],
)
def test_filters(simulate, options, expected):
    assert names(dumped(simulate, **options)) == expected


def test_modes_statistics_and_overflow(simulate):
    files = [npu.read_dumps(dumped(simulate, mode=mode))[1].read() for mode in ("input", "output")]
    assert [(len(each.inputs), len(each.outputs)) for each in files] == [(2, 0), (0, 1)]
    assert npu.read_dumps(dumped(simulate, data="stats"))[0].statistics()[1]["Max"] == 8
    assert names(dumped(simulate, lambda dev: model(dev, 5000), kinds="overflow"))[0] == "mul1"


@pytest.mark.parametrize("data", ["tensor", "stats"])
def test_compare_names_the_first_operator(simulate, data):
    good, off, burst = (
        dumped(simulate, lambda d, s=s: model(d, s), data=data) for s in (1, 1.1, 5000)
    )
    assert (
        npu.compare_dumps(good, good).first is npu.compare_dumps(good, off, rtol=0.2).first is None
    )
    assert npu.compare_dumps(good, off).first.name == npu.compare_dumps(burst).first.name == "mul1"


def test_a_dump_changes_no_time_and_hides_no_race(simulate, tmp_path):
    def racy(dev):
        x, up = dev.empty(50_000, "f4"), dev.stream()
        up.memcpy(x, npu.pinned(np.ones(x.shape, "f4")))
        ops.relu(x)

    plain, watched = (simulate(racy, dump=dump) for dump in (None, tmp_path / "out"))
    assert list(plain.trace.spans) == list(watched.trace.spans)
    assert [finding.kind for finding in watched.findings] == ["race"]
    assert "has NaN in 50000" in npu.compare_dumps(tmp_path / "out").why


def test_scopes_and_chosen_tensors(simulate):
    sink = npu.MemorySink()

    def program(dev):
        x, dump = dev.tensor(np.ones(2, "f4")), npu.current().dump
        with dump.scope(npu.Dump(sink, kinds=["operator", "detail"])):
            assert [dump.is_on(kind) for kind in ("operator", "args_exception", "overflow")] == [
                True,
                True,
                False,
            ]
            dev.stream().dump("early", ops.relu(x))
            with dump.scope(None):
                ops.abs(x)
        assert not dump.is_on()
        dev.default_stream.dump("off", x)

    assert simulate(program).findings == []
    assert names(sink) == ["early0", "relu0"]


def test_the_layout_and_names_that_try_to_leave_it(simulate, tmp_path):
    def program(dev):
        s, x = dev.stream(), dev.tensor(np.ones(2, "f4"))
        s.task("../../a b\\\0" + "é" * 300, 5, reads=[x])
        with s.capture() as graph:
            ops.relu(x, stream=s)
        s.replay(graph)
        s.replay(graph)

    for _ in range(2):
        simulate(program, dump=npu.Dump(tmp_path / "out", steps="0-1"))
    paths = [
        Path(each.path).relative_to(tmp_path).as_posix()
        for each in npu.read_dumps(tmp_path / "out")
    ]
    assert re.fullmatch(r"out/\d{14}/0/______a_b__é+\.[\wé]+\.\d+\.2\.\d{16}", paths[0])
    assert re.fullmatch(r"out/\d{14}/0/graph/0/1/relu\.relu1\.\d+\.2\.\d{16}", paths[2])
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_a_full_disk_leaves_no_half_of_a_file(simulate, tmp_path, round_chip):
    resource, chip = pytest.importorskip("resource"), round_chip()
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with (
            pytest.raises(npu.DumpError, match=r"nothing was dumped from 0/relu\.relu1"),
            npu.Simulation(chip, dump=tmp_path / "out"),
        ):
            for size in (4, 4096, 4):
                ops.relu(npu.get_device().tensor(np.ones(size, "f4")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [each.name[:10] for each in (tmp_path / "out").rglob("*") if each.is_file()] == [
        "relu.relu0"
    ]


def faulted(simulate, program, **options):
    with pytest.raises(npu.TaskError):
        simulate(
            program, dump=npu.Dump(sink := npu.MemorySink(), **{"kinds": "exception"} | options)
        )
    return sink


def bad_index(dev):
    ops.gather(dev.tensor(np.ones((4, 2), "f2")).T, dev.tensor([1, 9]), dim=-1)


def test_a_fault_is_written_out_and_run_again(simulate):
    [entry] = npu.read_dumps(sink := faulted(simulate, bad_index))
    file = entry.read()
    assert re.fullmatch(r"extra-info/data-dump/0/gather\.gather0\.\d+\.\d{17}", entry.path)
    assert (file.inputs[1].array.tolist(), "found 9" in file.message) == ([1, 9], True)
    assert "dim=-1" in file.attributes["source"]
    assert {"block_dim", "tiling_data", "stream_id", "task_id"} < file.attributes.keys()
    with pytest.raises(npu.TaskError, match="from 0 to 3, found 9"):
        npu.rerun(sink)


def doubling(limit):
    @kernel
    def double(core, x, y, factor):
        tile = core.local("ub", 8, "f4")
        core.copy(tile, x)
        core.barrier()
        core.mul(tile, tile, factor)
        core.barrier()
        core.copy(y, tile)
        core.check(core.get(tile) < limit, "found %d", core.get(tile))

    return double


def test_a_kernel_runs_again_from_the_inputs_that_it_overwrote(simulate):
    def program(dev):
        x = dev.tensor(np.full(8, 3, "f4"))
        doubling(5)[1](x, x, factor=2)

    [entry] = npu.read_dumps(sink := faulted(simulate, program, kinds="detail"))
    assert entry.type == "exception_info"
    assert np.frombuffer(entry.read().buffers[0], "f4")[0] == 6
    assert re.search(r"check failed at test_dumping.py:\d+: found 6", sink.printed[0])
    with pytest.raises(npu.DumpError, match="'double' is not a built-in"):
        npu.rerun(sink)
    with pytest.raises(npu.TaskError, match="found 6"):
        npu.rerun(sink, doubling(5))
    assert npu.rerun(sink, doubling(7))[0].tolist() == [6] * 8


def test_an_opaque_task_runs_again(simulate):
    def program(dev):
        x, y = dev.tensor([5]), dev.tensor([10])
        dev.default_stream.task("t", 1, [x], [y], lambda x, y: np.add(x, y, y)[3])

    assert npu.rerun(faulted(simulate, program), lambda x, y: np.add(x, y, y))[0] == 15


def test_compare_blames_a_fault_and_forgets_it_with_the_next_run(simulate, tmp_path):
    def program(dev, index):
        ops.relu(ops.gather(ops.abs(dev.tensor(np.ones(2, "f4"))), dev.tensor([index])))

    with pytest.raises(npu.TaskError):
        simulate(lambda dev: program(dev, 9), dump=tmp_path / "a" / "out")
    assert "gather0, after 1 that are fine: it faulted" in str(npu.compare_dumps(tmp_path / "a"))
    simulate(lambda dev: program(dev, 1), dump=tmp_path / "a" / "out")
    assert str(npu.compare_dumps(tmp_path / "a")) == "All 3 operators are fine."


def test_a_kernel_is_not_blamed_for_what_it_left_unwritten(simulate):
    @kernel
    def half(core, x, y):
        core.copy(tile := core.local("ub", 8, "f4"), x)
        core.barrier()
        core.copy(y[:8], tile)

    def program(dev):
        ops.fill((arena := dev.empty(24, "f4"))[:8], 1)
        half[1](arena[:8], arena[8:])

    file = npu.read_dumps(sink := dumped(simulate, program))[1].read()
    assert [[each.array.size for each in side] for side in (file.inputs, file.outputs)] == [
        [8],
        [16],
    ]
    assert npu.compare_dumps(sink).first is npu.compare_dumps(sink, sink).first is None


@pytest.mark.parametrize(("later", "kept"), [(7, True), (8, False)])
def test_an_overwritten_slot_is_recognised(simulate, monkeypatch, later, kept):
    monkeypatch.setattr(watch, "_SIZE_WORDS", 20)

    def program(dev):
        bad_index(dev)
        for _ in range(later):
            dev.default_stream.task("later", 1)

    [entry] = npu.read_dumps(faulted(simulate, program, kinds="args_exception"))
    assert (bool(entry.read().inputs), "overwritten" not in entry.read().message) == (kept, kept)


@kernel
async def chatty(core, x, lines=1):
    tile = core.local("ub", 2, "f4")
    core.timestamp("start")
    core.copy(tile, x)
    await core.sync_all()
    core.timestamp("loaded")
    core.dump(tile)
    for line in range(lines):
        core.printf("line %d of block %d\n", line, core.index)


def test_prints_come_in_block_order_and_timestamps_in_the_trace(simulate, capsys):
    trace = simulate(lambda dev: chatty[2](dev.tensor(np.float32([1, 2])))).trace
    assert capsys.readouterr().out.splitlines() == [
        f"[chatty, vector block {block}] {line}"
        for block in (0, 1)
        for line in ("tile: float32[2] in ub", "[1. 2.]", f"line 0 of block {block}")
    ]
    [task], marks = trace.select(kind="kernel"), trace.select(kind="mark")
    assert [(m.name, m.start_ns) for m in marks[1:3]] == [
        ("start", task.start_ns + 1000),
        ("loaded", task.end_ns),
    ]
    assert list(trace.what_if().spans) == list(trace.spans)


def test_a_full_print_area_says_so(simulate):
    def program(dev):
        chatty[1](dev.tensor(np.float32([1, 2])), 10)

    dump = npu.Dump(sink := npu.MemorySink(), kinds=(), kernel_data="printf")
    simulate(program, {"print_area_bytes": 48 + 3 * (8 + 18)}, dump=dump)
    *shown, last = sink.printed[0].splitlines()
    assert (len(shown), "7 more records were lost" in last) == (3, True)


def test_the_vendors_json_on_the_command_line(cli, tmp_path):
    layers = [{"model_name": "m", "layer": ["relu*"], "opname_blacklist": [{"name": "relu1"}]}]
    config = {"dump": {"dump_path": "out", "dump_list": layers, "dump_data": "stats"}}
    (tmp_path / "acl.json").write_text("\ufeff" + json.dumps(config), "utf-8")
    script = "from npuloop import *\nx = get_device().tensor([1])\nops.relu(ops.relu(ops.abs(x)))"
    (tmp_path / "p.py").write_text(script)
    assert cli("run", "p.py", "--dump", "acl.json")[0] == 0
    [entry] = npu.read_dumps("out")
    assert (entry.name, [row["role"] for row in entry.statistics()]) == ("relu0", ["output"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dump_path": "x"}, "turns nothing on"),
        ({"dump_op_switch": "on"}, "expected a dump_path"),
        ({"dump_op_switch": "on", "dump_scene": "lite_exception"}, "one kind of dump"),
        ({"dump_scene": "watcher"}, "dump_scene: expected one of"),
        ({"dump_mod": "all"}, "unknown field `dump_mod`"),
        ({"dump_path": "x", "dump_debug": "on", "dump_step": "1,2"}, r'such as "0\|5-10"'),
        ({"dump_list": [{"watcher_nodes": ["a"]}]}, "not modelled"),
    ],
)
def test_a_bad_configuration(tmp_path, settings, message):
    (tmp_path / "acl.json").write_text(json.dumps({"dump": settings}))
    with pytest.raises(npu.DumpError, match=f"acl.json: .*{message}"):
        npu.Simulation(dump=tmp_path / "acl.json")
