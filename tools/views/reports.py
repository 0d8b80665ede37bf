"""The analyses of a trace, as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import astuple
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...device.text import printable
from ...device.units import show_bytes, show_time
from ...scheduler.trace.model import LinkUse
from ..traces.analysis.certainty import Certainty
from ..traces.analysis.diff import Diff, Shift, diff_title
from ..traces.analysis.explain import Explanation, Idle, KnownCause
from ..traces.analysis.meetings import CollectiveUse
from ..traces.analysis.moment import Moment
from ..traces.analysis.pipes import bound
from ..traces.analysis.summary import EngineUse, Overlap, StreamUse, Summary, TaskTotal
from .terminal import percent, table

_MAX_ROWS = 10
_MAX_GAPS = 6
_LONGEST_NAME = 60


def summary_report(title: str, summary: Summary) -> RenderableType:
    def time_and_share(ns: int) -> tuple[str, str]:
        return show_time(ns), percent(ns, summary.duration_ns)

    def overlap(figures: Overlap) -> Table:
        grid = table("", ">time", ">share")
        grid.add_row("computing", *time_and_share(figures.computing_ns))
        if figures.communication_ns:
            grid.add_row("communicating", *time_and_share(figures.communication_ns))
            grid.add_row(
                "  with no kernel running", *time_and_share(figures.communication_exposed_ns)
            )
        if summary.devices or not summary.pipes:
            grid.add_row("free, as the vendor counts it", *time_and_share(figures.free_ns))
        if summary.streams:
            grid.add_row("copying", *time_and_share(figures.copy_ns))
            grid.add_row("  with no kernel running", *time_and_share(figures.copy_exposed_ns))
        return grid

    totals = [_devices_table(summary) if len(summary.devices) > 1 else overlap(summary)]
    if summary.host_ns:
        if len(summary.devices) > 1:
            totals.append(table("", ">time", ">share"))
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
    parts = [*totals, reported, streams, engines, tasks, _collectives_table(summary.collectives)]
    parts += _links_table(summary.links), _pipes_table(summary)
    verdict = [bound(summary.pipes)] if summary.pipes and not summary.devices else []
    if summary.certainty and summary.times != "measured":
        verdict.append(_how_sure(summary.certainty))
    return _page(title, [*parts, *map(Text, map(printable, verdict))], summary.notes)


def _how_sure(certainty: Certainty) -> str:
    shares = [f"{share:.0%} {basis}" for basis, share in certainty.shares.items() if share >= 0.005]
    text = f"The time on the critical path is {', '.join(shares)}."
    if certainty.low_ns == certainty.high_ns:
        return text
    low, high = show_time(certainty.low_ns), show_time(certainty.high_ns)
    return f"{text} With the usual errors of its operators, the run takes {low} to {high}."


def _devices_table(summary: Summary) -> Table:
    columns = ("device", ">computing", ">communicating", ">of it exposed", ">free", ">copying")
    rows = [
        (index, *map(show_time, astuple(figures)[: len(columns) - 1]))
        for index, figures in summary.devices.items()
    ]
    return _table(columns, rows, most=64)


def _collectives_table(uses: list[CollectiveUse]) -> Table:
    rows = [
        (use.name, use.device, use.count, show_time(use.waiting_ns), show_time(use.transfer_ns),
         show_bytes(use.bytes) if use.bytes else "")
        for use in sorted(uses, key=lambda use: -use.waiting_ns - use.transfer_ns)
    ]  # fmt: skip
    return _table(("collective", ">rank", ">count", ">waiting", ">transfer", ">size"), rows, 16)


def _links_table(links: list[LinkUse]) -> Table:
    """Add up each link's groups and steps. The slowest link comes first."""
    sizes, times = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for link in links:
        ends = f"rank {link.rank} with {'its peers' if link.peer is None else link.peer}"
        sizes[ends, link.kind] += link.bytes
        times[ends, link.kind] += link.ns
    rates = {key: size / max(times[key], 1) for key, size in sizes.items()}
    rows = [
        (*key, show_bytes(sizes[key]), f"{rates[key]:.3g}")
        for key in sorted(rates, key=lambda key: (sizes[key] < 2**20, rates[key]))
    ]
    return _table(("link", "kind", ">moved", ">GB/s"), rows, 16)


def _pipes_table(summary: Summary) -> Table:
    rows = [
        (use.core, use.pipe, use.instructions, show_time(use.busy_ns),
         percent(use.busy_ns, summary.duration_ns), show_time(use.waiting_ns))
        for use in summary.pipes
    ]  # fmt: skip
    return _table(("core", "pipe", ">instructions", ">busy", ">share", ">in waits"), rows, 16)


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
    if len(used) > 1 and moment.tensors:
        used.append(("all devices, by name", ""))
    used += [(f"  {name}", show_bytes(size)) for name, size in moment.tensors.items()]
    parts.append(_table(("memory", ">in use"), used, most=len(moment.memory_bytes) + 6))
    notes = moment.notes if moment.running else ["Nothing is running.", *moment.notes]
    return _page(f"At {show_time(moment.ns, 6)}", parts, notes)


def explanation_report(explanation: Explanation) -> RenderableType:
    whole = sum(share.ns for share in explanation.shares)
    title = explanation.title
    if latency := explanation.latency:
        title += (
            f". {latency.count} ranges {latency.name!r} take {show_time(latency.median_ns)} at "
            f"the median, and {show_time(latency.p99_ns)} at p99"
        )
    path = _table(
        ("critical path", "kind", "line", ">count", ">time", ">share", "time is"),
        [
            (s.name, s.kind, s.site, s.count, show_time(s.ns), percent(s.ns, whole), s.basis)
            for s in explanation.shares
        ],
    )
    stragglers = _table(
        ("straggler", ">waited for", "why"),
        [(f"rank {s.rank}", show_time(s.waited_for_ns), s.why) for s in explanation.stragglers],
    )
    parts: list[RenderableType] = [path, stragglers]
    if known := explanation.known_causes:
        lines = (line for cause in known for line in _known_cause_lines(cause))
        parts.append(Group(Text("known causes", "bold"), *lines))
    if explanation.idle or not any(share.kind == "pipe" for share in explanation.shares):
        parts.append(Group(Text("idle gaps", "bold"), *_gap_lines(explanation.idle)))
    return _page(title, [*parts, _changes_table(explanation)], explanation.notes)


def _changes_table(explanation: Explanation) -> Table:
    latency = explanation.latency
    headings = (">gain at the median", ">at p99") if latency else (">gain, by a what-if",)
    wholes = (latency.median_ns, latency.p99_ns) if latency else (explanation.duration_ns,)
    grid = table("changes that would gain most", *headings)
    for what in explanation.unpriced:
        grid.add_row(printable(what), "cannot be worked out")
    for change in explanation.changes:
        gains = zip((change.gain_ns, change.p99_gain_ns or 0), wholes, strict=False)
        cells = (f"{_gain(ns, change.at_most)} ({percent(ns, whole)})" for ns, whole in gains)
        grid.add_row(printable(change.what), *cells)
    return grid


def _gain(ns: int, at_most: bool) -> str:
    return f"up to {show_time(ns)}" if at_most else show_time(ns)


def _indented(heading: str, *lines: str) -> Iterator[RenderableType]:
    yield Text(printable(heading))
    yield from (Padding(Text(printable(line)), (0, 0, 0, 2), expand=False) for line in lines)


def _known_cause_lines(cause: KnownCause) -> Iterator[RenderableType]:
    heading = f"{cause.what} ({cause.count} times, {show_time(cause.ns)})"
    if cause.gain_ns is None:
        return _indented(heading, f"fix: {cause.fix} (its gain cannot be worked out)")
    if cause.gain_ns <= 0:
        return _indented(heading, f"fix: {cause.fix} (gains nothing while the rest stays as it is)")
    return _indented(heading, f"fix: {cause.fix} (gains {_gain(cause.gain_ns, cause.at_most)})")


def _gap_lines(idle: list[Idle]) -> Iterator[RenderableType]:
    """Gaps that several ranks have at one line are shown once, for the rank with the most."""
    groups = defaultdict[object, list[Idle]](list)
    for each in idle:
        if not each.is_harmless:
            repeats = groups[each.stream, each.cause, each.site, each.fix]
            is_repeat = each.device not in {other.device for other in repeats}
            (repeats if is_repeat else groups[id(each)]).append(each)
    shown = sorted(groups.values(), key=lambda group: -group[0].ns)
    for group in shown[:_MAX_GAPS]:
        yield from _idle_lines(group[0], len(group) - 1)
    if rest := shown[_MAX_GAPS:]:
        total = show_time(sum(group[0].ns for group in rest))
        yield Text(f"and {total} for {len(rest)} more causes; --json lists every gap")
    if not shown:
        yield Text(
            "Closing the gaps gains nothing." if idle else "No stream was idle between its tasks."
        )


def _idle_lines(idle: Idle, other_devices: int) -> Iterator[RenderableType]:
    device = f" of device {idle.device}" if idle.device or other_devices else ""
    gaps = f"{len(idle.gaps)} gaps" if len(idle.gaps) > 1 else "1 gap"
    heading = f"{idle.stream!r}{device} idled {show_time(idle.ns)} in {gaps}"
    if other_devices:
        heading += (
            f" (also on {other_devices} other devices)"
            if other_devices > 1
            else " (also on one other device)"
        )
    longest = max(end - start for start, end in idle.gaps)
    lines = [f"{idle.next_task} was delayed {show_time(longest)} {idle.why}"]
    if idle.source:
        lines.append(f"{idle.site}  {idle.source}")
    if idle.fix:
        gain = "" if idle.gain_ns is None else f" (gains {_gain(idle.gain_ns, idle.at_most)})"
        lines.append(f"fix: {idle.fix}{gain}")
    return _indented(heading, *lines)


def diff_report(diff: Diff) -> RenderableType:
    parts = [
        _shifts_table("critical path", "kind", diff.critical_path),
        _shifts_table("work", "kind", diff.tasks),
        _shifts_table("idle stream", "cause", diff.idle),
    ]
    return _page(diff_title(diff), parts, diff.notes)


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
