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
from ..traces.analysis.summary import Overlap, Summary
from .terminal import percent, printable, table

_MOST_ROWS, _MOST_GAPS, _LONGEST_NAME = 10, 6, 60


def summary_report(title: str, summary: Summary) -> RenderableType:
    def timed(ns: int) -> tuple[str, str]:
        return show_time(ns), percent(ns, summary.duration_ns)

    def overlap(heading: str, figures: Overlap) -> Table:
        grid = table(heading, ">time", ">share")
        grid.add_row("computing", *timed(figures.computing_ns))
        if figures.communication_ns:
            grid.add_row("communicating", *timed(figures.communication_ns))
            grid.add_row("  with no kernel running", *timed(figures.communication_exposed_ns))
        grid.add_row("free, as the vendor counts it", *timed(figures.free_ns))
        if summary.devices:
            grid.add_row("copying", *timed(figures.copy_ns))
            grid.add_row("  with no kernel running", *timed(figures.copy_exposed_ns))
        return grid

    several = len(summary.devices) > 1
    totals = (
        [overlap(f"device {d}", each) for d, each in summary.devices.items()]
        if several
        else [overlap("", summary)]
    )
    if summary.host_ns:
        totals[-1].add_row("host in calls and host_work", *timed(summary.host_ns))
    reported = _table(
        ("as the profiler reported it", ">time"),
        [(name, show_time(ns)) for name, ns in summary.reported_ns.items()],
    )
    streams = _table(
        ("stream", ">device", ">tasks", ">busy", ">share", ">idle", ">in waits"),
        [
            (
                s.name,
                s.device,
                s.tasks,
                *timed(s.busy_ns),
                show_time(s.idle_ns),
                show_time(s.waiting_ns),
            )
            for s in summary.streams
        ],
        most=64,
    )
    engines = _table(
        ("engine", ">device", ">tasks", ">busy", ">share", ">idle", ">copied", ">GB/s"),
        [
            (e.name, e.device, e.tasks, *timed(e.busy_ns), show_time(e.idle_ns))
            + (show_bytes(e.copied_bytes), f"{e.gb_s:.3g}") * bool(e.copied_bytes)
            for e in summary.engines
        ],
        most=64,
    )
    tasks = _table(
        ("task", "kind", ">count", ">total", ">mean", "time is"),
        [
            (
                t.name,
                t.kind,
                t.count,
                show_time(t.total_ns),
                show_time(t.total_ns / t.count),
                t.basis,
            )
            for t in summary.tasks
        ],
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
    quiet = ["Nothing is running."] * (not moment.running)
    return _page(
        f"At {show_time(moment.ns, 6)}", [*parts, _table(("memory", ">in use"), used, 6)], quiet
    )


def explanation_report(explanation: Explanation) -> RenderableType:
    whole = explanation.duration_ns

    def gain(ns: int, at_most: bool) -> str:
        return f"{'up to ' * at_most}{show_time(ns)} ({percent(ns, whole)})"

    path = _table(
        ("critical path", "kind", "line", ">count", ">time", ">share", "time is"),
        [
            (s.name, s.kind, s.site, s.count, show_time(s.ns), percent(s.ns, whole), s.basis)
            for s in explanation.shares
        ],
    )
    changes = table("changes that would gain most", ">gain, by a what-if")
    for change in explanation.changes:
        changes.add_row(printable(change.what), gain(change.gain_ns, change.at_most))
    gaps = [line for idle in explanation.idle[:_MOST_GAPS] for line in _gaps(idle)]
    if rest := explanation.idle[_MOST_GAPS:]:
        total = show_time(sum(each.ns for each in rest))
        gaps.append(Text(f"and {total} for {len(rest)} more causes; --json lists every gap"))
    idle = Group(Text("idle gaps", "bold"), *gaps or ["No stream was idle between its tasks."])
    return _page(explanation.title, [path, idle, changes], explanation.notes)


def _gaps(idle: Idle) -> Iterator[RenderableType]:
    count, longest = len(idle.gaps), max(end - start for start, end in idle.gaps)
    device = f" of device {idle.device}" * bool(idle.device)
    yield Text(
        printable(
            f"{idle.stream!r}{device} idled {show_time(idle.ns)} in {count} gap{'s' * (count > 1)}"
        )
    )
    lines = [f"{idle.next_task} was delayed {show_time(longest)} {idle.why}"]
    lines += [f"{idle.site}  {idle.source}"] * bool(idle.site)
    if idle.fix:
        gain = f"{'up to ' * idle.at_most}{show_time(idle.gain_ns or 0)}"
        gain = gain if (idle.gain_ns or 0) > 0 else "nothing overall"
        priced = f" (gains {gain})" * (idle.gain_ns is not None)
        lines.append(f"fix: {idle.fix}{priced}")
    yield from (Padding(Text(printable(line)), (0, 0, 0, 2), expand=False) for line in lines)


def diff_report(diff: Diff) -> RenderableType:
    def shifts(heading: str, second: str, rows: list[Shift]) -> Table:
        whys = ("why",) * any(row.why for row in rows)
        cells = [
            (
                s.name,
                s.kind,
                show_time(s.before_ns),
                show_time(s.after_ns),
                _signed(s.after_ns - s.before_ns),
                *(s.why,) * len(whys),
            )
            for s in rows
        ]
        return _table((heading, second, ">before", ">after", ">change", *whys), cells)

    change = diff.after_ns - diff.before_ns
    verdict = "The same" if not change else "Slower" if change > 0 else "Faster"
    share = f", {diff.percent:+.1f}%" if diff.percent else ""
    title = f"{verdict}: {show_time(diff.before_ns)}, then {show_time(diff.after_ns)}{share}"
    parts = [
        shifts("critical path", "kind", diff.critical_path),
        shifts("work", "kind", diff.tasks),
        shifts("idle stream", "cause", diff.idle),
    ]
    return _page(title, parts, diff.notes)


def _signed(ns: int) -> str:
    return f"{'+' if ns > 0 else '-'}{show_time(abs(ns))}"


def _table(
    columns: tuple[str, ...], rows: Sequence[tuple[object, ...]], most: int = _MOST_ROWS
) -> Table:
    grid = table(*columns)
    for first, *cells in rows[:most]:
        name = text if len(text := str(first)) <= _LONGEST_NAME else f"{text[:_LONGEST_NAME]}…"
        grid.add_row(*(printable(str(cell)) for cell in (name, *cells)))
    if len(rows) > most:
        grid.add_row(f"and {len(rows) - most} more")
    return grid


def _page(title: str, parts: Iterable[RenderableType], notes: Iterable[str]) -> RenderableType:
    shown = [part for part in parts if not isinstance(part, Table) or part.rows]
    shown += (Text(printable(note), "dim") for note in notes)
    return Group(Text(printable(title), "bold"), *(each for part in shown for each in ("", part)))
