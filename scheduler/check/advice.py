"""Advice on host calls that lose overlap, and on what a program leaves behind."""

import gc
import types
from typing import TYPE_CHECKING

from ...device.memory import Buffer
from ...device.units import show_bytes, show_time
from ..core.vector_clock import Actor
from ..memory.heap import Lease
from .findings import Party, allowed
from .waits import WORTH_SAYING_NS

if TYPE_CHECKING:
    from ..host.runtime import Host

# With no other task to delay, a stall has to be this long before it is worth a word.
_LONE_STALL_NS = 1_000_000
_INSTEAD = {
    "synchronize": "await it instead of calling synchronize()",
    "numpy": "use await stream.download(t)",
    "destroy": "await the stream first",
    "a full queue": "await an event now and then, so that the host does not run so far ahead",
}
_IN_TORCH = "await the stream first, or copy with non_blocking=True and pinned memory"
_PIN = "copy from or into npu.pinned memory, and await the stream"


def _advise(host: "Host", kind: str, headline: str, party: Party, fix: str) -> None:
    if host.checker and kind not in allowed.get():
        host.checker.findings.add(kind, headline, [party], fix)


def blocked(host: "Host", call: str, site: int, start_ns: int) -> None:
    stall = host.clock.now - start_ns
    # Under a perturbed seed the stall is an invented one.
    if stall < WORTH_SAYING_NS or host.chance or not (host.loop or host.foreign):
        return
    if not host.checker or not host.at_home:
        return
    victim, delay = host.loop.most_delayed(start_ns) if host.loop else ("", 0)
    if delay < WORTH_SAYING_NS and (stall < _LONE_STALL_NS or not call.endswith("synchronize")):
        return
    headline = f"{call} blocked the event loop for {show_time(stall)}"
    if delay >= WORTH_SAYING_NS:
        headline += f", and delayed {victim!r} by {show_time(delay)}"
    fix = _INSTEAD.get(call.rpartition(".")[2], _IN_TORCH if call.startswith("aten::") else _PIN)
    _advise(host, "blocking-call", headline, ("call", call, host.sites.table[site]), fix)


def pageable_copy(host: "Host", stream: Actor, nbytes: int, start_ns: int) -> None:
    memory, fix = "a plain ndarray", "use a tensor from npu.pinned, or await stream.download(t)"
    if stream.in_torch:
        memory, fix = "pageable memory", "non_blocking=True needs a tensor from pin_memory()"
    _advise(
        host,
        "pageable-copy",
        f"a copy of {show_bytes(nbytes)} with {memory} blocked the host for "
        f"{show_time(host.clock.now - start_ns)}, until {stream.name!r} had drained",
        ("copy", "memcpy", host.sites.table[host.site]),
        fix,
    )


def shared_stream_scope(host: "Host", call: str, scope: int) -> None:
    sites = host.sites.table
    if host.checker and "stream-scope" not in allowed.get():
        host.checker.findings.add(
            "stream-scope",
            "a task awaits inside a stream scope, so another task's work goes to that stream: "
            "the current stream belongs to the thread",
            [("scope", "torch.npu.stream", sites[scope]), ("launch", call, sites[host.site])],
            f"leave the scope at {sites[scope].brief} before each await",
        )


def unrecorded_wait(host: "Host", call: str) -> None:
    site = host.sites.table[host.site]
    _advise(
        host,
        "unrecorded-wait",
        "this event has never been recorded, so the wait holds nothing",
        ("wait", call, site),
        f"record the event before {site.brief}: a later record does not reach an earlier wait",
    )


def leaks(host: "Host", result: object, since: int = 0) -> None:
    """Tensors made after the call `since` that are still held, other than through `result`."""
    if not host.checker:
        return

    def held() -> list[Buffer]:
        host.heap.read_notes()
        return [b for b in host.heap.held() if b.made_by > since and not b.may_leak]

    if not held() or not set(held()) - (returned := _reachable(result)):
        return
    host.heap.collect()
    for buffer in held():
        if buffer not in returned:
            where = "pinned" if buffer.device is None else f"device {buffer.device}"
            host.checker.findings.add(
                "leak",
                f"{buffer.name} ({show_bytes(buffer.nbytes)}, {where}) is still held at exit",
                [("made", "alloc", host.sites.table[buffer.site])],
                "drop the reference that outlives the program, or call free() on every path",
            )


def data_buffer_leaks(host: "Host") -> None:
    while host.checker and host.data_buffers:
        site = host.sites.table[host.data_buffers.pop(next(iter(host.data_buffers)))]
        host.checker.findings.add(
            "leak", "a DataBuffer was never destroyed", [("made", "create", site)], "call destroy()"
        )


def _reachable(result: object) -> set[Buffer]:
    buffers, seen, frontier = set(), set(), [result]
    while frontier:
        each = frontier.pop()
        if id(each) in seen or isinstance(each, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, Lease):
            buffers.add(each.buffer)
        elif type(each).__name__ != "Host":  # which leads to everything
            frontier += gc.get_referents(each)
    return buffers
