import numpy as np
import pytest
from msgspec.structs import replace

import npuloop as npu
from npuloop.device.chip import Chip, built_in_chips, load_chip


@pytest.mark.parametrize(
    ("name", "cube", "vector", "mhz", "gib"),
    [
        ("910B1", 24, 48, 1850, 64),
        ("ascend910b2", 24, 48, 1800, 64),
        ("910b3", 20, 40, 1800, 64),
        ("Ascend910B4", 20, 40, 1650, 32),
        ("950pr", 32, 64, 1650, 128),
        ("a3", 24, 48, 1850, 64),
        ("Ascend910_9391", 24, 48, 1850, 64),
        ("910_9392", 24, 48, 1850, 64),
        ("base/A3", 24, 48, 1850, 64),
    ],
)
def test_built_in_chips(name, cube, vector, mhz, gib):
    chip = load_chip(name)
    assert (chip.cube_cores, chip.vector_cores, chip.clock_mhz) == (cube, vector, mhz)
    assert chip.memory_bytes == gib * 2**30


@pytest.mark.parametrize("name", built_in_chips())
def test_every_constant_has_a_basis(name):
    assert set(load_chip(name).basis) == set(Chip.__struct_fields__) - {
        "name",
        "family",
        "version",
        "basis",
        "operators",
    }


def test_no_910b_measurement_passes_for_one_of_the_950():
    measured = {key for key, basis in load_chip("950PR").basis.items() if basis == "measured"}
    assert measured == {"memory_gb_s", "dma_interval_ns"}


def test_no_910b_figure_passes_for_one_measured_or_fitted_on_the_a3():
    basis = load_chip("A3").basis
    measured = {key for key in basis if basis[key] == "measured"}
    fitted = {key for key in basis if basis[key] == "fitted"}
    assert measured == {"h2d_gb_s", "d2h_gb_s", "link_gb_s", "roce_gb_s"}
    assert fitted == {"collective_start_ns", "collective_step_ns", "gather_share", "reduce_share"}


def test_the_a3_has_the_calibration_of_the_910b1_and_no_rows():
    a3, lender, base = load_chip("A3"), load_chip("910B1"), load_chip("base/910B1")
    calibrated = [key for key in base.basis if getattr(lender, key) != getattr(base, key)]
    assert calibrated
    assert all(getattr(a3, key) == getattr(lender, key) for key in calibrated)
    assert a3.operators == {name: replace(each, rows=0) for name, each in lender.operators.items()}
    assert all(a3.operators.keys() >= load_chip(f"910B{n}").operators.keys() for n in (2, 3, 4))
    assert load_chip("base/A3").operators == {}


@pytest.mark.parametrize(
    ("text", "basis"),
    [
        ('extends = "910B1"', "modelled"),
        ('borrows = "910B1"', "extrapolated"),
        ('extends = "A3"', "extrapolated"),
        ('extends = "A3"\n[operators]\nadd = { rows = 2 }', "modelled"),
    ],
)
def test_an_operator_is_modelled_only_with_rows_of_its_own_chip(tmp_path, text, basis):
    (tmp_path / "mine.toml").write_text(text)
    with npu.Simulation(tmp_path / "mine.toml") as sim:
        x = npu.get_device().tensor(np.ones(8, np.float32))
        npu.ops.add(x, x)
    assert [span.cost.basis for span in sim.trace.select(name="add")] == [basis]


def test_a_profile_extends_a_chip_or_a_neighbouring_file(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "910b4"\n[measured]\nh2d_gb_s = 12.5')
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfextends = "base.toml"\r\nwake_ns = 7\r\n')
    chip = load_chip(tmp_path / "mine.toml")
    assert (chip.name, chip.cube_cores, chip.h2d_gb_s, chip.wake_ns) == ("mine", 20, 12.5, 7)
    marks = [chip.basis[key] for key in ("cube_cores", "h2d_gb_s", "wake_ns")]
    assert marks == ["documented", "measured", "assumed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cube_cores = 2", "are missing.*extends"),
        ('extends = "910B9"', "unknown chip '910B9'"),
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "910B2"\ncube_core = 2', "did you mean 'cube_cores'"),
        ('extends = "910B2"\ncube_cores = 0', r">= 1.*cube_cores"),
        ('extends = "910B2"\nh2d_gb_s = nan', "h2d_gb_s"),
        ('extends = "910B2"\nh2d_gb_s = "fast"', "Expected `float`, got `str`.*h2d_gb_s"),
        ('extends = "910B2"\n[guessed]\nwake_ns = 1', r"found \[guessed\]"),
        ('extends = "910B2"\nwake_ns = 1\n[fitted]\nwake_ns = 2', "wake_ns is given twice"),
        ('[fitted]\nextends = "910B2"', "above the first heading"),
        ('borrows = "910B9"', "unknown chip '910B9'"),
        ("borrows = 3", "unknown chip 3"),
        ('borrows = "bad.toml"', "extends itself"),
        ('[fitted]\nborrows = "910B2"', "above the first heading"),
        ("extends = ", "Invalid value"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(npu.ArgumentError, match=f"bad.toml: .*{message}"):
        npu.Simulation(tmp_path / "bad.toml")


@pytest.mark.parametrize("chip", ["910", "", None, "missing.toml"])
def test_an_unknown_chip_lists_the_known_ones(chip):
    with pytest.raises(npu.ArgumentError, match=r"unknown chip .*910B1, 910B2"):
        npu.Simulation(chip)
