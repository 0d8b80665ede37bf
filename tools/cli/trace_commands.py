"""The commands that read a trace."""

import re
import shlex
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict
from typer import Argument, Option

from ...device.errors import ArgumentError
from ...device.units import show_time
from ...scheduler.trace.model import Span
from ...scheduler.trace.trace import Trace, extent_of, require_timeline
from ..traces.analysis.summary import summarize_window
from ..traces.analysis.windows import Window
from ..traces.exports.formats import default_format
from ..traces.exports.page.writing import write_diff
from ..views import reports
from ..views.player import Player
from ..views.terminal import console, print_json
from ..views.timeline import Timeline, kernel_named

app = typer.Typer()

_ANY_TRACE = "A file that a run saved, or a real profiler's timeline, database, table or folder."
TracePath = Annotated[Path, Argument(metavar="TRACE", help=_ANY_TRACE)]
Output = Annotated[Path | None, Option("-o", "--output", help="Where to save the trace.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_NS_PER_UNIT = {"ns": 1, "us": 10**3, "µs": 10**3, "": 10**3, "ms": 10**6, "s": 10**9}


def _time_option(name: str, help: str) -> Any:
    return Option(name, metavar="TIME", help=help)


Step = Annotated[int | None, Option(metavar="N", help="Only this step.")]
From = Annotated[str | None, _time_option("--from", "Only from then: 1.5ms, or a number of us.")]
To = Annotated[str | None, _time_option("--to", "Only until then.")]


@app.command()
def replay(
    path: TracePath,
    start: From = None,
    end: To = None,
    lane: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only these; repeatable.")
    ] = None,
    pipes: Annotated[str | None, Option(metavar="KERNEL", help="Open one, by name or id.")] = None,
    at: Annotated[str | None, _time_option("--at", "What runs, is queued and waits then.")] = None,
    play: Annotated[bool, Option("--play", help="Animate it; keys pause and step.")] = False,
    scale: Annotated[
        list[str] | None,
        Option(metavar="NAME=FACTOR", help="What if a name, glob or kind took that much longer?"),
    ] = None,
    host_scale: Annotated[float, Option(help="The same for the host's calls and work.")] = 1,
    output: Output = None,
    json: Json = False,
) -> None:
    """Show a trace's timeline, or a what-if on it."""
    trace = recorded = Trace.load(path)
    require_timeline(trace, "replay")
    if play and (json or at):
        raise ArgumentError("--play does not go with --json or --at")
    if scale or host_scale != 1:
        trace = recorded.what_if(_parse_factors(scale or []), host_scale)
    start_ns, end_ns, at_ns = (_parse_time(text) for text in (start, end, at))
    if start_ns is not None and end_ns is not None and start_ns >= end_ns:
        raise ArgumentError(f"expected --from to be before --to, found {start} and {end}")
    if start_ns is not None and start_ns >= max(last_ns := extent_of(trace)[1], 1):
        raise ArgumentError(f"expected --from before the trace ends, at {show_time(last_ns)}")
    kernel = kernel_named(trace, pipes) if pipes else None
    timeline = Timeline(trace, start_ns, end_ns, lane or (), kernel)
    if output:
        _refuse_to_overwrite(path, output)
    moment = None if at_ns is None else trace.at(at_ns)
    if json:
        print_json(moment or _timeline_json(trace, timeline.shown, recorded.duration_ns))
    elif play:
        Player(trace, timeline).play(console())
    else:
        timeline.cursor_ns = at_ns
        console().print(timeline)
        if moment:
            console().print("", reports.moment_report(moment))
        if trace is not recorded:
            change = f"{trace.duration_ns / max(recorded.duration_ns, 1) - 1:+.1%}"
            print(f"It was {show_time(recorded.duration_ns)}, so that is {change}.")
    if output:
        save(trace, output)


@app.command()
def summary(
    path: TracePath, step: Step = None, start: From = None, end: To = None, json: Json = False
) -> None:
    """Show where a trace's time went."""
    times = _parse_time(start), _parse_time(end)
    window = Window(Trace.load(path), step, *times)
    figures = summarize_window(window)
    if json:
        print_json(figures)
    else:
        console().print(reports.summary_report(window.title, figures))


@app.command()
def explain(
    path: TracePath,
    step: Step = None,
    start: From = None,
    end: To = None,
    range: Annotated[
        str | None, Option(metavar="NAME", help="Aim at the latency of the ranges of this name.")
    ] = None,
    json: Json = False,
) -> None:
    """Show the critical path, why streams sat idle, and which changes would gain most."""
    start_ns, end_ns = _parse_time(start), _parse_time(end)
    explanation = Trace.load(path).explain(step=step, start_ns=start_ns, end_ns=end_ns, range=range)
    if json:
        print_json(explanation)
    else:
        console().print(reports.explanation_report(explanation))


@app.command()
def diff(
    before: Annotated[Path, Argument(help=_ANY_TRACE)],
    after: Annotated[Path, Argument(help="Another.")],
    fail_above: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with 1 if it is that much slower.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Also write a page with both runs on one axis.")
    ] = None,
    json: Json = False,
) -> None:
    """Show what got slower or faster, and why."""
    if fail_above is not None and not -100 <= fail_above < float("inf"):
        raise ArgumentError(f"--fail-above: expected a percentage, found {fail_above}")
    first, second = Trace.load(before), Trace.load(after)
    difference = first.diff(second)
    if output:
        for source in (before, after):
            _refuse_to_overwrite(source, output)
        write_diff(first, second, output)
        print(f"Wrote {output} (html)", file=sys.stderr)
    if json:
        print_json(difference)
    else:
        console().print(reports.diff_report(difference))
    if fail_above is not None and (first.cut_short or second.cut_short):
        print("A trace that was cut short cannot pass.", file=sys.stderr)
        raise typer.Exit(1)
    if fail_above is not None and (difference.percent is None or difference.percent > fail_above):
        print(f"It is slower by more than {fail_above:g}%.", file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def export(
    path: TracePath,
    output: Annotated[Path, Option("-o", "--output", help="A file, or for ascend a folder.")],
    format: Annotated[
        str | None, Option(help="html, perfetto or ascend. By default, .json means perfetto.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a page to explore, or files for Perfetto or the vendor's tools."""
    chosen: Any = (format or default_format(output)).lower()
    trace = Trace.load(path)
    _refuse_to_overwrite(path, output)
    trace.export(output, chosen)
    if json:
        print_json({"path": str(output), "format": chosen, "spans": len(trace.spans)})
    else:
        print(f"Wrote {output} ({chosen})", file=sys.stderr)


def save(trace: Trace, path: Path) -> None:
    """Save a trace, and tell the user how to replay it."""
    trace.save(path)
    announce(path)


def announce(path: Path) -> None:
    """Tell the user how to replay a trace that has been saved."""
    sys.stdout.flush()
    print(f"Saved the trace: npuloop replay {shlex.quote(str(path))}", file=sys.stderr)


def _refuse_to_overwrite(source: Path, output: Path) -> None:
    if output.exists() and output.samefile(source):
        raise ArgumentError(f"cannot write {output}: it is the trace that is being read")


def _parse_factors(pairs: list[str]) -> dict[str, float]:
    """Read the values of `--scale`. The factors of a repeated name are multiplied."""
    factors: dict[str, float] = {}
    for pair in pairs:
        name, _, factor = pair.rpartition("=")
        try:
            factors[name] = factors.get(name, 1) * float(factor if name else "")
        except ValueError:
            raise ArgumentError(f"--scale: expected NAME=FACTOR, found {pair!r}") from None
    return factors


def _parse_time(text: str | None) -> int | None:
    """Read a time such as "1.5ms" as nanoseconds. A number with no unit is in microseconds."""
    if text is None:
        return None
    found = re.fullmatch(r"(-?(?:\d+\.?\d*|\.\d+)) *(ns|us|µs|ms|s|)", text.strip().lower())
    if not found:
        raise ArgumentError(f"expected a time such as 250us or 1.5ms, found {text!r}")
    return round(Decimal(found[1]) * _NS_PER_UNIT[found[2]])


def _timeline_json(trace: Trace, shown: Trace, recorded_ns: int) -> dict[str, Any]:
    """Return what `replay --json` prints. `shown` has the spans that the timeline would draw."""
    return {
        "title": trace.title,
        "times": trace.times,
        "duration_ns": trace.duration_ns,
        "recorded_ns": recorded_ns,
        "notes": trace.notes,
        "spans": [_span_json(trace, span) for span in shown.spans],
    }


def _span_json(trace: Trace, span: Span) -> dict[str, Any]:
    lane = trace.lanes[span.lane]
    return asdict(span) | {
        "lane": lane.name,
        "device": lane.device,
        "site": str(trace.sites[span.site]),
        "cost": asdict(span.cost) if span.cost else None,
    }
