import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.device.chip import built_in_chips, load_chip
from npuloop.tools.accuracy.fit import cross_validate
from npuloop.tools.accuracy.pricing import Pricing
from npuloop.tools.accuracy.table import read_table

MEASURED = Path(__file__).parents[2] / "measurements" / "ops.csv"
STEPS = MEASURED.with_name("steps.csv")
HEADER = "chip,op,input_shapes,input_dtypes,attrs"
TABLE = f"""{HEADER}
910B2,matmul,64x512;256x512,float16;float16,trans_b=1
910B2,silu,64x512,bfloat16,
910B3,softmax,64x512,float32,dim=0
"""


def write(text, name="table.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def column(out, name):
    return [row[name] for row in csv.DictReader(io.StringIO(out))]


def overall(err):
    median, p90 = re.search(r" all +\d+ +([\d.]+)% +([\d.]+)%\s+\S+\n(?!\S+ +all)", err).groups()
    return float(median), float(p90)


@pytest.mark.slow
def test_the_shipped_profiles_are_reproduced_and_hold_under_cross_validation(cli, tmp_path):
    status, _, err = cli("calibrate", MEASURED, STEPS, "--fresh", "-o", tmp_path, "--folds", 5)
    median, p90 = overall(err)
    assert (status, median <= 13, p90 <= 45) == (0, True, True)  # The steps' kernels count too.
    for chip in sorted(set(built_in_chips()) - {"A3"}):  # The A3 has no rows.
        made, shipped = (
            np.float64(column(cli("predict", MEASURED, "--chip", each)[1], "predicted_us"))
            for each in (f"{chip}.toml", chip)
        )
        np.testing.assert_allclose(made, shipped, 0.02)


@pytest.mark.slow
def test_single_operators_hold_under_cross_validation():
    rows = [row for table in (MEASURED, STEPS) for row in read_table(table).rows]
    pricing = Pricing(rows, lambda row: f"base/{row.chip.removeprefix('Ascend')}")
    measured = pricing.measured()
    predicted = cross_validate(pricing.chips, [sample for _, sample in measured], 5)
    pairs = zip(measured, predicted, strict=True)
    errors = [abs(ns / sample.ns - 1) for (row, sample), ns in pairs if not row.step]
    median, p90 = np.quantile(errors, (0.5, 0.9))
    assert (len(errors), median <= 0.1, p90 <= 0.4) == (543, True, True)


@pytest.mark.parametrize("chip", ["910B2", "910B4"])
def test_the_kernels_of_a_step_add_up_in_sample(cli, chip):
    header, *rows = STEPS.read_text().splitlines()
    step = "\n".join([header, *(row for row in rows if chip in row)])
    status, _, err = cli("predict", write(step))
    priced, error, absolute = map(float, re.findall(r"(-?[\d.]+)%", err.rpartition("Of ")[2]))
    assert (status, priced, abs(error) < 8, absolute < 18) == (0, 100, True, True)


def test_predict_gives_what_a_simulation_takes(cli):
    status, out, err = cli("predict", write(TABLE))
    with npu.Simulation() as sim:
        a, b = (npu.get_device().tensor(np.ones((n, 512), "f2")) for n in (64, 256))
        ops.matmul(a, b.T)
    assert float(column(out, "predicted_us")[0]) == sim.trace.select(name="matmul").busy_ns / 1000
    assert column(out, "basis") == ["modelled", "uncalibrated", "extrapolated"]
    assert (status, err) == (0, "")
    assert cli("predict", write(out))[1] == out


def test_predict_uses_none_of_the_optional_columns(cli):
    rows = list(csv.reader(MEASURED.read_text().splitlines()))
    bare = write("\n".join(",".join(row[:7]) for row in rows))
    _, out, err = cli("predict", MEASURED)
    assert column(cli("predict", bare)[1], "predicted_us") == column(out, "predicted_us")
    assert re.search(r"Ascend950PR +softmax +14 ", err)


def test_a_table_that_a_spreadsheet_saved_again(cli):
    saved = io.StringIO()
    rows = csv.reader([*TABLE.upper().splitlines(), ",,,,", ""])
    csv.writer(saved, delimiter=";").writerows(rows)
    again = cli("predict", write("\ufeff" + saved.getvalue(), "again.csv"))[1]
    assert column(again, "predicted_us") == column(cli("predict", write(TABLE))[1], "predicted_us")


def test_a_row_that_cannot_be_priced_is_named_and_left_blank(cli):
    status, out, err = cli("predict", write(f"{TABLE}910B2,conv,4,float16,\n910B2,abs,4,int8,z=1"))
    assert (status, [bool(us) for us in column(out, "predicted_us")][3:]) == (1, [False, True])
    assert "line 5: not priced: there is no operator 'conv'" in err
    assert "line 6: ignored: abs has no attribute 'z'" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a column 'op', found nothing"),
        (HEADER, "found none"),
        (f"{HEADER}\n910B2,abs,4y4,int8,", "line 2: expected a shape such as 4x1024, found '4y4'"),
        (f"{HEADER}\n910B2,add,4;4,int8,", "a dtype for each of 2 shapes, found 1"),
        (f"{HEADER}\n910B9,abs,4,int8,", "line 2: unknown chip '910B9'"),
        (f"{HEADER}\n,abs,4,int8,", "line 2: expected a chip"),
        (f'{HEADER},duration_us\n910B2,abs,4,int8,,"1,5"', "decimal point"),
        (
            f"{HEADER},duration_us\n910B2,abs,4,int8,,1,5",
            "expected 6 cells, as in the first line, found 7",
        ),
        (f"{HEADER},duration_us\n910B2,abs,4,int8,,0", "a number above 0"),
        (TABLE.encode("utf-16"), "expected UTF-8"),
    ],
)
def test_a_bad_table(cli, text, message):
    status, out, err = cli("predict", write(text))
    assert (status, out) == (2, "")
    assert message in err


def test_calibrating_to_a_slower_chip(cli):
    lines = [f"910B2,silu,{2**n}x1024,float16," for n in range(4, 16)]
    out = cli("predict", write("\n".join([HEADER, *lines])))[1]
    slower = [
        f"{line},{1.6 * float(us)}"
        for line, us in zip(lines, column(out, "predicted_us"), strict=True)
    ]
    write("\n".join([f"{HEADER},duration_us", *slower]))
    assert cli("calibrate", "table.csv", "-o", "mine.toml")[0] == 0
    _, out, err = cli("predict", "table.csv", "--chip", "mine.toml")
    assert overall(err)[0] < 5
    assert set(column(out, "basis")) == {"modelled"}
    mine = load_chip("mine.toml")
    assert mine.operators["gelu"] == load_chip("910B2").operators["gelu"]
    assert mine.vector_memory_share == load_chip("910B2").vector_memory_share
    again = cli("calibrate", "table.csv", "--chip", "mine.toml", "-o", "mine.toml")
    assert (again[0], "made from that file" in again[2]) == (2, True)


def test_unmeasured_cases_are_in_a_believable_order(cli):
    heads = ";".join(["1x4096x32x128"] * 3)
    rows = [f"{chip},attention,{heads},float16;float16;float16," for chip in ("910B2", "910B4")]
    rows += [
        f"910B2,{op},16384x16384,float32,{by}=0"
        for op, by in (("reduce_sum", "dims"), ("softmax", "dim"))
    ]
    out = cli("predict", write("\n".join([HEADER, *rows])))[1]
    strong, weak, summed, softmax = map(float, column(out, "predicted_us"))
    assert (strong < weak, summed < softmax / 2) == (True, True)


def test_an_unmeasured_operator_is_marked_wherever_it_is_shown(cli):
    with npu.Simulation() as sim:
        ops.silu(ops.gelu(npu.get_device().tensor(np.ones(4096, "f4"))))
    sim.trace.save("run.npt")
    assert "? no measurement on this chip: silu\n" in cli("replay", "run.npt")[1]
    summary = cli("summary", "run.npt")[1]
    assert re.search(r"silu .* uncalibrated", summary)
    assert re.search(r"gelu .* modelled", summary)


def test_the_llm_demo(cli):
    status, out, _ = cli("demo", "llm")
    assert status == 0
    assert "gives numpy's tokens" in out
    assert re.search(r"32 layers, 4096 wide +eager +1\d\.?\d* ms", out)
