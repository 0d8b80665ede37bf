"""The causes of lost time that are well known on Ascend, where a trace shows them."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ....device.chip import load_chip
from ....device.cost import Cost
from ....device.units import show_bytes, show_time
from ....scheduler.trace.model import LinkUse, Span
from ....scheduler.trace.trace import Trace, body_of
from .edits import Edits, Remedy, scaled_cost
from .meetings import Meeting, group_name, kind_of_collective, link_uses, transfer_ns
from .spans import name_ranks

_COMPILING_CALL = "aclopCompileAndExecute"
_ALIGNMENT = 512
_LARGE_BYTES = 2 * 10**6
"""From this size on, a transfer's fixed cost hardly lowers its bandwidth."""
_TINY_BYTES = 2**16
_MANY = 8
_SLOW_SHARE = 0.6
"""A transfer is slow if it reaches less than this share of the usual bandwidth."""
_FAR_SLOWER = 3
_SLOWEST_CHIP = "910B4"
_MAX_PRICED = 50


class Found(NamedTuple):
    """A known cause, with the spans that show it."""

    kind: str
    what: str
    spans: list[Span]
    remedy: Remedy


def find_known_causes(trace: Trace, meetings: list[Meeting], imported: bool) -> Iterator[Found]:
    yield from _slow_links(trace, meetings)
    if not imported:
        return
    spans = body_of(trace).spans
    kernels = [span for span in spans if span.kind == "kernel"]
    yield from _compiling([span for span in spans if span.kind == "host"])
    if found := [span for span in kernels if "TransData" in span.name]:
        fix = "Keep tensors in one format: set torch.npu.config.allow_internal_format = False"
        yield Found("format", "TransData converts formats", found, Remedy(fix, _free(found), True))
    if found := [span for span in kernels if span.cost and span.cost.resource == "aicpu"]:
        names = _longest_names(found)
        fix = f"Move {names} to the AI cores, as by using int32 or float32 in place of 64 bits"
        what = "Kernels fall back to the AI CPU"
        yield Found("aicpu", what, found, Remedy(fix, _free(found), True))
    yield from _unaligned([span for members in meetings for span in members])
    yield from _tiny(trace, meetings)
    yield from _slow_kernels(trace, kernels)


def _free(tasks: list[Span]) -> Edits:
    return Edits({task.id: scaled_cost(task.cost, 0) for task in tasks if task.cost})


def _size(task: Span) -> int:
    return task.cost.copied_bytes if task.cost else 0


def _longest_names(tasks: list[Span]) -> str:
    totals = Counter[str]()
    for task in tasks:
        totals[task.vendor.type if task.vendor and task.vendor.type else task.name] += (
            task.duration_ns
        )
    return ", ".join(name for name, _ in totals.most_common(3))


def _compiling(calls: list[Span]) -> Iterator[Found]:
    """The what-if gives these calls the usual time of a launch of a built kernel."""
    if found := [call for call in calls if _COMPILING_CALL in call.name]:
        built = [c.duration_ns for c in calls if "@aclnn" in c.name and "Workspace" not in c.name]
        usual_ns = statistics.median_low(built or [0])
        edits = Edits(host_ns={call.id: min(usual_ns, call.duration_ns) for call in found})
        fix = (
            "Launch built kernels: call torch.npu.set_compile_mode(jit_compile=False), and set "
            "torch.npu.config.allow_internal_format = False"
        )
        what = f"Operators go through the compiler at launch, in {_COMPILING_CALL}"
        yield Found("compile", what, found, Remedy(fix, edits, True))


def _unaligned(collectives: list[Span]) -> Iterator[Found]:
    """Aligned collectives of the same kind, if there are any, show what the links can do."""
    large = [each for each in collectives if _size(each) >= _LARGE_BYTES and transfer_ns(each)]
    rates = defaultdict(list)
    for each in large:
        if not _size(each) % _ALIGNMENT:
            rates[kind_of_collective(each.name)].append(_size(each) / transfer_ns(each))
    found = []
    edits = Edits()
    for each in (each for each in large if _size(each) % _ALIGNMENT):
        if not (aligned := rates[kind_of_collective(each.name)]):
            found.append(each)
        elif (ns := _size(each) / statistics.median(aligned)) < _SLOW_SHARE * transfer_ns(each):
            found.append(each)
            edits.costs |= _with_transfer(each, ns)
    if found:
        what = f"The sizes of collectives are not multiples of {_ALIGNMENT} bytes"
        fix = f"Pad the buffers of the collectives to multiples of {_ALIGNMENT} bytes"
        yield Found("unaligned", what, found, Remedy(fix, edits, True))


def _with_transfer(collective: Span, ns: float) -> dict[int, Cost]:
    assert collective.cost
    own_ns = collective.cost.ns - transfer_ns(collective) + round(ns)
    return {collective.id: replace(collective.cost, ns=own_ns, basis="given")}


def _tiny(trace: Trace, meetings: list[Meeting]) -> Iterator[Found]:
    """The what-if keeps one in eight of each kind, as if they were merged."""
    series = defaultdict(list)
    for members in meetings:
        if 0 < _size(members[0]) < _TINY_BYTES:
            series[group_name(trace, members), kind_of_collective(members[0].name)].append(members)
    found = []
    edits = Edits()
    for own in (own for own in series.values() if len(own) >= _MANY):
        for number, members in enumerate(own):
            found += members
            for each in members if number % _MANY else ():
                edits.costs |= _with_transfer(each, 0)
    if found:
        what = f"Collectives of under {show_bytes(_TINY_BYTES)} are mostly their fixed cost"
        fix = f"Merge the small collectives, {_MANY} into one"
        yield Found("tiny", what, found, Remedy(fix, edits, True))


def _slow_links(trace: Trace, meetings: list[Meeting]) -> Iterator[Found]:
    """Compare each link with the better links of its kind, or with what an HCCS link carries."""
    kinds = defaultdict[str, list[LinkUse]](list)
    for link in link_uses(trace, meetings):
        if link.peer is not None and link.bytes >= _LARGE_BYTES * link.collectives:
            kinds[link.kind].append(link)
    for kind, links in kinds.items():
        usual = sorted(link.gb_s for link in links)[len(links) * 3 // 4]
        if kind == "HCCS" and usual < _SLOW_SHARE * (rated := _hccs_gb_s(trace)):
            usual = rated
        if not (slow := [link for link in links if link.gb_s < _SLOW_SHARE * usual]):
            continue
        factors: dict[str, float] = {}
        for link in slow:
            factors[link.group] = min(link.gb_s / usual, factors.get(link.group, 1))
        found = []
        edits = Edits()
        for members in meetings:
            if factor := factors.get(group_name(trace, members)):
                for each in (each for each in members if _size(each) >= _LARGE_BYTES):
                    found.append(each)
                    edits.costs |= _with_transfer(each, transfer_ns(each) * factor)
        ranks = name_ranks(sorted({end or 0 for link in slow for end in (link.rank, link.peer)}))
        rate = min(link.gb_s for link in slow)
        what = f"A slow link: {kind} between {ranks} carries {rate:.3g} GB/s, not {usual:.3g}"
        yield Found("link", what, found, Remedy(f"Repair the slow link between {ranks}", edits))


def _hccs_gb_s(trace: Trace) -> float:
    rated = trace.chip.get("link_gb_s")
    return rated if isinstance(rated, int | float) else load_chip("910B2").link_gb_s


def _slow_kernels(trace: Trace, kernels: list[Span]) -> Iterator[Found]:
    """A profile does not name its variant of the 910B, so the slowest sets the expected time."""
    name = str(trace.chip.get("name"))
    problems = defaultdict(list)
    for span in kernels:
        is_on_cores = span.cost and span.cost.basis == "measured" and span.cost.resource != "aicpu"
        if is_on_cores and span.detail and (facts := span.vendor):
            problems[facts.type, span.detail, facts.dtypes, facts.formats].append(span)
    if not problems or not ("910B" in name or "unnamed" in name):
        return
    from ...prices.expected import expected_ns  # It loads all the operators, which takes a while.

    longest = sorted(problems, key=lambda key: -sum(span.duration_ns for span in problems[key]))
    found = []
    edits = Edits()
    expected = expected_ns(_SLOWEST_CHIP, longest[:_MAX_PRICED])
    for key, ns in expected.items():
        if statistics.median(span.duration_ns for span in problems[key]) > _FAR_SLOWER * ns:
            found += problems[key]
            edits.costs |= {s.id: replace(s.cost, ns=ns) for s in problems[key] if s.cost}
    if found:
        worst = found[0]
        assert worst.vendor
        what = (
            f"Kernels take over {_FAR_SLOWER} times what npuloop's model expects: "
            f"{worst.vendor.type} of {worst.detail} takes {show_time(worst.duration_ns)}, and a "
            f"modelled {_SLOWEST_CHIP} {show_time(edits.costs[worst.id].ns)}"
        )
        fix = f"Look at the shapes, strides and data types of {_longest_names(found)}"
        yield Found("slow kernel", what, found, Remedy(fix, edits, True))
