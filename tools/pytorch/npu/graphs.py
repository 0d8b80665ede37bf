"""The captured graphs of `torch.npu`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ....device.errors import ArgumentError, CaptureError, Code, expect
from ....scheduler.api.functions import get_device
from ....scheduler.api.graph import Graph
from ..backend.state import current_state
from .streams import Stream


class NPUGraph:
    """`torch.npu.NPUGraph`: work that is captured once, and replayed on the current stream."""

    def __init__(self) -> None:
        self._graph: Graph | None = None
        self._capture: Any = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """Start to capture the current stream.

        `pool` has no effect, because each graph keeps the memory that its capture allocates.
        """
        capture = current_state().stream().capture(capture_error_mode)
        self._graph = capture.__enter__()
        self._capture = capture

    def capture_end(self) -> None:
        self._end(None, None, None)

    def _end(self, *raised: Any) -> None:
        """End the capture. `raised` describes an exception, as the arguments of `__exit__` do."""
        if self._capture is None:
            raise CaptureError("capture_end: this graph is not capturing", Code.NOT_CAPTURING)
        capture = self._capture
        self._capture = None
        capture.__exit__(*raised)

    def replay(self) -> None:
        if self._graph is None:
            raise ArgumentError("replay: this graph has captured nothing", Code.INVALID_HANDLE)
        current_state().stream(self._graph.device.index).replay(self._graph)

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> object:
        return self


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: object = None,
    stream: Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Capture a scope's work. As in torch, first wait for the device, and use a side stream."""
    expect(npu_graph, NPUGraph, "torch.npu.graph")
    state = current_state()
    get_device(state.thread.device).synchronize()
    if stream is None:
        if state.thread.device not in state.capture_streams:
            state.capture_streams[state.thread.device] = Stream()
        stream = state.capture_streams[state.thread.device]
    with stream:
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException as error:
            npu_graph._end(type(error), error, error.__traceback__)
            raise
        npu_graph.capture_end()
