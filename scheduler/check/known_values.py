"""Runs with `values=False`: what is small is still computed, and all else is marked as unknown."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.footprint import Footprint
from ...device.known import (
    MAX_BUFFER_BYTES,
    is_known,
    is_known_at,
    is_small,
    known_elements,
    mark,
    mark_known_at,
)
from ...device.memory import Buffer, Partial, View
from ..core.observers import Observer
from ..core.task import Body, Computation, Task
from ..host.runtime import Runtime
from .advice import advise
from .checker import Checker


class KnownValues(Observer):
    """Decides whether the body of each task runs."""

    def task_ended(self, task: Task, ready_ns: int, predecessors: Sequence[Task]) -> None:
        body = task.body
        if isinstance(body, Computation):
            has_known_input = not task.reads
            for view in task.reads:  # This loop makes no call, since nearly every task ends in it.
                if view.buffer.known is not False or 0 in view.layout.shape:
                    has_known_input = True
            if has_known_input and not task.error and _can_be_computed(task, body):
                task.body = _Tracked(body)
                return
            body.skip()
            task.body = None
        for view in task.writes:
            if view.buffer.known is not False and not (body and body.marks_known):
                forget((view,))


def _can_be_computed(task: Task, body: Computation) -> bool:
    reads = task.reads
    if not all(map(is_small, task.writes + reads)):
        return False
    traced = body.traced_inputs(task)
    return all(is_known(view) for view in reads if not any(view is each for each in traced))


class _Tracked(Body):
    def __init__(self, body: Computation) -> None:
        self._body = body

    def compute(self, task: Task) -> None:
        try:
            if all(map(is_known, task.reads)) and not any(map(_keeps_unknown, task.writes)):
                self._body.compute(task)
                for view in task.writes:
                    mark(view, True)
            elif self._body.traced_inputs(task):
                _trace(task.reads, task.writes, lambda: self._body.compute(task))
            else:
                self._body.skip()
                forget(task.writes)
        except NotImplementedError:  # A run with no values needs no kernel for the CPU.
            forget(task.writes)


def _keeps_unknown(written: View) -> bool:
    return isinstance(written, Partial) and not is_known(written)


def _trace(reads: Sequence[View], writes: Sequence[View], compute: Callable[[], None]) -> None:
    """Compute twice, with opposite values in the unknown elements. What stays the same is known."""
    before = [view.array().copy() for view in writes]
    results = []
    for is_high in (True, False):
        for view, old in zip(writes, before, strict=True):
            view.array()[...] = old
        for view in (*reads, *writes):
            _fill_unknown(view, is_high)
        compute()
        results.append([_element_bytes(view) for view in writes])
    for view, high, low in zip(writes, *results, strict=True):
        is_same = (high == low).all(-1)
        mark(view, True if is_same.all() else is_same)
        _clear_if_pinned(view)


def _element_bytes(view: View) -> Array:
    return view.array().copy()[..., None].view(np.uint8)


def _fill_unknown(view: View, is_high: bool) -> None:
    """A high value survives any cast, and in an integer it has every bit set."""
    if not is_known(view):
        array = view.array()
        value = np.array(-is_high if array.dtype.kind in "iu" else is_high).astype(array.dtype)
        np.copyto(array, value, where=~known_elements(view))


def _clear_if_pinned(view: View) -> None:
    """The host can read pinned memory unseen, and must find zeros where it is unknown."""
    buffer = view.buffer
    is_live = buffer.device is None and buffer.address and buffer.storage
    if is_live and buffer.stored_bytes <= MAX_BUFFER_BYTES and view.array().flags.writeable:
        _fill_unknown(view, is_high=False)


def forget(views: Iterable[View]) -> None:
    """Something that was not computed has been written to these views."""
    for view in views:
        if view.buffer.known is not False:
            mark(view, False)
            _clear_if_pinned(view)


def are_known(views: Sequence[View]) -> bool:
    return all(is_small(view) and is_known(view) for view in views)


def values_or_zeros(view: View) -> Array:
    """Return the elements, with zeros where they are unknown. Do not write to the result."""
    zero = np.zeros((), view.dtype.stored)
    if view.buffer.known is False or not is_small(view):
        return np.broadcast_to(zero, view.layout.shape)
    return np.where(known_elements(view), view.array(), zero)


def advise_on_unknown(runtime: Runtime, buffer: Buffer, reader: str, site: int) -> None:
    advise(
        runtime,
        "unknown-value",
        f"{buffer.name} was never computed in this run with no values, so it reads as zeros",
        [("read", reader, runtime.sites.table[site])],
        'run with values if the program depends on it, or else use npu.allow("unknown-value")',
    )


def task_read_for_host(runtime: Runtime, task: Task, views: Iterable[View]) -> None:
    """A task hands the values of `views` to the host."""
    for view in views:
        if view.layout.size and not are_known([view]):
            _host_read_unknown(runtime, view.dtype)
            if "unknown-value" not in task.allowed:
                advise_on_unknown(runtime, view.buffer, task.name, task.site)


def _host_read_unknown(runtime: Runtime, dtype: DataType) -> None:
    """Zeros in place of counts or flags can make the program skip the writes that it would make."""
    if "float" not in str(dtype) and (checker := runtime.slots.get(Checker)):
        checker.finds_unwritten = False


def host_accessed(
    runtime: Runtime, buffer: Buffer, footprints: Iterable[Footprint], writes: bool, name: str
) -> None:
    """Host code reads or writes pinned memory. The caller holds the lock."""
    checker = runtime.slots.get(Checker)
    for footprint in footprints:
        if checker:
            checker.check_host_access(buffer, footprint, writes, name)
        if runtime.values or buffer.known is True:
            continue
        if writes and buffer.storage and buffer.storage.bytes.flags.writeable:
            mark_known_at(buffer, footprint)
        elif not writes and not is_known_at(buffer, footprint):
            _host_read_unknown(runtime, buffer.dtype)
            advise_on_unknown(runtime, buffer, name, runtime.sites.caller(2))
