"""The list that the page opens on: what `explain` or `diff` found, and where each item is."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .....device.units import show_time
from .....scheduler.trace.model import Span
from ...analysis.diff import Diff
from ...analysis.meetings import common_name
from ...analysis.spans import location

if TYPE_CHECKING:
    from .data import Run

_MAX_ITEMS = 6

Section = dict[str, Any]
_Place = tuple[str, list[int]] | None
"""What a click selects, as script/state.js describes it."""


def _item(text: str, figure: str, place: _Place, search: str = "") -> dict[str, Any]:
    return {"text": text, "figure": figure, "place": place, "search": search}


def _sections(**items: Iterable[dict[str, Any]]) -> list[Section]:
    sections = (
        {"title": name.replace("_", " ").capitalize(), "items": list(own)[:_MAX_ITEMS]}
        for name, own in items.items()
    )
    return [section for section in sections if section["items"]]


def gain_in_words(ns: int | None, at_most: bool) -> str:
    if ns is None:
        return ""
    return f"up to {show_time(ns)}" if at_most and ns > 0 else show_time(max(ns, 0))


def explanation_overview(run: "Run") -> list[Section]:
    explanation = run.inquiry.explanation
    changes = [_item(what, "no figure", None) for what in explanation.unpriced]
    changes += (
        _item(
            each.what, gain_in_words(each.gain_ns, each.at_most), _place_of_change(run, each.what)
        )
        for each in explanation.changes
    )
    known = (
        _item(each.what, show_time(each.ns), _longest(run, run.inquiry.known_spans[each.what]))
        for each in explanation.known_causes
    )
    return _sections(
        changes_that_would_gain_most=changes,
        stragglers=_stragglers(run),
        critical_path=_shares(run),
        known_causes=known,
        idle_gaps=_gaps(run),
    )


def _longest(run: "Run", spans: Iterable[Span]) -> _Place:
    shown = (span for span in spans if span.id in run.index)
    longest = max(shown, key=lambda span: span.duration_ns, default=None)
    return ("span", [run.index[longest.id]]) if longest else None


def _place_of_change(run: "Run", what: str) -> _Place:
    """Return the longest piece of the critical path that a change edits, or else any span."""
    edits = run.inquiry.edits[what]
    ids = {*edits.costs, *edits.host_ns, *edits.dropped, *edits.gap_factors}
    path = run.inquiry.explanation.critical_path
    # A gap has the id of the span after it, and a change to that task's cost leaves the gap alone.
    edited = [
        at
        for at, stretch in enumerate(path)
        if stretch.span in ids and not (stretch.kind == "gap" and stretch.span in edits.costs)
    ]
    if edited:
        return "stretch", [max(edited, key=lambda at: path[at].end_ns - path[at].start_ns)]
    return _longest(run, (run.causes.spans[id] for id in ids))


def _stragglers(run: "Run") -> Iterator[dict[str, Any]]:
    lanes = run.causes.trace.lanes
    for each in run.inquiry.explanation.stragglers:
        waiting = [
            span
            for members in run.causes.meetings
            if lanes[max(members, key=lambda span: span.start_ns).lane].device == each.rank
            or any(span.vendor and span.vendor.absent_rank == each.rank for span in members)
            for span in members
        ]
        text = f"Rank {each.rank}: {each.why}"
        yield _item(text, show_time(each.waited_for_ns), _longest(run, waiting))


def _shares(run: "Run") -> Iterator[dict[str, Any]]:
    explanation = run.inquiry.explanation
    path = explanation.critical_path
    by_length = sorted(range(len(path)), key=lambda at: path[at].start_ns - path[at].end_ns)
    for share in explanation.shares[:_MAX_ITEMS]:
        longest = next(
            at
            for at in by_length
            if path[at].kind == share.kind
            and share.name in (path[at].name, common_name(span := run.causes.spans[path[at].span]))
            and share.site in ("", location(run.causes.trace, span))
        )
        text = f"{share.name} at {share.site}" if share.site else share.name
        figure = f"{show_time(share.ns)}, {share.ns / max(explanation.duration_ns, 1):.0%}"
        yield _item(text, figure, ("stretch", [longest]))


def _gaps(run: "Run") -> Iterator[dict[str, Any]]:
    """A cause that several ranks share is listed once, for the rank that loses most."""
    listed = set()
    for idle, delays in zip(run.inquiry.explanation.idle, run.inquiry.gaps, strict=True):
        if not idle.is_harmless and (key := (idle.stream, idle.cause, idle.site)) not in listed:
            listed.add(key)
            longest = max(delays, key=lambda delay: delay.ns)
            place = "gap", [run.gap_index[longest.task.id, longest.start_ns]]
            yield _item(f"{idle.next_task} was delayed {idle.why}", show_time(idle.ns), place)


def diff_overview(diff: Diff) -> list[Section]:
    """An item searches for its name, which lights its spans in both runs."""

    def items(shifts: Iterable[Any], is_searched: bool) -> Iterator[dict[str, Any]]:
        for each in shifts:
            ns = each.after_ns - each.before_ns
            text = f"{each.name} ({each.kind}): {show_time(each.before_ns)}, then "
            text += show_time(each.after_ns) + (f"; {each.why}" if each.why else "")
            search = each.name if is_searched and each.kind != "gap" else ""
            yield _item(text, f"{'+' if ns > 0 else '-'}{show_time(abs(ns))}", None, search)

    return _sections(
        critical_path=items(diff.critical_path, True),
        work=items(diff.tasks, True),
        idle_streams=items(diff.idle, False),
    )
