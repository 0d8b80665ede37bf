"""Sorts out the host's side of one rank: which slices are calls, and where each call came from."""

import bisect
import re
from collections import defaultdict
from operator import attrgetter

from ....scheduler.trace.model import Lane
from .capture import Slice, SourceLine

_MAY_BLOCK = re.compile(r"aten::(_local_scalar_dense|nonzero)$|[sS]ynchronize")
"""The operators and functions that wait for the device."""

Threads = dict[Lane, list[Slice]]


def connect_host(slices: list[Slice], tasks: list[Slice]) -> Threads:
    """Give each task its outermost call, its operator and its line. Return each thread's calls."""
    threads: Threads = defaultdict(list)
    for each in slices:
        if each.lane.kind == "host":
            threads[each.lane].append(each)
    for own in threads.values():
        own.sort(key=attrgetter("end_ns"), reverse=True)
        own.sort(key=attrgetter("start_ns"))
    queue_ends = [each for each in slices if each.role in ("enqueue", "dequeue")]
    enqueues = {each.number: each for each in queue_ends if each.role == "enqueue"}
    enqueues.pop(-1, None)
    _find_missing_launches(threads, tasks, queue_ends)
    forward_lines: dict[int, SourceLine] = {}
    calls: Threads = {}
    # A thread that dequeues comes last, since its slices take their origins from the enqueues.
    dequeuers = {each.lane for each in queue_ends if each.role == "dequeue"}
    for lane in sorted(threads, key=lambda lane: (lane in dequeuers, threads[lane][0].start_ns)):
        calls[lane] = _walk_thread(threads[lane], enqueues, forward_lines)
    for task in tasks:
        if launch := task.launch:
            origin = launch if launch.operator else task.caller or launch
            task.operator = origin.operator
            task.line = origin.line
            task.queued_ns = min(launch.end_ns, task.start_ns)
            task.launch = launch.outer_call or launch
    return calls


def _find_missing_launches(threads: Threads, tasks: list[Slice], queue_ends: list[Slice]) -> None:
    """At its lowest level the profiler leaves out the runtime's calls. Others stand for them."""
    dequeues = {each.number: each for each in queue_ends if each.role == "dequeue"}
    enqueues = defaultdict[Lane, list[Slice]](list)
    for each in sorted(queue_ends, key=attrgetter("start_ns")):
        if each.role == "enqueue":
            enqueues[each.lane].append(each)
    has_runtime_calls = any(task.launch for task in tasks)
    for task in tasks:
        if (caller := task.caller) and not task.launch:
            own = enqueues[caller.lane]
            at = bisect.bisect_left(own, caller.start_ns, key=attrgetter("start_ns"))
            is_queued = at < len(own) and own[at].start_ns <= caller.end_ns
            task.launch = dequeues.get(own[at].number, caller) if is_queued else caller
        if task.launch and task.launch.kind == "range":
            task.launch.kind = "host"
    if not has_runtime_calls:
        for each in dequeues.values():
            each.kind = "host"
        for own in threads.values():
            for each in own:
                if each.kind == "range" and _MAY_BLOCK.search(each.name):
                    each.kind = "blocked"


def _walk_thread(
    slices: list[Slice], enqueues: dict[int, Slice], forward_lines: dict[int, SourceLine]
) -> list[Slice]:
    """Hand each slice's operator and line down to those inside it, and return the thread's calls.

    Where calls nest, the outermost stays a call, and the others become ranges.
    """
    calls: list[Slice] = []
    around: list[Slice] = []
    enqueue: Slice | None = None
    for each in slices:
        while around and around[-1].end_ns <= each.start_ns:
            around.pop()
        origin = around[-1] if around else None
        if each.role == "dequeue":
            origin = enqueue = enqueues.get(each.number)
        elif each.role == "operator":
            if "::" in each.name and not each.name.startswith("autograd::"):
                each.operator = each.name
            if each.number >= 0 and each.line:
                forward_lines.setdefault(each.number, each.line)
            elif each.number >= 0:  # A backward operator has the number of its forward one.
                each.line = forward_lines.get(each.number)
        if origin:
            each.operator = each.operator or origin.operator
            each.line = each.line or origin.line
        around.append(each)
        if each.kind == "range":
            continue
        if calls and each.start_ns < (outer := calls[-1]).end_ns:
            if each.kind == "blocked":
                outer.kind = "blocked"
            outer.after += each.after
            each.after = ()
            each.kind = "range"
            each.outer_call = outer
        else:
            if enqueue and enqueue.lane != each.lane:
                each.after += (enqueue.outer_call or enqueue,)
            enqueue = None
            calls.append(each)
    return calls
