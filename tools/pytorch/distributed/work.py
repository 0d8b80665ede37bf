"""`Work` and its future. A wait for either holds the current stream, and not the host."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....scheduler.api.event import Event, state_of
from ....scheduler.api.handles import worker_of
from ....scheduler.api.stream import Stream
from ....scheduler.check.findings import allow
from ....scheduler.memory.block import Block
from ..backend import private, private_c10d
from ..backend.memory import record_stream, view_of
from ..backend.state import current_state
from ..backend.streams import Kind, next_stream
from ..npu import streams


def join_current_stream(event: Event) -> Stream:
    """The program cannot make the waits of a collective any narrower, so they get no advice."""
    stream = current_state().stream(event.device.index)
    with allow("broad-wait"):
        stream.wait(event)
    return stream


class _HeldWorks(list[Any]):
    """The works that torch's C++ code may still call."""


def keep_for_torch(work: Any) -> Any:
    held = current_state().objects.setdefault(_HeldWorks, _HeldWorks())
    held[:] = [*filter(private_c10d.is_held_by_torch, held), work]
    return work


class Work(private_c10d.Work):
    """The collectives of one call, or of one coalescing scope."""

    def __init__(self) -> None:
        super().__init__()
        self._end: Event | None = None
        self._is_barrier = False
        self._outputs: list[weakref.ref[torch.Tensor]] = []
        self._kept: Sequence[torch.Tensor] = ()
        """The outputs live until the first wait, since a future may need them."""
        self._recorded: list[tuple[Block, Stream]] = []

    def uses(self, tensor: torch.Tensor, stream: Stream) -> None:
        """If the program drops the tensor before it waits, the memory is not reused too soon."""
        record_stream(tensor, stream)
        if block := view_of(tensor).buffer.slots.get(Block):
            self._recorded.append((block, stream))

    def launched(
        self, end: Event | None, outputs: Sequence[torch.Tensor], is_barrier: bool
    ) -> None:
        self._end = end
        self._kept = outputs
        self._outputs = [weakref.ref(tensor) for tensor in outputs]
        self._is_barrier = is_barrier

    def wait(self, timeout: object = None) -> bool:
        if end := self._end:
            join_current_stream(end)
            with allow("lost-overlap"):
                if self._is_barrier:
                    end.device.synchronize()
                elif _is_set("TORCH_HCCL_BLOCKING_WAIT") and not state_of(end).capture:
                    end.synchronize()
            if os.environ.get("MULTI_STREAM_MEMORY_REUSE") != "0":
                for block, stream in self._recorded:
                    block.recorded_streams.pop(worker_of(stream), None)
            self._recorded = []
            self._kept = ()
        return True

    synchronize = block_current_stream = wait

    def is_completed(self) -> bool:
        return self._end is None or self._end.query()

    def is_success(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return [tensor for each in self._outputs if (tensor := each()) is not None]

    def get_future(self) -> "Future":
        future = Future(self.result(), self._end)
        self._kept = ()
        return future


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


class Future(torch.futures.Future):
    """It is complete from the start, and knows the event after which its value is ready."""

    def __init__(self, value: Any, ready: Event | None) -> None:
        super().__init__()
        self.set_result(value)
        self._ready = ready
        # DDP waits in C++, where that does nothing to a stream. It does so as the backward pass
        # ends, or at once if the pass is in its final callbacks already.
        if ready and private.running_node():
            private_c10d.after_backward(lambda: join_current_stream(ready))
        elif ready and private_c10d.is_in_backward():
            join_current_stream(ready)

    def wait(self) -> Any:
        if self._ready:
            stream = join_current_stream(self._ready)
            for tensor in _npu_tensors(self.value()):
                record_stream(tensor, stream)
        return self.value()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        """As in torch, the callback runs at once, on a stream of the pool that waits for this."""
        if not self._ready:
            return Future(callback(self), None)
        stream = next_stream(current_state(), self._ready.device.index, Kind.NORMAL, "future")
        with streams.stream(streams.Stream.wrap(stream)):
            self.wait()
            value = callback(self)
        return Future(value, stream.record())

    def add_done_callback(self, callback: Callable[["Future"], object]) -> None:
        self.then(callback)


def _npu_tensors(value: Any) -> Iterator[torch.Tensor]:
    for leaf in private.pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor) and private.is_plain_npu_tensor(leaf):
            yield leaf


def wait_all(futures: Sequence[torch.futures.Future]) -> list[Any]:
    """torch's own function would wait in C++."""
    return [future.wait() for future in futures]
