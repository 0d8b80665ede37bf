"""The calls of a stream that capture, update and replay graphs."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...device.errors import CaptureError, Code, expect, one_of
from ..core.worker import Worker
from ..graph.capture import Capture, CaptureMode, Recording, TaskGroup
from ..graph.graph import Graph, update_task
from ..host.runtime import Host, exclusive

if TYPE_CHECKING:
    from .device import Device


class GraphCalls:
    device: "Device"
    name: str
    _host: Host
    _worker: Worker

    def _check(self, call: str) -> None:
        raise NotImplementedError

    def _refuse_if_capturing(self, call: str, code: Code = Code.STREAM_CAPTURING) -> None:
        self._check(call)
        if recording := self._worker.recording:
            why = f"{call} cannot be used on {self.name!r} now: its tasks are being stored, not run"
            raise recording.error(why, code)

    @contextlib.contextmanager
    def capture(self, mode: str = "global") -> Iterator[Graph]:
        """Store this stream's tasks, and those of streams that wait for it, without running them.

        `mode` says whose blocking copies are refused meanwhile: everyone's ("global"), this
        thread's ("thread_local"), or no one's ("relaxed"). An exception abandons the capture.
        """
        host = self._host
        with host.lock:
            chosen = one_of(CaptureMode, mode, "stream.capture mode")
            self._refuse_if_capturing("stream.capture")
            host.call("stream.capture", host.chip.launch_call_ns)
            if self._worker is self.device.default_stream._worker:
                why = "the default stream cannot capture: make one with dev.stream()"
                raise Recording(host, self._worker, "capture").error(why, Code.NOT_SUPPORTED)
            capture = Capture(host, self._worker, chosen)
            graph = Graph(self.device, capture)
        try:
            yield graph
            capture.validate()
            graph._unusable = None
        finally:
            with host.lock:
                capture.close()
                capture.leases = []  # the graph's alone, since events refer to the capture

    @exclusive
    def replay(self, graph: Graph) -> None:
        """Queue all the graph's tasks with one host call. They read what memory holds then."""
        expect(graph, Graph, "stream.replay")
        graph._check("stream.replay")
        self._refuse_if_capturing("stream.replay", Code.GRAPH_CAPTURING)
        if graph.device is not self.device:
            why = f"the graph was captured on {graph.device!r}, not on this stream's device"
            raise graph._capture.error(why, Code.GRAPH_CONTEXT)
        self._host.call("stream.replay", self._host.chip.replay_call_ns)
        graph._replay(self._worker)

    @contextlib.contextmanager
    def task_group(self) -> Iterator[TaskGroup]:
        """In a capture, mark the kernels of the scope as ones that `update` can replace."""
        capture, site = self._worker.recording, self._host.sites.caller(1)
        if not isinstance(capture, Capture):
            raise CaptureError(
                f"stream.task_group: {self.name!r} is not capturing", Code.NOT_CAPTURING
            )
        if capture.group:
            raise capture.error("task groups cannot be nested", Code.TASK_GROUP)
        capture.group = TaskGroup(capture, site)
        try:
            yield capture.group
        finally:
            capture.group = None

    @contextlib.contextmanager
    def update(self, group: TaskGroup) -> Iterator[None]:
        """The kernels of the scope replace the group's, once this stream has reached that point."""
        host = self._host
        with host.lock:
            expect(group, TaskGroup, "stream.update")
            self._refuse_if_capturing("stream.update", Code.TASK_GROUP)
            host.call("stream.update", host.chip.launch_call_ns)
            update = Recording(host, self._worker, "update")
            if (busy := group._updated_at) is not None or group._capture.active:
                why = "stream.update: the group is still being captured or updated"
                raise update.error(why, Code.TASK_GROUP, group._site if busy is None else busy)
            group._updated_at, self._worker.recording = update.site, update
            host.captures.append(update)
        try:
            yield
        finally:
            group._updated_at = self._worker.recording = None
            host.captures.remove(update)
        with host.lock:
            host.site = update.site
            self._worker.submit(update_task(group, update))
