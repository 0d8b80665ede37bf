"""The vendor's kernel simulator: its trace.json, the use of pipes, and the path of instructions."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuloop as npu
from npuloop.kernels import library
from npuloop.scheduler.trace.trace import Trace, header_of
from npuloop.tools.traces.analysis.pipes import (
    PipeUse,
    bound,
    computing_ns,
    instruction_path,
    pipe_uses,
)
from npuloop.tools.traces.imports.chrome import parse
from npuloop.tools.traces.imports.instructions import read_instructions

VECTOR_CORE = "core0.veccore0"
CUBE_CORE = "core0.cubecore0"
ORIGIN_NS = 1278
HEADER = "/opt/toolkit/aarch64-linux/tikcpp/tikcfw/impl/kernel_tpipe_impl.h:47"
LOADED = "PIPE:MTE2,TRIGGERPIPE:VEC,FLAGID:0,"
ADDED = "PIPE:VEC,TRIGGERPIPE:MTE3,FLAGID:0,"


def microseconds(ns):
    """The vendor holds its times in 32-bit floats."""
    return float(np.float32(ns / 1000))


def instruction(name, pipe, start, end, code="", detail="", core=VECTOR_CORE):
    args = {"code": code, "detail": detail, "pc_addr": "0x1000"}
    times = {"ts": microseconds(ORIGIN_NS + start), "dur": microseconds(end - start)}
    return [{"args": args, "name": name, "ph": "X", "pid": core, "tid": pipe, **times}]


def flag(name, pipe, start, end, detail, core=VECTOR_CORE, id="core0.veccore0_0"):
    both = {"id": id, "name": name, "pid": core, "tid": pipe}
    return [
        {"args": {"detail": detail}, "ph": "B", "ts": microseconds(ORIGIN_NS + start), **both},
        {"args": {}, "ph": "E", "ts": microseconds(ORIGIN_NS + end), **both},
    ]


def read(*groups):
    events = list(itertools.chain(*groups))
    data = json.dumps({"profilingType": "op", "traceEvents": events}).encode()
    return Trace(*read_instructions(parse(data).trace_events))


def path(trace):
    return [
        (start, end, f"gap before {span.name}" if is_gap else span.name)
        for start, end, span, is_gap in instruction_path(trace)
    ]


def waited_for(trace):
    """The end of each wait that has an `after`, and the end of the instruction that it names."""
    ends = {span.id: span.end_ns for span in trace.spans}
    return [(span.end_ns, ends[id]) for span in trace.spans for id in span.after]


def assert_path_covers(trace):
    pieces = instruction_path(trace)
    edges = [trace.start_ns] + [end for _, end, _, _ in pieces]
    assert [start for start, _, _, _ in pieces] == edges[:-1]
    assert sum(end - start for start, end, _, _ in pieces) == trace.duration_ns
    for start, end, span, is_gap in pieces:
        assert start < end
        if is_gap:
            assert end <= span.start_ns
        else:
            assert span.start_ns <= start < end <= span.end_ns


@pytest.fixture
def add():
    """A kernel that loads two inputs, adds them and stores the result."""
    flow = {"cat": "MTE2ToVECTOR", "id": "core0.veccore0_0", "name": "flow", "pid": VECTOR_CORE}
    return read(
        [{"args": {"sort_index": 2}, "name": "process_sort_index", "ph": "M", "pid": VECTOR_CORE}],
        instruction("LD_XD_XN", "SCALAR", 0, 10),
        instruction("LOAD_X", "MTE2", 10, 210),
        instruction("LOAD_Y", "MTE2", 12, 310),
        instruction("VADD", "VECTOR", 316, 346),
        instruction("MOVEMASK", "VECTOR", 318, 347),
        instruction("MOV_UB_TO_OUT", "MTE3", 360, 500),
        instruction("BAR", "ALL", 500, 501, detail="PIPE:ALL"),
        instruction("END", "FLOWCTRL", 505, 505),
        flag("SET_FLAG", "MTE2", 310, 311, LOADED),
        flag("WAIT_FLAG", "VECTOR", 14, 314, LOADED),
        [{"ph": "s", "tid": "MTE2", "ts": 1.589, **flow}],
        [{"ph": "t", "tid": "VECTOR", "ts": 1.592, **flow}],
        flag("SET_FLAG", "VECTOR", 347, 348, ADDED, id="core0.veccore0_1"),
        flag("WAIT_FLAG", "MTE3", 16, 358, ADDED, id="core0.veccore0_1"),
        instruction("0x1000", "CACHEMISS", -200, -199),
    )


def test_the_lanes_and_the_header(add):
    pipes = ["s", "v", "mte2", "mte3", "all", "flowctrl"]
    assert [lane.name for lane in add.lanes] == [f"core0/veccore0.{pipe}" for pipe in pipes]
    assert add.title == "505 ns of simulated time from the vendor's kernel simulator"
    assert (add.start_ns, header_of(add).origin_ns) == (0, ORIGIN_NS)
    assert add.notes == ["Instruction cache misses, left out as they are not instructions: 1."]
    assert {span.name for span in add.select(kind="wait")} == {"SET_FLAG", "WAIT_FLAG", "BAR"}


def test_busy_time_is_a_union_and_leaves_out_flags_and_barriers(add):
    assert pipe_uses(add) == [
        PipeUse("core0/veccore0", "s", 1, 10, 0),
        PipeUse("core0/veccore0", "v", 2, 31, 300 + 1),
        PipeUse("core0/veccore0", "mte2", 2, 300, 1),
        PipeUse("core0/veccore0", "mte3", 1, 140, 342),
        PipeUse("core0/veccore0", "flowctrl", 1, 0, 0),
    ]
    assert computing_ns(add) == 10 + 300 + 31 + 140
    assert bound(pipe_uses(add)) == (
        "The mte2 pipe of core0/veccore0 bounds the kernel: "
        "it is busy for 300 ns with loads from global memory."
    )


def test_the_path_goes_through_flags_and_barriers(add):
    assert path(add) == [
        (0, 10, "LD_XD_XN"),
        (10, 210, "LOAD_X"),
        (210, 310, "LOAD_Y"),
        (310, 311, "SET_FLAG"),
        (311, 314, "WAIT_FLAG"),
        (314, 316, "gap before VADD"),
        (316, 346, "VADD"),
        (346, 347, "MOVEMASK"),
        (347, 348, "SET_FLAG"),
        (348, 358, "WAIT_FLAG"),
        (358, 360, "gap before MOV_UB_TO_OUT"),
        (360, 500, "MOV_UB_TO_OUT"),
        (500, 501, "BAR"),
        (501, 505, "gap before END"),
    ]


@pytest.mark.parametrize(
    ("pipe", "work"),
    [
        ("SCALAR", "scalar"),
        ("VECTOR", "vector"),
        ("CUBE", "cube"),
        ("MTE1", "loads"),
        ("MTE3", "stores"),
        ("FIXP", "stores"),
        ("RVECEX", "its instructions"),
    ],
)
def test_the_bound_says_what_the_pipe_does(pipe, work):
    trace = read(instruction("A", "MTE2", 0, 5), instruction("B", pipe, 0, 6, core=CUBE_CORE))
    assert work in bound(pipe_uses(trace)).partition("cubecore0 bounds the kernel")[2]


def test_a_set_flag_that_waits_for_its_pipe_is_not_work():
    trace = read(instruction("LOAD", "MTE2", 0, 100), flag("SET_FLAG", "MTE2", 2, 104, LOADED))
    assert pipe_uses(trace) == [PipeUse("core0/veccore0", "mte2", 1, 100, 4)]
    assert path(trace) == [(0, 100, "LOAD"), (100, 104, "SET_FLAG")]


@pytest.mark.parametrize("names", [("SET_FLAG", "WAIT_FLAG"), ("set_event", "wait_event")])
def test_flags_match_in_order_on_each_core(names):
    set_flag, wait_flag = names
    trace = read(
        flag(set_flag, "MTE2", 0, 1, LOADED, core="core1.veccore0"),
        flag(set_flag, "VECTOR", 2, 3, ADDED),
        flag(set_flag, "MTE2", 19, 20, LOADED),
        flag(set_flag, "MTE2", 9, 10, LOADED),
        *(flag(wait_flag, "VECTOR", end - 1, end, LOADED) for end in (30, 40, 50)),
    )
    assert waited_for(trace) == [(30, 10), (40, 20)]


@pytest.mark.parametrize(
    ("set_flag", "wait_flag", "id", "inferred"),
    [
        ("SET_INTRA_BLOCK", "WAIT_INTRA_BLOCK", "intra_0", False),
        ("SET_CROSS_CORE", "WAIT_FLAG_DEV", None, True),
    ],
)
def test_the_path_crosses_cores(set_flag, wait_flag, id, inferred):
    trace = read(
        instruction("FIX_L0C_TO_DST", "FIXP", 0, 100, core=CUBE_CORE),
        flag(set_flag, "FIXP", 100, 101, "PIPE:FIX,sync_id:16", core=CUBE_CORE, id=id),
        flag(wait_flag, "FLOWCTRL", 5, 150, "PIPE:S,sync_id:0", id=id),
        instruction("VRELU", "VECTOR", 150, 160),
    )
    names = ["FIX_L0C_TO_DST", set_flag, wait_flag, "VRELU"]
    assert path(trace) == list(zip((0, 100, 101, 150), (100, 101, 150, 160), names, strict=True))
    assert trace.select(name=wait_flag)[0].inferred == bool(trace.notes) == inferred
    assert computing_ns(trace) == 110


def test_a_flag_that_was_set_early_is_not_on_the_path():
    trace = read(
        instruction("LOAD", "MTE2", 0, 10),
        flag("SET_FLAG", "MTE2", 10, 11, LOADED),
        instruction("VEXP", "VECTOR", 0, 100),
        flag("WAIT_FLAG", "VECTOR", 100, 101, LOADED),
    )
    assert path(trace) == [(0, 100, "VEXP"), (100, 101, "WAIT_FLAG")]


@pytest.mark.parametrize(("idle_ns", "first"), [(5, "VEXP"), (50, "DIV")])
def test_the_scalar_pipe_is_on_the_path_only_if_it_left_a_pipe_idle(idle_ns, first):
    trace = read(
        instruction("VEXP", "VECTOR", 0, 100 - idle_ns),
        instruction("DIV", "SCALAR", 0, 99),
        instruction("LOAD", "MTE2", 0, 100),
        instruction("VADD", "VECTOR", 100, 130),
    )
    assert [name for _, _, name in path(trace)] == [first, "gap before VADD", "VADD"]


def test_the_end_of_a_kernel_waits_for_its_last_store():
    trace = read(instruction("STORE", "MTE3", 0, 146), instruction("MOV", "SCALAR", 205, 206))
    assert path(trace) == [(0, 146, "STORE"), (146, 205, "gap before MOV"), (205, 206, "MOV")]


def test_an_end_that_was_rounded_up_stays_on_the_path():
    trace = read(
        instruction("LOAD", "MTE2", 0, 101),
        flag("SET_FLAG", "MTE2", 99, 100, LOADED),
        flag("WAIT_FLAG", "VECTOR", 2, 104, LOADED),
    )
    assert path(trace) == [(0, 100, "LOAD"), (100, 104, "WAIT_FLAG")]


def test_a_long_instruction_keeps_the_time_of_short_ones_inside_it():
    trace = read(instruction("LD", "SCALAR", 0, 200), instruction("ADD", "SCALAR", 5, 6))
    assert path(trace) == [(0, 200, "LD")]


@pytest.mark.parametrize(
    ("frames", "site"),
    [
        ([HEADER, "op/add.h:11", "op/add.cpp:54"], "op/add.h:11"),
        (["/opt/toolkit/x86_64-linux/asc/impl/basic_api/copy.h:5", "add.cpp:33"], "add.cpp:33"),
        (["/opt/tilelang/src/tl_templates/ascend/common.h:240", "add.cpp:33"], "add.cpp:33"),
        (["/ascend-toolkit/opp/vendors/my/add.cpp:7"], "/ascend-toolkit/opp/vendors/my/add.cpp:7"),
        (["add.cpp:0", "add.cpp:54"], "add.cpp:54"),
        ([HEADER], "<unknown>:0"),
        (["??:?", "12"], "<unknown>:0"),
        ([], "<unknown>:0"),
    ],
)
def test_the_site_is_the_users_innermost_line(frames, site):
    trace = read(instruction("VADD", "VECTOR", 0, 30, code="\n".join(frames)))
    assert str(trace.sites[trace.spans[0].site]) == site


def test_fetching_queueing_and_user_marks_are_not_work():
    trace = read(
        instruction("cache_time", "VECTOR", 0, 40),
        instruction("ccu_time", "VECTOR", 40, 50),
        instruction("VADD", "VECTOR", 50, 80),
        instruction("MARK 1", "USERMARK", 0, 90),
    )
    assert (computing_ns(trace), trace.duration_ns) == (30, 30)
    assert trace.notes == ["User marks, left out as they are not instructions: 1."]


def test_the_file_of_one_core_has_a_process_for_each_pipe():
    pipes = {30: "VECTOR", 60: "MTE2"}
    trace = read(
        [{"ph": "M", "name": "process_name", "pid": p, "args": {"name": pipes[p]}} for p in pipes],
        instruction("LOAD", 1, 0, 50, core=60),
        instruction("LOAD", 2, 1, 60, core=60),
        instruction("SET_FLAG", 1, 60, 61, detail=LOADED, core=60),
        instruction("WAIT_FLAG", 1, 2, 63, detail=LOADED, core=30),
    )
    assert pipe_uses(trace) == [PipeUse("core", "mte2", 2, 60, 1)]
    assert waited_for(trace) == [(63, 61)]


def test_cores_are_in_order_of_their_numbers():
    cores = ["core2.cubecore0", "core2.veccore1", "core10.veccore0"]
    trace = read(*(instruction("ADD", "SCALAR", 0, 1, core=core) for core in reversed(cores)))
    assert [use.core.replace("/", ".") for use in pipe_uses(trace)] == cores


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([], "has no instruction"),
        (instruction("0x1000", "CACHEMISS", 0, 1), "has no instruction"),
        ([{"ph": "X", "name": "VADD", "ts": "soon"}], "event 0, 'VADD': expected a start"),
        (instruction("VADD", "VECTOR", 5, 0), "expected a duration of 0 or more"),
        ([{"ph": "X", "ts": ts} for ts in (-4e15, 4e15)], "expected a kernel shorter than"),
    ],
)
def test_bad_input(events, message):
    with pytest.raises(ValueError, match=message):
        read(events)


def test_a_run_of_npuloop_with_and_without_pipes(simulate):
    def program(dev):
        x = dev.tensor(np.ones((2, 4 * 1024), np.float32))
        library.add[1](x[0], x[1], dev.empty(4096, "f4"), 1024, 1)
        npu.host_work(100)

    # Each of the four tiles has two loads and a store, which take 64 ns each.
    trace = simulate(program, pipes=True).trace
    uses = pipe_uses(trace)
    assert PipeUse("vector0", "mte2", 8, 8 * 64, 0) in uses
    assert PipeUse("vector0", "mte3", 4, 4 * 64, 0) in uses
    assert bound(uses).startswith("The mte2 pipe of vector0 bounds the kernel")
    assert_path_covers(trace)

    trace = simulate(program).trace
    assert (pipe_uses(trace), computing_ns(trace), instruction_path(trace)) == ([], 0, [])
    assert bound([]) == "No pipe bounds the kernel, because none was busy."


@st.composite
def any_instruction(draw):
    names = ["VADD", "BAR", "SET_FLAG", "WAIT_FLAG", "SET_CROSS_CORE", "WAIT_FLAG_DEV"]
    start = draw(st.integers(0, 3) | st.integers(0, 200))
    return instruction(
        name=draw(st.sampled_from(names)),
        pipe=draw(st.sampled_from(["SCALAR", "VECTOR", "MTE2", "ALL"])),
        start=start,
        end=start + draw(st.integers(0, 2) | st.integers(0, 100)),
        detail=draw(st.sampled_from([LOADED, ADDED])),
        core=draw(st.sampled_from([VECTOR_CORE, CUBE_CORE])),
    )


@given(st.lists(any_instruction(), min_size=1, max_size=25))
def test_the_path_covers_any_trace_exactly(instructions):
    trace = read(*instructions)
    assert_path_covers(trace)
    busy = {ns for span in trace.select(kind="pipe") for ns in range(span.start_ns, span.end_ns)}
    assert computing_ns(trace) == len(busy)
    assert all(use.busy_ns + use.waiting_ns <= trace.duration_ns for use in pipe_uses(trace))
