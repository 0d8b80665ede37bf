"""Summaries and chip profiles, as tables."""

from collections import Counter

from msgspec.structs import astuple
from rich.console import Group, RenderableType
from rich.text import Text

from ..device.chip import Chip
from ..device.units import show_bytes, show_time
from ..scheduler.trace.summary import Summary
from .terminal import percent, printable, table

_MOST_TASKS = 10


def summary_report(summary: Summary) -> RenderableType:
    def timed(ns: int) -> tuple[str, str]:
        return show_time(ns), percent(ns, summary.duration_ns)

    totals = table("", ">time", ">share")
    totals.add_row("computing", *timed(summary.computing_ns))
    totals.add_row("copying", *timed(summary.copy_ns))
    totals.add_row("  with no kernel running", *timed(summary.copy_exposed_ns))
    if summary.communication_ns:
        totals.add_row("communicating", *timed(summary.communication_ns))
        totals.add_row("  with no kernel running", *timed(summary.communication_exposed_ns))
    totals.add_row("host in calls and host_work", *timed(summary.host_ns))

    streams = table("stream", ">device", ">tasks", ">busy", ">share", ">waiting")
    for stream in summary.streams:
        counts = str(stream.device), str(stream.tasks)
        waiting = show_time(stream.waiting_ns)
        streams.add_row(printable(stream.name), *counts, *timed(stream.busy_ns), waiting)

    engines = table("engine", ">device", ">tasks", ">busy", ">share", ">copied")
    for engine in summary.engines:
        counts = str(engine.device), str(engine.tasks)
        copied = show_bytes(engine.copied_bytes) if engine.copied_bytes else ""
        engines.add_row(engine.name, *counts, *timed(engine.busy_ns), copied)

    tasks = table("task", "kind", ">count", ">total", ">mean", "time is")
    for task in summary.tasks[:_MOST_TASKS]:
        times = show_time(task.total_ns), show_time(task.total_ns / task.count)
        tasks.add_row(
            printable(task.name), printable(task.kind), str(task.count), *times, task.basis
        )
    if len(summary.tasks) > _MOST_TASKS:
        tasks.add_row(f"and {len(summary.tasks) - _MOST_TASKS} more")

    title = (
        f"{show_time(summary.duration_ns)} of simulated time on {printable(summary.chip)}, "
        f"with at most {show_bytes(summary.peak_memory_bytes)} of device memory"
    )
    parts = [part for part in (totals, streams, engines, tasks) if part.rows]
    return Group(Text(title, "bold"), *(piece for part in parts for piece in ("", part)))


def chips_report(chips: list[Chip]) -> RenderableType:
    grid = table("chip", ">cube", ">vector", ">MHz", ">memory", ">GB/s", ">host GB/s", ">assumed")
    for chip in chips:
        grid.add_row(
            chip.name,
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
    grid = table(printable(chip.name), ">value", "basis")
    for constant in Chip.__struct_fields__:
        if constant in chip.basis:
            grid.add_row(constant, str(getattr(chip, constant)).lower(), chip.basis[constant])
    operators = table("operator", ">rows", ">start", ">compute", ">row", ">missed")
    for name, factors in sorted(chip.operators.items()):
        operators.add_row(printable(name), *(f"{each:g}" for each in astuple(factors)))
    note = "Fitted factors. With 0 rows they come from related chips. Others are uncalibrated."
    return Group(grid, "", operators, note) if chip.operators else grid
