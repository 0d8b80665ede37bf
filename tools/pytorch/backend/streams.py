"""torch_npu's pools of streams, and the ids by which torch names a stream."""

from enum import IntEnum

from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.api.stream import Stream
from ....scheduler.check.tenants import OrdersItsReuse
from ....scheduler.check.wording import FixWording
from .private import is_in_torch
from .state import State
from .wording import TORCH

_INDEX_BITS = 5


class Kind(IntEnum):
    """The high bits of a stream's id. Both priorities are the same to the chip."""

    SYNC_LAUNCH = 2
    NORMAL = 3
    HIGH_PRIORITY = 4
    EXTERNAL = 5


_POOL_SIZES = {Kind.NORMAL: 32, Kind.HIGH_PRIORITY: 32, Kind.SYNC_LAUNCH: 4}


def kind_of(stream_id: int) -> Kind | None:
    """The default stream has no kind."""
    return Kind(min(stream_id >> _INDEX_BITS, Kind.EXTERNAL)) if stream_id else None


def next_stream(state: State, device: int, kind: Kind, name: str = "") -> Stream:
    """Hand out the streams of a pool in turn. Findings call each by `name`, or by its variable."""
    count = state.streams_given[device, kind]
    state.streams_given[device, kind] += 1
    stream_id = (kind << _INDEX_BITS) + count % _POOL_SIZES.get(kind, count + 1)
    if (stream := state.streams.get((device, stream_id))) is None:
        state.add_stream(stream := get_device(device).stream(), stream_id)
    sites, worker = state.runtime.sites, worker_of(stream)
    worker.actor.slots[FixWording] = TORCH
    worker.slots.pop(OrdersItsReuse, None)
    site = sites.with_library(1)
    if not name and is_in_torch(line := sites.library_line(site), "distributed", "fsdp"):
        worker.slots[OrdersItsReuse] = OrdersItsReuse()
        name = line.variable.rpartition(".")[2].lstrip("_")
    if variable := name or sites.table[site].variable:
        worker.actor.variable = worker.actor.name = variable
        if worker.last is None:  # A lane that has tasks keeps its name.
            worker.rename(variable)
            stream.name = variable
    return stream


def stream_with_id(state: State, device: int, stream_id: int) -> Stream:
    if (stream := state.streams.get((device, stream_id))) is None:
        raise RuntimeError(
            f"expected the id of a stream that torch.npu has made, found {stream_id} on "
            f"device {device}"
        )
    return stream


def handle_of(state: State, stream: Stream) -> int:
    """Return what stands for the stream's `aclrtStream` pointer."""
    return worker_of(stream).number if state.stream_ids[stream] else 0


def stream_with_handle(state: State, device: int, handle: int) -> Stream:
    for stream in state.stream_ids:
        if stream.device.index == device and handle_of(state, stream) == handle:
            return stream
    raise RuntimeError(f"expected the handle of a stream of device {device}, found {handle:#x}")
