"""`leak` advice: what a program still holds when it ends."""

import gc
import types

from ...device.memory import Buffer
from ...device.units import show_bytes
from ..host.runtime import Runtime
from ..memory.lease import Lease
from .findings import Findings


class LiveDataBuffers(dict[int, int]):
    """Maps the number of each `DataBuffer` that has not been destroyed to its site."""


def report_leaked_tensors(runtime: Runtime, result: object, since_call_id: int = 0) -> None:
    """Report each tensor that is still held, other than through the program's `result`."""
    if not (findings := runtime.slots.get(Findings)):
        return

    def held() -> list[Buffer]:
        runtime.heap.process_dropped()
        buffers = runtime.heap.held_buffers()
        return [each for each in buffers if each.made_by > since_call_id and not each.may_leak]

    if not held():
        return
    returned = _reachable_buffers(result)
    if returned.issuperset(held()):
        return
    runtime.heap.collect_cycles()  # A collection is slow, so it comes after the checks above.
    for buffer in held():
        if buffer not in returned:
            where = "pinned" if buffer.device is None else f"device {buffer.device}"
            findings.add(
                "leak",
                f"{buffer.name} ({show_bytes(buffer.nbytes)}, {where}) is still held at exit",
                [("made", "alloc", runtime.sites.table[buffer.site])],
                "drop the reference that outlives the program, or call free() on every path",
            )


def report_leaked_data_buffers(runtime: Runtime) -> None:
    if findings := runtime.slots.get(Findings):
        for site in runtime.slots[LiveDataBuffers].values():
            parties = [("made", "create", runtime.sites.table[site])]
            findings.add("leak", "a DataBuffer was never destroyed", parties, "call destroy()")


def _reachable_buffers(result: object) -> set[Buffer]:
    buffers: set[Buffer] = set()
    seen: set[int] = set()
    frontier = [result]
    while frontier:
        each = frontier.pop()
        # Objects of these types lead to nearly everything.
        if id(each) in seen or isinstance(
            each, type | types.ModuleType | types.FunctionType | Runtime
        ):
            continue
        seen.add(id(each))
        if isinstance(each, Lease):
            buffers.add(each.buffer)
        else:
            frontier += gc.get_referents(each)
    return buffers
