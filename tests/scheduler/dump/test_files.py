import json
import struct

import numpy as np
import pytest

import npuloop as npu
from npuloop.scheduler.debug.dumps.format import DumpedTensor, DumpFile
from npuloop.scheduler.debug.dumps.statistics import to_csv

HEADER = bytes.fromhex(
    "3c000000000000000a03322e30108080f9c0c1c482031a12080210021a040a020203300c3a040a020203221208011002"
    "1a040a020203281832040a020203320461646430"
)
VALUES = np.arange(6).reshape(2, 3)
VECTOR = HEADER + VALUES.astype("<f4").tobytes() + VALUES.astype("<f2").tobytes()
NAME = "Add.add0.7.2.1700000000000000"


def test_the_published_vector_decodes_and_encodes_byte_for_byte():
    file = DumpFile.decode(VECTOR)
    assert (file.name, file.time_us) == ("add0", 1_700_000_000_000_000)
    assert [each.array.dtype for each in file.inputs + file.outputs] == ["float32", "float16"]
    assert np.array_equal(file.outputs[0].array, VALUES)
    anew = [[DumpedTensor(VALUES.astype(dtype), npu.DataType(dtype))] for dtype in ("f4", "f2")]
    assert file.encode() == DumpFile("add0", file.time_us, *anew).encode() == VECTOR


def test_the_statistics_table():
    file = DumpFile.decode(VECTOR)
    file.outputs[0].array = np.float16([np.nan, np.inf, 3, -4])
    assert to_csv(file, npu.Dump().stats).decode().splitlines() == [
        "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,Count,"
        "Nan Count,Negative Inf Count,Positive Inf Count",
        "Input,0,24,DT_FLOAT,ND,2x3,5,0,2.5,6,0,0,0",
        "Output,0,8,DT_FLOAT16,ND,4,3,-4,-0.5,4,1,0,1",
    ]
    head, _, row = to_csv(file, ["L2norm", "Max"]).decode().splitlines()
    assert (head.endswith("Shape,Count,Max Value,l2norm"), row.endswith(",4,4,3,5")) == (True, True)


@pytest.mark.parametrize(
    "dtype", [each for each in npu.DataType if each.numpy is not None], ids=str
)
def test_every_dtype_and_a_strided_view_round_trip(simulate, cli, dtype):
    raw = np.random.default_rng(0).integers(0, 256, 35 * dtype.stored_bytes, np.uint8)
    raw &= 1 if dtype is npu.DataType.BOOL else 2 ** min(dtype.bits, 8) - 1
    array = raw.view(dtype.numpy).reshape(5, 7)

    def program(dev):
        x = dev.tensor(array)
        dev.default_stream.dump("x", x, x.T[::-2, 1:4], x[0, 0], x[:0])

    simulate(program, dump="out")
    [file] = (each.read() for each in npu.read_dumps("out"))
    for found, expected in zip(
        file.outputs, (array, array.T[::-2, 1:4], array[0, 0], array[:0]), strict=True
    ):
        assert (found.array.dtype, found.array.shape) == (dtype.numpy, expected.shape)
        assert found.array.tobytes() == expected.tobytes()
    assert [cli("dump", command, "out")[0] for command in ("show", "convert")] == [0, 0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "a file of 0 bytes"),
        (VECTOR[:40], "cut short, or no dump"),
        (VECTOR[:-1], "lists 36 bytes of data, but it has 35"),
        (VECTOR + b"x", "but it has 37"),
        (struct.pack("<Q", 2**63) + VECTOR[8:], "a header of 9223372036854775808 bytes"),
        (
            VECTOR.replace(b"\x02\x03\x28", b"\x02\x02\x28"),
            r"input 0 is float32[2, 2], which is not",
        ),
        (VECTOR.replace(b"\x1a\x12", b"\x1a\x7f"), "its header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_truncated_or_lying_file(cli, tmp_path, data, message):
    (tmp_path / NAME).write_bytes(data)
    status, _, err = cli("dump", "show", NAME)
    assert (status, NAME in err, message in err) == (2, True, True)


def test_the_commands_read_the_vendors_layout(cli, tmp_path):
    for side, data in (("a", VECTOR), ("b", VECTOR[:-2] + np.float16(9).tobytes())):
        (folder := tmp_path / side / "20240101000000/3/resnet/1/0").mkdir(parents=True)
        (folder / NAME).write_bytes(data)
    [listed] = json.loads(cli("dump", "list", "a", "--json")[1])
    assert [listed[key] for key in ("type", "name", "task_id", "stream_id", "device")] == [
        "Add",
        "add0",
        7,
        2,
        3,
    ]
    assert "float16[2, 3] ND" in cli("dump", "show", "a", "add0")[1]
    cli("dump", "convert", listed["path"], "-o", "npy")
    assert np.array_equal(np.load(f"npy/{NAME}.input.0.npy"), VALUES)
    status, out, _ = cli("dump", "compare", "a", "b")
    assert (status, "differs in 1 of 6 elements: at [1, 2] it is 9, not 5" in out) == (1, True)
    assert [
        cli("dump", "compare", "a", *rest)[0] for rest in (["a"], ["b", "--atol", 5], ["npy"])
    ] == [0, 0, 2]
