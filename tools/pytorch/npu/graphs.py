"""The captured graphs of `torch.npu`, and the task groups that update them."""

import contextlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....device.errors import ArgumentError, CaptureError, Code, expect
from ....scheduler.api.graph import Graph, TaskGroup, captured_graph_of
from ..backend.allocator import PoolId, new_pool_id
from ..backend.generator import Draws
from ..backend.state import current_state
from ..backend.unmodelled import not_modelled
from ..backend.wording import chip_refuses
from . import devices, memory, streams
from .streams import Stream, native_of


class NPUGraph:
    """`torch.npu.NPUGraph`: work that is captured once, and replayed on the current stream."""

    def __init__(self) -> None:
        self._graph: Graph | None = None
        self._capture: contextlib.ExitStack | None = None
        self._draws = Draws()
        self._pool_id: PoolId = new_pool_id()
        self._holds = contextlib.ExitStack()
        """Closing this lets go of the graph's pool."""
        weakref.finalize(self, self._holds.close).atexit = False

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Start to capture the current stream. Graphs with the same `pool` share memory."""
        state = current_state()
        stream = state.stream()
        if self._graph:
            what = "torch_npu refuses to capture into a graph that holds a capture"
            chip_refuses(state.runtime, "capture_begin", what, "make a new graph, or call reset()")
            self.reset()
        with contextlib.ExitStack() as capture:
            self._graph = capture.enter_context(stream.capture(capture_error_mode))
            if pool is not None:
                self._pool_id = pool.id if isinstance(pool, memory.MemPool) else pool
            allocator = state.allocators[stream.device.index]
            allocator.graph_pools.add(self._pool_id)
            allocator.keep(self._pool_id)
            self._holds.callback(allocator.let_go, self._pool_id)
            recording = captured_graph_of(self._graph).capture
            state.captures[recording] = self._pool_id, self._draws
            capture.callback(state.captures.pop, recording)
            capture.enter_context(self._draws.capturing())
            self._capture = capture.pop_all()

    def capture_end(self) -> None:
        self._end(None, None, None)

    def _end(self, *raised: Any) -> None:
        """End the capture. `raised` describes an exception, as the arguments of `__exit__` do."""
        if (capture := self._capture) is None:
            raise CaptureError("capture_end: this graph is not capturing", Code.NOT_CAPTURING)
        self._capture = None
        capture.__exit__(*raised)

    def replay(self) -> None:
        state, captured = current_state(), self._captured("replay")
        with state.runtime.lock:
            state.stream(captured.device.index).replay(captured)
            self._draws.replayed()

    def reset(self) -> None:
        self._graph = None
        self._draws = Draws()
        self._holds.close()
        self._pool_id = new_pool_id()

    def pool(self) -> PoolId:
        return self._pool_id

    def register_generator_state(self, generator: Any) -> None:
        """A capture registers each generator that it uses, so this is never needed."""

    def update(self, cpu_update_input: Any) -> None:
        raise not_modelled("NPUGraph.update, which serves only the vendor's attention operators,")

    def debug_dump(self, debug_path: str) -> None:
        """Write the graph's nodes, in the JSON of `npuloop.Graph.to_json`."""
        Path(debug_path).write_text(self._captured("debug_dump").to_json(), "utf-8")

    def _captured(self, call: str) -> Graph:
        if self._graph is None:
            raise ArgumentError(f"{call}: this graph has captured nothing", Code.INVALID_HANDLE)
        return self._graph


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Any = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool | str = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Capture a scope's work. As in torch, first wait for the device, and use a side stream."""
    expect(npu_graph, NPUGraph, "torch.npu.graph")
    if isinstance(auto_dispatch_capture, str):  # This is the order of `torch.cuda.graph`.
        capture_error_mode = auto_dispatch_capture
    state = current_state()
    devices.synchronize()
    memory.empty_cache()
    if stream is None:
        key = graph, state.thread.device
        stream = state.objects[key] = state.objects.get(key) or Stream()
    with streams.stream(stream):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException as error:
            npu_graph._end(type(error), error, error.__traceback__)
            raise
        npu_graph.capture_end()


def graph_pool_handle() -> PoolId:
    return new_pool_id()


def is_current_stream_capturing() -> bool:
    return devices.is_initialized() and streams.current_stream().is_capturing()


def graph_task_group_begin(stream: Stream) -> None:
    _begin("group", stream, native_of(stream, "graph_task_group_begin").task_group())


def graph_task_group_end(stream: Stream) -> TaskGroup:
    return _end("group", stream)


def graph_task_update_begin(stream: Stream, handle: TaskGroup) -> None:
    _begin("update", stream, native_of(stream, "graph_task_update_begin").update(handle))


def graph_task_update_end(stream: Stream) -> None:
    _end("update", stream)


def _begin(what: str, stream: Stream, scope: contextlib.AbstractContextManager[Any]) -> None:
    current_state().objects[what, stream] = scope, scope.__enter__()


def _end(what: str, stream: Stream) -> Any:
    if (opened := current_state().objects.pop((what, stream), None)) is None:
        why = f"graph_task_{what}_end: expected graph_task_{what}_begin on this stream first"
        raise CaptureError(why, Code.TASK_GROUP)
    scope, value = opened
    scope.__exit__(None, None, None)
    return value
