"""Reads the trace.json of the vendor's kernel simulator: the instructions on each core's pipes."""

import bisect
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from operator import attrgetter

from ....device.cores import PIPES
from ....scheduler.trace.model import Block, Header, Lane, Site, Span
from .chrome import Event, count_or_zero, metadata, timed_events

_SOURCE = "the vendor's kernel simulator"
_LONGEST_NS = 2**62
_PIPE_NAMES = {"SCALAR": "s", "VECTOR": "v", "CUBE": "m", "FIXP": "fix", "FIXPIPE": "fix"}
"""npuloop's names for the vendor's pipes. Any other pipe keeps its name, in lower case."""
_OTHER_ROWS = {"CACHEMISS": "Instruction cache misses", "USERMARK": "User marks"}
"""The rows that are not pipes, and what their events are."""
_BEFORE_START = ("cache_time", "ccu_time")
"""Events for the time in which an instruction is fetched and queued, before its pipe runs it."""

# Ascend 310P calls a flag an event. Flags between the cores of one block are INTRA_BLOCK.
_SET_FLAG = re.compile(r"H?SET_FLAGI?|SET_EVENT|SET_INTRA_BLOCKI?", re.I)
_WAIT_FLAG = re.compile(r"H?WAIT_FLAGI?|WAIT_EVENT|WAIT_INTRA_BLOCKI?", re.I)
_SET_CROSS_CORE = re.compile(r"SET_CROSS_COREI?", re.I)
_WAIT_CROSS_CORE = re.compile(r"WAIT_FLAG_DEVI?", re.I)
_BARRIER = re.compile(r"BAR|BARRIER|BAR_WAIT|MEMBAR|SMEM_BAR|DSB", re.I)
_NOT_WORK = (_SET_FLAG, _WAIT_FLAG, _SET_CROSS_CORE, _WAIT_CROSS_CORE, _BARRIER)
"""Setting a flag is here too: it only waits for the earlier instructions of its pipe to end."""

# The toolkit's root folder is no sign of a header, because users install their operators there.
_TOOLKIT_HEADER = re.compile(
    r"/(tikcpp|tikcfw|ccec_compiler|bisheng_compiler|tl_templates)/"
    r"|/asc/(impl|include)/|/(aarch64|x86_64)-linux/(asc|ascendc|include)/"
)
_UNKNOWN_SITE = Site("<unknown>", 0, "", "")


@dataclass(slots=True)
class _Instruction:
    """An instruction before it becomes a span, with times on the vendor's own clock."""

    name: str
    core: str
    pipe: str
    start_ns: int
    end_ns: int
    site: Site
    detail: str
    event_id: str
    id: int = 0
    after: tuple[int, ...] = ()
    inferred: bool = False


def read_instructions(events: list[Event]) -> tuple[Header, Block]:
    """Build a trace that has a lane for each core's pipe. Its time 0 is the first instruction.

    An instruction that works becomes a span of kind "pipe". Flags and barriers become spans of
    kind "wait", and the `after` of a WAIT_FLAG is its SET_FLAG.

    Raises:
        ValueError: An event has a bad time, or there is no instruction.
    """
    instructions, left_out = _collect(events)
    if not instructions:
        raise ValueError(f"this is a trace of {_SOURCE}, but it has no instruction")
    instructions.sort(key=attrgetter("start_ns", "end_ns"))
    for number, each in enumerate(instructions, 1):
        each.id = number
    origin_ns = instructions[0].start_ns
    by_end = sorted(instructions, key=attrgetter("end_ns"))
    if (length_ns := by_end[-1].end_ns - origin_ns) >= _LONGEST_NS:
        raise ValueError(f"expected a kernel shorter than {_LONGEST_NS} ns, found {length_ns} ns")
    _match_flags(by_end)
    _infer_cross_core_flags(by_end)
    notes = [f"{what}, left out as they are not instructions: {n}." for what, n in left_out.items()]
    if guessed := sum(each.inferred for each in instructions):
        notes.append(f"Dependencies that are inferred from times, and marked so: {guessed}.")
    header = Header(
        chip={"name": "an unnamed chip"},
        devices=1,
        seed=0,
        source=_SOURCE,
        times="simulated",
        origin_ns=origin_ns,
        notes=notes,
    )
    return header, _to_block(instructions, origin_ns)


def _collect(events: list[Event]) -> tuple[list[_Instruction], Counter[str]]:
    """Return the instructions, and count the events of the rows that are not pipes."""
    process_names = metadata(events, "process_name", "name")
    instructions = []
    left_out = Counter[str]()
    sites_by_stack: dict[str, Site] = {}
    for event, start, end in timed_events(events):
        core, pipe = event.thread
        if pipe.isdigit() and core in process_names:
            # The file in a core's own folder has a process for each pipe, and names no core.
            core, pipe = "core", process_names[core]
        name = str(event.name)
        if pipe in _OTHER_ROWS:
            left_out[_OTHER_ROWS[pipe]] += 1
        elif name not in _BEFORE_START:
            args = event.args
            stack = str(args.get("code", ""))
            if stack not in sites_by_stack:
                sites_by_stack[stack] = _user_site(stack)
            instruction = _Instruction(
                name=name,
                core=core.replace(".", "/"),
                pipe=_PIPE_NAMES.get(pipe, pipe.lower()),
                start_ns=start,
                end_ns=end,
                site=sites_by_stack[stack],
                detail=str(args.get("detail", "")),
                event_id=str(event.id),
            )
            instructions.append(instruction)
    return instructions, left_out


def _user_site(stack: str) -> Site:
    """Return the user's innermost line in a stack of "file:line", which starts at the innermost.

    Line 0 stands for code that the compiler made, so the line that called it is taken.
    """
    for frame in stack.splitlines():
        file, _, line = frame.rpartition(":")
        if file and count_or_zero(line) and not _TOOLKIT_HEADER.search(file):
            return Site(file, int(line), "", "")
    return _UNKNOWN_SITE


def _match_flags(by_end: list[_Instruction]) -> None:
    """Give each wait for a flag the instruction that set it, first in and first out.

    The vendor draws the file's flows by the same rule, so the flows need not be read.
    """
    sets = defaultdict[tuple[str, str], deque[int]](deque)
    for each in _named(by_end, _SET_FLAG):
        sets[_flag_of(each)].append(each.id)
    for wait in _named(by_end, _WAIT_FLAG):
        if unused := sets[_flag_of(wait)]:
            wait.after = (unused.popleft(),)


def _flag_of(instruction: _Instruction) -> tuple[str, str]:
    """Return a key that is equal for the instructions that set and wait for the same flag."""
    if instruction.event_id.startswith("intra_"):
        return "between cores", instruction.event_id
    return instruction.core, instruction.detail


def _infer_cross_core_flags(by_end: list[_Instruction]) -> None:
    """The file does not pair these flags. Guess that a wait ended on the last one set during it."""
    sets = _named(by_end, _SET_CROSS_CORE)
    for wait in _named(by_end, _WAIT_CROSS_CORE):
        ended = bisect.bisect_right(sets, wait.end_ns, key=attrgetter("end_ns"))
        if ended and sets[ended - 1].end_ns > wait.start_ns:
            wait.after = (sets[ended - 1].id,)
            wait.inferred = True


def _named(instructions: list[_Instruction], pattern: re.Pattern[str]) -> list[_Instruction]:
    names = set(filter(pattern.fullmatch, {each.name for each in instructions}))
    return [each for each in instructions if each.name in names]


def _to_block(instructions: list[_Instruction], origin_ns: int) -> Block:
    rows = sorted({(each.core, each.pipe) for each in instructions}, key=_lane_order)
    lanes = {row: index for index, row in enumerate(rows)}
    sites = {_UNKNOWN_SITE: 0}
    waits = {each.id for pattern in _NOT_WORK for each in _named(instructions, pattern)}
    spans = [
        Span(
            id=each.id,
            name=each.name,
            kind="wait" if each.id in waits else "pipe",
            lane=lanes[each.core, each.pipe],
            start_ns=each.start_ns - origin_ns,
            end_ns=each.end_ns - origin_ns,
            site=sites.setdefault(each.site, len(sites)),
            cause="event" if each.after else None,
            after=each.after,
            detail=each.detail,
            inferred=each.inferred,
        )
        for each in instructions
    ]
    return Block([Lane(f"{core}.{pipe}", "pipe", 0) for core, pipe in rows], list(sites), spans)


def _lane_order(row: tuple[str, str]) -> tuple[int, str, int, str]:
    """Put core2 before core10, and a core's pipes in npuloop's order."""
    core, pipe = row
    place = PIPES.index(pipe) if pipe in PIPES else len(PIPES)
    return len(core.partition("/")[0]), core, place, pipe
