"""A user's file is either read, and then of use, or refused with an error that names it."""

import dataclasses
import gzip
import json
import os
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop.device.chip import Chip, load_chip
from npuloop.scheduler.debug.dumps.config import to_dump
from npuloop.scheduler.debug.dumps.format import DumpedTensor, DumpFile
from npuloop.scheduler.debug.dumps.schema import header_type
from npuloop.scheduler.debug.dumps.statistics import to_csv
from npuloop.scheduler.io import files
from npuloop.tools.cli import dump_commands, trace_commands
from npuloop.tools.cli.accuracy_commands import predict

SEEDS = 64
NUMBERS = [
    "0", "-1", "1", "2", "0.5", "1e-320", "1e308", "1e999999999999999999999", "NaN", "nan", "inf",
    "-Infinity", "999999999999", "4000000000000000", "-4000000000000000", str(2**63 - 1),
    str(2**64), "9" * 400, "9" * 5000, "²", "٣",
]  # fmt: skip
OTHERS = [
    "", '""', "null", "true", "[]", "{}", "[1]", '[0, [1], 0]', '{"a": 1}', '"x"', '"\\ud800"',
    '"\\u0000"', "\0", "N/A", "1979-05-27", "é", "bool", "string", "int4", "(2,", "[" * 3000,
]  # fmt: skip


def mutate(data, rng):
    """Mostly a value is swapped, since few files get past their parser after the other changes."""
    at, lines = rng.randrange(len(data) + 1), data.splitlines(keepends=True) or [b""]
    end, line = at + rng.randint(1, 16), rng.randrange(len(lines))
    way = rng.randrange(16)
    if way < 7:
        return [
            data[:at],
            data[:at]
            + bytes(b ^ 1 << rng.randrange(8) for b in data[at : at + 1])
            + data[at + 1 :],
            data[:at] + data[end:],
            data[:end] + data[at:],
            data[:at] + rng.randbytes(end - at) + data[end:],
            b"".join(lines[:line] + lines[line + 1 :]),
            b"".join(lines[: line + 1] + lines[line:]),
        ][way]
    pattern = (
        rb"\d[\d.]*" if way < 12 else rb'"[^"\n]*"|[\w.]+' if way < 15 else rb"[\[{][^\[{]*?[]}]"
    )
    if not (values := list(re.finditer(pattern, data))):
        return data
    old, other = rng.choice(values), rng.choice(values)[0]
    new = rng.choice(NUMBERS if way < 11 else OTHERS).encode() if rng.random() < 0.8 else other
    return data[: old.start()] + new + data[old.end() :]


def mutate_header(data, rng):
    """Leaves a dump well formed, but for what its header claims."""
    size = 8 + int.from_bytes(data[:8], "little")
    header, tail = header_type().FromString(data[8:size]), data[size:]
    entry = rng.choice([*header.input, *header.output])
    shape = [rng.choice([0, 1, 6, 2**31, 2**63, 2**64 - 1]) for _ in range(rng.choice([1, 2, 40]))]
    if (way := rng.randrange(4)) == 0:
        entry.data_type = rng.randint(-1, 45)
    elif way == 1:
        entry.format = rng.choice([-1, 29, 2**31 - 1])
    elif way == 2:
        entry.shape.dim[:] = shape
    else:
        entry.shape.dim[:], tail, entry.size = shape, tail[entry.size :], rng.choice([0, 0, 2**60])
    encoded = header.SerializeToString()
    return len(encoded).to_bytes(8, "little") + encoded + tail


def event(name, pid, tid, ts, dur, cat="", ph="X", **args):
    where = {"pid": pid, "tid": tid, "ts": ts, "dur": dur}
    return {"ph": ph, "cat": cat, "name": name, **where, "id": 1, "args": args}


def as_json(value):
    return json.dumps(value).replace("}, {", "},\n{").encode()


ASCEND = as_json([
    event("Node@launch", 1, 5, 2, 5, connection_id=4),
    event("", 1, 5, 3, 0, "HostToDevice", "s"),
    event("", 2, 2, 10.25, 0, "HostToDevice", "f"),
    event("MatMulV2", 2, 2, 10.25, 100, connection_id=4),
    event("EVENT_RECORD", 2, 2, 110.5, 0),
    event("EVENT_WAIT", 2, 3, 20, 91),
    event("MEMCPY_ASYNC", 2, 3, 111, 10, **{"size(B)": 4096, "operation": "device to host"}),
    event("aclrtSynchronizeStream", 1, 5, 12, 130),
    event("Computing", 3, 0, 10.25, 100),
    *({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
      for pid, name in enumerate(["CANN", "Ascend Hardware", "Overlap Analysis"], 1)),
    {"ph": "M", "name": "process_labels", "pid": 2, "args": {"labels": "NPU 1"}},
])  # fmt: skip
WAIT = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 2, "stream": 8}
ABOUT = {"deviceProperties": [{"name": "G"}], "baseTimeNanoseconds": 10**18}
KINETO = as_json({**ABOUT, "traceEvents": [
    event("aten::mm", 0, 1, 0, 6, "cpu_op"),
    event("cudaLaunchKernel", 0, 1, 0.5, 4, "cuda_runtime", correlation=1),
    event("gemm", 0, 7, 10.25, 100, "kernel", stream=7, correlation=1),
    event("Stream Wait Event", 0, 8, 6, 2, "cuda_sync", correlation=3, **WAIT),
    event("ncclKernel", 0, 8, 140.25, 30, "kernel", stream=8, correlation=4),
    event("Memcpy HtoD", 0, 9, 20, 5, "gpu_memcpy", stream=9, bytes=64),
    event("cudaDeviceSynchronize", 0, 1, 30, 150, "cuda_runtime", correlation=5),
]})  # fmt: skip
PIPES = as_json({"profilingType": "op", "traceEvents": [
    event("VADD", "core0.veccore0", "VECTOR", 1.5, 0.25, detail="x"),
    *(event("WAIT_FLAG", "core0.veccore0", "MTE2", ts, 0, ph=ph) for ts, ph in enumerate("BE")),
]})  # fmt: skip
KERNELS = b"""Stream ID,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,\
Input Data Types,Input Formats,Output Shapes,Output Data Types
2,mm,MatMulV2,AI_CORE,10.25,100,"64,512;32,16,16,16",FLOAT16;FLOAT16,ND;FRACTAL_NZ,"64,256",FLOAT16
2,t,Transpose,AI_VECTOR_CORE,120,5,"4,8,16;3",FLOAT;INT64,ND;ND,"8,4,16",FLOAT
3,s,ReduceSum,AI_VECTOR_CORE,130,5,"4,8;1",FLOAT;INT64,ND;ND,4,FLOAT
3,c,ConcatD,AI_VECTOR_CORE,140,5,"4,8;4,8",FLOAT;FLOAT,ND;ND,"8,8",FLOAT
N/A,hcom_allReduce_,hcom_allReduce_,HCCL,60,70,N/A,N/A,N/A,N/A,N/A
"""
TOTALS = b"Step,Computing,Communication,Free,Stage,Bubble\n1,100,60,60,175,0\n2,10.5,10,10,20,5\n"
OPERATORS = b"""chip,op,input_shapes,input_dtypes,formats,attrs,duration_us
910B2,add,64x128;128,float16;float16,ND;ND,,3.5
910B2,matmul,64x512;256x512;256,float16;float16;float16,ND;NZ,trans_b=1;extra=bias,12.25
910B2,transpose,4x8x16,float32,,perm=0-2-1,4
910B2,reduce_sum,32x64,float32,,dims=-1;keepdim=1,4
910B2,cast,4096,float32,,out=float16,2
910B2,gather,100x64;16,float16;int32,,dim=0,6
910B2,concat,4x8;4x8,float16;float16,,dim=1,3
"""
BASE = load_chip("base/910B2")
CONSTANTS = "\n".join(
    f"{name} = {json.dumps(getattr(BASE, name))}" for name in Chip.__struct_fields__[4:]
).encode()
CHIP = b"""name = "Mine"
family = "A2"
extends = "910B2"
vector_cores = 4
[measured]
memory_gb_s = 1200.5
ub_bytes = 196608
[operators]
add = { rows = 3, start = 1.5, compute = 0.5 }
"""
CONFIG = json.dumps({"dump": {
    "dump_path": "out", "dump_mode": "all", "dump_data": "stats", "dump_stats": ["Max", "Nan"],
    "dump_step": "0|5-10", "dump_kernel_data": "printf,assert",
    "dump_list": [{"model_name": "m", "layer": ["add*"], "optype_blacklist": [{"name": "Mul"}]}],
}}, indent=1).encode()  # fmt: skip
TENSORS = [DumpedTensor(np.ones((2, 3), t), npu.DataType(t)) for t in ("float32", "int8", "bool")]
DUMP = DumpFile("add0", 17, TENSORS[:2], TENSORS[::-1], {"site": "a.py:1"}, workspaces=[b"1234"])
NAME = "Add.add0.7.2.1700000000000000"


def program():
    x = npu.get_device().tensor(np.ones((32, 32), np.float16))
    y = npu.ops.add(npu.ops.matmul(x, x), x)
    npu.get_device().synchronize()
    assert y.numpy()[0, 0] == 33


def use_chip(path):
    load_chip(path)
    try:
        with npu.Simulation(path) as sim:
            program()
    except (npu.OutOfMemoryError, npu.ArgumentError):
        return  # it is a chip, but one that is too small for the program
    assert sim.trace.summary().duration_ns >= 0
    sim.trace.save(path.with_name("kept.npt"))


def use_profile(path):
    trace = npu.Trace.load(path)
    trace_commands.summary(path)
    trace.save(path.with_name("kept.npt"))
    if any(span.cost for span in trace.spans):
        trace_commands.explain(path)
        assert npu.timeline(trace)
        trace.export(path.with_name("kept.json"), "perfetto")


def use_table(path):
    predict(path, "base/910B2")


def use_config(path):
    dump = dataclasses.replace(to_dump(path), to=npu.MemorySink())  # its path may now be anywhere
    with npu.Simulation("base/910B2", dump=dump):
        program()


def use_dump(path):
    dump_commands.show(path)
    dump_commands.show(path, json=True)
    try:
        assert npu.compare_dumps(path, path).compared
    except npu.DumpError as error:
        assert "nothing to compare" in str(error)


SAMPLES = {
    "chip": ("chip.toml", CHIP, mutate, use_chip),
    "constants": ("chip.toml", CONSTANTS, mutate, use_chip),
    "operators": ("ops.csv", OPERATORS, mutate, use_table),
    "profiled operators": ("ops.csv", KERNELS, mutate, use_table),
    "ascend": ("profile", ASCEND, mutate, use_profile),
    "kineto": ("profile", KINETO, mutate, use_profile),
    "pipes": ("profile", PIPES, mutate, use_profile),
    "tasks": ("profile", KERNELS, mutate, use_profile),
    "totals": ("profile", TOTALS, mutate, use_profile),
    "gzip": ("profile", gzip.compress(ASCEND, mtime=0), mutate, use_profile),
    "config": ("acl.json", CONFIG, mutate, use_config),
    "dump": (NAME, DUMP.encode(), mutate, use_dump),
    "dump header": (NAME, DUMP.encode(), mutate_header, use_dump),
    "statistics": (f"{NAME}.csv", to_csv(DUMP, npu.Dump().stats), mutate, use_dump),
}


def is_read(sample, seed, folder):
    name, data, change, use = SAMPLES[sample]
    rng, path = random.Random(seed), folder / name
    for _ in range(rng.choice([1, 1, 2, 3])):
        data = change(data, rng)
    path.write_bytes(data)
    try:
        use(path)
    except npu.NpuError as error:
        assert str(path) in str(error), f"seed {seed}"
        return False
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return True


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_file_is_of_use_or_is_refused_by_name(sample, tmp_path):
    name, data, _, use = SAMPLES[sample]
    (tmp_path / name).write_bytes(data)
    use(tmp_path / name)
    assert sum(is_read(sample, seed, tmp_path) for seed in range(SEEDS)) < SEEDS


def refusal(use, path):
    """The message, which has to name the file, and to come with little memory used."""
    tracemalloc.start()
    try:
        with pytest.raises(npu.NpuError, match=re.escape(str(path))) as caught:
            use(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize("sample", ["chip", "operators", "ascend", "config", "dump", "statistics"])
def test_a_file_past_its_limit_is_not_read(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_BYTES", dict.fromkeys(files._MAX_BYTES, 2**20))
    name, data, _, use = SAMPLES[sample]
    (path := tmp_path / name).write_bytes(data)
    os.truncate(path, 2**25)
    assert "at most 1 MiB, found 33554432 bytes" in refusal(use, path)


@pytest.mark.parametrize("use", [use_profile, use_table])
def test_a_gzip_is_measured_before_it_is_held(use, tmp_path, monkeypatch):
    (path := tmp_path / "bomb.gz").write_bytes(gzip.compress(bytes(2**20)) * 256)
    assert "at most 64 MiB, found more" in refusal(use, path)
    monkeypatch.setattr(files, "_MAX_BYTES", dict.fromkeys(files._MAX_BYTES, 2**23))
    assert "at most 8 MiB, found more" in refusal(use, path)


@pytest.mark.skipif(os.name != "posix", reason="it needs a path for a pipe")
def test_a_pipe_is_read_up_to_a_limit(monkeypatch):
    def piped(data):
        out, into = os.pipe()
        with open(out, "rb"):
            with open(into, "wb") as file:
                file.write(data)
            return files.read_unzipped(Path(f"/dev/fd/{out}"), "a table")

    monkeypatch.setattr(files, "_MAX_PIPED_BYTES", 64)
    assert piped(b"a" * 64) == piped(gzip.compress(b"a" * 64)) == b"a" * 64
    with pytest.raises(ValueError, match="at most 64 B, found more"):
        piped(b"a" * 65)


@pytest.mark.parametrize("piece", [1, 2, 7, 2**20])
def test_only_brackets_outside_strings_count_as_nesting(piece, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", piece)
    monkeypatch.setattr(files, "_MAX_JSON_DEPTH", 3)
    text = json.dumps([{'\\"[[': ["\\", '"{{', "\n[", "]]]"]}, [[]]])
    assert files.json_text(text.encode()) == text
    with pytest.raises(ValueError, match="at most 3 levels"):
        files.json_text(text.replace("[[]]", "[[[]]]").encode())


def dump_of(**fields):
    header = header_type()(**fields).SerializeToString()
    return len(header).to_bytes(8, "little") + header


HUGE = {"data_type": 1, "shape": {"dim": [2**30, 2**30]}}
FAULTS = [
    ("chip", b"a = " + b"[" * 10**5, "nested far too deeply"),
    ("chip", b"\na" + b'. "b".c' * 10**5 + b" = 1", "line 2: expected a key of at most 32 parts"),
    ("chip", CHIP.replace(b"196608", b"9" * 400), "ub_bytes"),
    ("chip", b"dma_block_bytes = 1\n" + CHIP, ">= 16 - at `$.dma_block_bytes`"),
    ("chip", b"cube_memory_share = 1e-320\n" + CHIP, "cube_memory_share"),
    ("config", b'{"other": ' + b"[" * 10**5, "at most 100 levels"),
    ("config", CONFIG.replace(b"0|", b"9" * 5000 + b"|"), "Dump steps: expected"),
    ("ascend", b'{"a": ' * 10**5, "at most 100 levels"),
    ("ascend", ASCEND.replace(b"110.5", b"1e999999999999999999999"), "event 4"),
    ("ascend", ASCEND.replace(b"110.5", b"true"), "to be microseconds, found True"),
    ("tasks", b"Name,Start Time(us),Duration(us)\n" + b"a,0,1\n" * 1025, "1024 tasks at once"),
    ("totals", b"Computing,Free\n" + b"4e15,0\n" * 5, "line 2: expected totals of less"),
    ("operators", b"a" + b"," * 2**17 + b"\n1" * 10**4, "line 10: expected 131073 cells"),
    ("operators", OPERATORS.replace(b"int32", b"01f4"), "line 7: dtype: expected a type"),
    ("operators", OPERATORS.replace(b"3.5", b"1e-320"), "line 2: expected duration_us"),
    ("dump", b"\xff" * 16, "a header of 18446744073709551615 bytes"),
    ("dump", dump_of(input=[HUGE]), "float32[1073741824, 1073741824], which is not its 0 bytes"),
    ("dump", dump_of(input=[HUGE | {"size": 2**62}]), "bytes of data, but it has 0"),
    ("dump", dump_of(input=[{}] * 65537), "at most 65536 tensors"),
]


@pytest.mark.parametrize(("sample", "data", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_what_is_absurd_is_refused_with_its_cause(sample, data, message, tmp_path):
    name, _, _, use = SAMPLES[sample]
    (tmp_path / name).write_bytes(data)
    assert message in refusal(use, tmp_path / name)


def test_a_chain_of_profiles_has_a_limit(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.toml").write_text(f'extends = "{number + 1}.toml"')
    assert "a chain of at most 32 profiles" in refusal(load_chip, tmp_path / "0.toml")


def test_half_of_a_surrogate_pair_is_replaced(tmp_path):
    (path := tmp_path / "t.json").write_bytes(
        KINETO.replace(b"gemm", rb"\ud800\ud83d\ude00\\ud800")
    )
    assert npu.Trace.load(path).select(kind="kernel")[0].name == "\ufffd\U0001f600\\ud800"


def test_a_row_with_absurd_shapes_is_left_unpriced(cli, tmp_path):
    huge = ",".join(["999999999999"] * 30).encode()
    data = KERNELS.replace(b'"4,8;4,8"', b";").replace(b"4,8;1", huge + b";1")
    (tmp_path / "t.csv").write_bytes(data)
    status, _, err = cli("predict", "t.csv", "--chip", "910B2")
    assert status == 1
    assert "line 4: not priced: expected at most" in err
    assert "line 5" not in err  # Its output has a shape, which gives an estimate.
