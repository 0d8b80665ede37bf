"""Chip profiles, as tables."""

from collections import Counter

from msgspec.structs import astuple
from rich.console import Group, RenderableType

from ...device.chip import Chip, built_in_name
from ...device.text import printable
from ...device.units import show_bytes
from .terminal import table


def chips_report(chips: list[Chip]) -> RenderableType:
    """Return a table with the main figures of each chip."""
    grid = table("chip", ">cube", ">vector", ">MHz", ">memory", ">GB/s", ">host GB/s", ">assumed")
    for chip in chips:
        short = built_in_name(chip.name) or chip.name
        grid.add_row(
            chip.name if short in chip.name else f"{chip.name} ({short})",
            str(chip.cube_cores),
            str(chip.vector_cores),
            f"{chip.clock_mhz:g}",
            show_bytes(chip.memory_bytes),
            f"{chip.memory_gb_s:g}",
            f"{chip.h2d_gb_s:g}",
            f"{Counter(chip.basis.values())['assumed']} of {len(chip.basis)}",
        )
    return Group(grid, "", "`npuloop chips NAME` lists a chip's constants, and the basis of each.")


def chip_report(chip: Chip) -> RenderableType:
    """Return tables of one chip's constants, and of the factors fitted for its operators."""
    grid = table(printable(chip.name), ">value", "basis")
    for constant in Chip.__struct_fields__:
        if constant in chip.basis:
            grid.add_row(constant, str(getattr(chip, constant)).lower(), chip.basis[constant])
    operators = table("operator", ">rows", ">start", ">compute", ">row", ">missed")
    for name, factors in sorted(chip.operators.items()):
        operators.add_row(printable(name), *(f"{each:g}" for each in astuple(factors)))
    note = "Fitted factors. With 0 rows they come from related chips. Others are uncalibrated."
    return Group(grid, "", operators, note) if chip.operators else grid
