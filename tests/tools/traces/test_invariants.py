"""What holds for every profile: for random ones, and for the real captures in NPULOOP_CAPTURES."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuloop as npu

from .test_imports import meta, slice_

CAPTURES = os.environ.get("NPULOOP_CAPTURES")


def check(trace):
    explanation, summary = trace.explain(), trace.summary()
    whole_ns = trace.duration_ns
    path = explanation.critical_path
    edges = [trace.start_ns, *(ns for s in path for ns in (s.start_ns, s.end_ns))]
    edges.append(trace.start_ns + whole_ns)
    assert edges[::2] == edges[1::2], "the path covers the trace, once"
    assert not any("PROFILING_" in each.name for each in (*path, *summary.tasks))
    kinds = Counter(share.name for share in explanation.shares if share.kind == "collective")
    assert set(kinds.values()) <= {1}, "collectives of one kind share a row"
    idle = Counter()
    for each in explanation.idle:
        idle[each.device, each.stream] += each.ns
    for use in summary.streams:
        assert idle[use.device, use.name] <= whole_ns
        assert 0 <= use.waiting_ns <= use.idle_ns <= whole_ns
    for use in summary.collectives:
        assert min(use.waiting_ns, use.transfer_ns) >= 0
    assert all(0 < each.waited_for_ns <= whole_ns for each in explanation.stragglers)
    assert all(0 < change.gain_ns <= whole_ns for change in explanation.changes)
    assert list(trace.what_if().spans) == list(trace.spans), "no change gives the same trace"
    if any(span.duration_ns for span in trace.select(kind="kernel")):
        ends = [last_end(trace.what_if({"kernel": factor})) for factor in (0.5, 1, 2)]
        assert ends == sorted(ends), "faster kernels never end later"
    if any(span.queued_ns is not None for span in trace.select(kind="kernel")):
        ends = [last_end(trace.what_if(host_scale=factor)) for factor in (0.01, 0.5, 1)]
        assert ends == sorted(ends), "a faster host never ends later"


def last_end(trace):
    tasks = (span for span in trace.spans if span.kind in ("kernel", "collective"))
    return max((span.end_ns for span in tasks), default=0)


TASKS = "MatMul", "Add", "EVENT_WAIT", "EVENT_RECORD", "MEMCPY_ASYNC", "SDMA", "Notify Wait"
CALLS = "AscendCL@aclnnAdd", "Node@launch", "AscendCL@aclrtSynchronizeStream"
COLLECTIVES = [f"hcom_allReduce__{group}_{number}_1" for group in (1, 2) for number in (0, 1)]


def slices(names, pid, most):
    times = st.integers(0, 40).map(lambda n: n * 25), st.sampled_from([0, 1, 25, 50, 300])
    connection = st.integers(-1, 5)
    one = st.builds(
        slice_, st.sampled_from(names), st.just(pid), st.integers(1, 3), *times,
        connection_id=connection,
    )  # fmt: skip
    return st.lists(one, max_size=most)


RANK = st.tuples(slices(TASKS, 1, 12), slices(CALLS, 2, 8), slices(COLLECTIVES, 3, 4))


@settings(deadline=None)
@given(ranks=st.lists(RANK, min_size=1, max_size=3))
def test_any_profile(tmp_path_factory, ranks):
    """The times are arbitrary, so they contradict each other as badly as wrong clocks can."""
    folder = tmp_path_factory.mktemp("profile")
    for rank, parts in enumerate(ranks):
        events = [event for part in parts for event in part]
        events += slice_("Mul", 1, 1, 500, 10), slice_("PROFILING_ENABLE", 1, 0, -5000, 1)
        for pid, name in enumerate(("Ascend Hardware", "CANN", "HCCL"), 1):
            events.append(meta("process_name", pid, name))
        (folder / f"rank{rank}_ascend_pt").mkdir()
        (folder / f"rank{rank}_ascend_pt" / "trace_view.json").write_text(json.dumps(events))
    check(npu.Trace.load(folder))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path(CAPTURES).iterdir()) if CAPTURES else [], ids=str)
def test_a_real_capture(path):
    trace = npu.Trace.load(path)
    check(trace)
    if reported := trace.summary().reported_ns:
        assert trace.summary().computing_ns == pytest.approx(reported["Computing"], abs=1000)
