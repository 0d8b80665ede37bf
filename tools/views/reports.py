"""The analyses of a trace, as text."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...device.units import show_bytes, show_time
from ..traces.analysis.diff import Diff, Shift
from ..traces.analysis.explain import Explanation, Idle
from ..traces.analysis.moment import Moment
from ..traces.analysis.summary import EngineUse, Overlap, StreamUse, Summary, TaskTotal
from .terminal import percent, printable, table

_MAX_ROWS = 10
_MAX_GAPS = 6
_LONGEST_NAME = 60


def summary_report(title: str, summary: Summary) -> RenderableType:
    def time_and_share(ns: int) -> tuple[str, str]:
        return show_time(ns), percent(ns, summary.duration_ns)

    def overlap(heading: str, figures: Overlap) -> Table:
        grid = table(heading, ">time", ">share")
        grid.add_row("computing", *time_and_share(figures.computing_ns))
        if figures.communication_ns:
            grid.add_row("communicating", *time_and_share(figures.communication_ns))
            grid.add_row(
                "  with no kernel running", *time_and_share(figures.communication_exposed_ns)
            )
        grid.add_row("free, as the vendor counts it", *time_and_share(figures.free_ns))
        if summary.devices:
            grid.add_row("copying", *time_and_share(figures.copy_ns))
            grid.add_row("  with no kernel running", *time_and_share(figures.copy_exposed_ns))
        return grid

    if len(summary.devices) > 1:
        totals = [overlap(f"device {index}", each) for index, each in summary.devices.items()]
    else:
        totals = [overlap("", summary)]
    if summary.host_ns:
        totals[-1].add_row("host in calls and host_work", *time_and_share(summary.host_ns))
    reported = _table(
        ("as the profiler reported it", ">time"),
        [(name, show_time(ns)) for name, ns in summary.reported_ns.items()],
    )

    def stream_row(use: StreamUse) -> tuple[object, ...]:
        idle = show_time(use.idle_ns), show_time(use.waiting_ns)
        return use.name, use.device, use.tasks, *time_and_share(use.busy_ns), *idle

    def engine_row(use: EngineUse) -> tuple[object, ...]:
        row = use.name, use.device, use.tasks, *time_and_share(use.busy_ns), show_time(use.idle_ns)
        return (*row, show_bytes(use.copied_bytes), f"{use.gb_s:.3g}") if use.copied_bytes else row

    def task_row(task: TaskTotal) -> tuple[object, ...]:
        mean = show_time(task.total_ns / task.count)
        return task.name, task.kind, task.count, show_time(task.total_ns), mean, task.basis

    streams = _table(
        ("stream", ">device", ">tasks", ">busy", ">share", ">idle", ">in waits"),
        [stream_row(use) for use in summary.streams],
        most=64,
    )
    engines = _table(
        ("engine", ">device", ">tasks", ">busy", ">share", ">idle", ">copied", ">GB/s"),
        [engine_row(use) for use in summary.engines],
        most=64,
    )
    tasks = _table(
        ("task", "kind", ">count", ">total", ">mean", "time is"),
        [task_row(task) for task in summary.tasks],
    )
    if summary.peak_memory_bytes is not None:
        title += f", with at most {show_bytes(summary.peak_memory_bytes)} of device memory"
    return _page(title, [*totals, reported, streams, engines, tasks], summary.notes)


def moment_report(moment: Moment) -> RenderableType:
    devices = {each.device for each in (*moment.running, *moment.waiting, *moment.queued)} - {None}

    def lane(name: str, device: int | None) -> str:
        return name if device is None or devices <= {0} else f"{device}:{name}"

    parts = [
        _table(
            (title, "", "line", last),
            [(lane(a.lane, a.device), a.name, a.site, a.detail) for a in group],
        )
        for title, last, group in (
            ("running", "done", moment.running),
            ("waiting", "for", moment.waiting),
            ("queued", "", moment.queued),
        )
    ]
    used = [(f"device {device}", show_bytes(size)) for device, size in moment.memory_bytes.items()]
    used += [(f"  {name}", show_bytes(size)) for name, size in moment.tensors.items()]
    parts.append(_table(("memory", ">in use"), used, most=6))
    notes = moment.notes if moment.running else ["Nothing is running.", *moment.notes]
    return _page(f"At {show_time(moment.ns, 6)}", parts, notes)


def explanation_report(explanation: Explanation) -> RenderableType:
    whole = explanation.duration_ns

    path = _table(
        ("critical path", "kind", "line", ">count", ">time", ">share", "time is"),
        [
            (s.name, s.kind, s.site, s.count, show_time(s.ns), percent(s.ns, whole), s.basis)
            for s in explanation.shares
        ],
    )
    changes = table("changes that would gain most", ">gain, by a what-if")
    for change in explanation.changes:
        gain = f"{_gain(change.gain_ns, change.at_most)} ({percent(change.gain_ns, whole)})"
        changes.add_row(printable(change.what), gain)
    gaps = [line for idle in explanation.idle[:_MAX_GAPS] for line in _idle_lines(idle)]
    if rest := explanation.idle[_MAX_GAPS:]:
        total = show_time(sum(each.ns for each in rest))
        gaps.append(Text(f"and {total} for {len(rest)} more causes; --json lists every gap"))
    idle = Group(Text("idle gaps", "bold"), *gaps or ["No stream was idle between its tasks."])
    return _page(explanation.title, [path, idle, changes], explanation.notes)


def _gain(ns: int, at_most: bool) -> str:
    return f"up to {show_time(ns)}" if at_most else show_time(ns)


def _idle_lines(idle: Idle) -> Iterator[RenderableType]:
    device = f" of device {idle.device}" if idle.device else ""
    gaps = f"{len(idle.gaps)} gaps" if len(idle.gaps) > 1 else "1 gap"
    yield Text(printable(f"{idle.stream!r}{device} idled {show_time(idle.ns)} in {gaps}"))
    longest = max(end - start for start, end in idle.gaps)
    lines = [f"{idle.next_task} was delayed {show_time(longest)} {idle.why}"]
    if idle.site:
        lines.append(f"{idle.site}  {idle.source}")
    if idle.fix:
        fix = f"fix: {idle.fix}"
        if idle.gain_ns is not None:
            gain = _gain(idle.gain_ns, idle.at_most) if idle.gain_ns > 0 else "nothing overall"
            fix += f" (gains {gain})"
        lines.append(fix)
    yield from (Padding(Text(printable(line)), (0, 0, 0, 2), expand=False) for line in lines)


def diff_report(diff: Diff) -> RenderableType:
    if diff.after_ns == diff.before_ns:
        verdict = "The same"
    else:
        verdict = "Slower" if diff.after_ns > diff.before_ns else "Faster"
    share = f", {diff.percent:+.1f}%" if diff.percent else ""
    title = f"{verdict}: {show_time(diff.before_ns)}, then {show_time(diff.after_ns)}{share}"
    parts = [
        _shifts_table("critical path", "kind", diff.critical_path),
        _shifts_table("work", "kind", diff.tasks),
        _shifts_table("idle stream", "cause", diff.idle),
    ]
    return _page(title, parts, diff.notes)


def _shifts_table(name_heading: str, kind_heading: str, shifts: list[Shift]) -> Table:
    columns = (name_heading, kind_heading, ">before", ">after", ">change")
    has_reasons = any(shift.why for shift in shifts)
    rows = []
    for shift in shifts:
        change = _signed(shift.after_ns - shift.before_ns)
        row = shift.name, shift.kind, show_time(shift.before_ns), show_time(shift.after_ns), change
        rows.append((*row, shift.why) if has_reasons else row)
    return _table((*columns, "why") if has_reasons else columns, rows)


def _signed(ns: int) -> str:
    return f"{'+' if ns > 0 else '-'}{show_time(abs(ns))}"


def _table(
    columns: tuple[str, ...], rows: Sequence[tuple[object, ...]], most: int = _MAX_ROWS
) -> Table:
    """Return a table of the first `most` rows, with long names cut short."""
    grid = table(*columns)
    for first, *cells in rows[:most]:
        name = str(first)
        if len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME]}…"
        grid.add_row(*(printable(str(cell)) for cell in (name, *cells)))
    if len(rows) > most:
        grid.add_row(f"and {len(rows) - most} more")
    return grid


def _page(title: str, parts: Iterable[RenderableType], notes: Iterable[str]) -> RenderableType:
    """Join a report's title, parts and notes with blank lines. Empty tables are left out."""
    shown = [part for part in parts if not isinstance(part, Table) or part.rows]
    shown += (Text(printable(note), "dim") for note in notes)
    return Group(Text(printable(title), "bold"), *(each for part in shown for each in ("", part)))
