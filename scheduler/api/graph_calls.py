"""The methods of a stream that capture, update and replay graphs."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...device.errors import CaptureError, Code, expect, one_of
from ..check.wording import wording_of
from ..core.worker import Worker
from ..graph.capture import Capture, CaptureMode, Recording
from ..graph.nodes import NodeGroup
from ..graph.replay import CapturedGraph
from ..graph.update import update_task
from .graph import Graph, TaskGroup, captured_graph_of, parts_of
from .handles import Handle, exclusive
from .launch import expect_running, launch

if TYPE_CHECKING:
    from .device import Device


class GraphCalls(Handle):
    """A base class of `Stream`."""

    device: "Device"
    name: str
    _worker: Worker

    @contextlib.contextmanager
    def capture(self, mode: str = "global") -> Iterator[Graph]:
        """Store the tasks that this stream gets in a `with` scope, instead of running them.

        A stream that waits for this one joins the capture, and must be waited for before the scope
        ends. An exception in the scope abandons the capture.

        Args:
            mode: Whose blocking copies the capture refuses: every thread's ("global"), this
                thread's ("thread_local"), or none ("relaxed").

        Yields:
            The graph, which can be replayed once the scope has ended.

        Raises:
            CaptureError: This is the default stream, it is capturing already, or a stream that
                joined the capture was not waited for.
        """
        runtime = self._runtime
        with runtime.lock:
            chosen_mode = one_of(CaptureMode, mode, "stream.capture mode")
            expect_running(self._worker, "stream.capture")
            call = runtime.call("stream.capture", runtime.chip.launch_call_ns)
            capture = Capture(self._worker, call, chosen_mode)
            if self is self.device.default_stream:
                new_stream = wording_of(self._worker.actor).new_stream
                why = f"the default stream cannot capture: make one with {new_stream}"
                raise capture.error(why, Code.NOT_SUPPORTED)
            capture.open()
            captured = CapturedGraph(runtime, capture)
        try:
            yield Graph(self.device, captured)
            captured.complete()
        finally:
            with runtime.lock:
                capture.close()

    @exclusive
    def replay(self, graph: Graph) -> None:
        """Queue all the graph's tasks with one host call. They read what memory holds as they run.

        Args:
            graph: A graph that was captured on this stream's device.

        Raises:
            CaptureError: The graph or this stream is capturing, or the graph is another device's.
            ArgumentError: The graph has been destroyed, or its capture failed.
        """
        expect(graph, Graph, "stream.replay")
        captured = captured_graph_of(graph)
        captured.expect_usable("stream.replay")
        expect_running(self._worker, "stream.replay", Code.GRAPH_CAPTURING)
        if graph.device is not self.device:
            why = f"the graph was captured on {graph.device!r}, not on this stream's device"
            raise captured.capture.error(why, Code.GRAPH_CONTEXT)
        call = self._runtime.call("stream.replay", self._runtime.chip.replay_call_ns)
        captured.replay(self._worker, call)

    @contextlib.contextmanager
    def task_group(self) -> Iterator[TaskGroup]:
        """In a capture, mark the tasks of a `with` scope as ones that `update` can replace.

        Yields:
            The group, to pass to `update`.

        Raises:
            CaptureError: This stream is not capturing, a group is open already, or the scope
                launches something other than an operator or an opaque task.
        """
        capture = self._worker.slots.get(Recording)
        site = self._runtime.sites.caller(1)
        if not isinstance(capture, Capture):
            raise CaptureError(
                f"stream.task_group: {self.name!r} is not capturing", Code.NOT_CAPTURING
            )
        if capture.open_group:
            raise capture.error("task groups cannot be nested", Code.TASK_GROUP)
        capture.open_group = nodes = NodeGroup(site)
        capture.groups.append(nodes)
        try:
            yield TaskGroup(capture, nodes)
        finally:
            capture.open_group = None

    @contextlib.contextmanager
    def update(self, group: TaskGroup) -> Iterator[None]:
        """Replace the tasks of a group with those that this stream gets in a `with` scope.

        The change takes effect when this stream reaches it, even in a replay that is queued.

        Args:
            group: A group from `task_group`, whose capture has ended.

        Raises:
            CaptureError: The scope launches another number or kind of tasks than the group has,
                or the group is being captured or updated.
        """
        runtime = self._runtime
        with runtime.lock:
            expect(group, TaskGroup, "stream.update")
            capture, nodes = parts_of(group)
            expect_running(self._worker, "stream.update", Code.TASK_GROUP)
            call = runtime.call("stream.update", runtime.chip.launch_call_ns)
            update = Recording(self._worker, call, "update")
            if nodes.updating_at is not None or capture.active:
                why = "stream.update: the group is still being captured or updated"
                site = nodes.site if nodes.updating_at is None else nodes.updating_at
                raise update.error(why, Code.TASK_GROUP, site)
            nodes.updating_at = call.site
            update.open()
        try:
            yield
        finally:
            nodes.updating_at = None
            update.close()
        with runtime.lock:
            # The update is queued only now, so in the trace it follows the scope's last call.
            last_call = replace(call, id=runtime.last_call_id)
            launch(runtime, last_call, self._worker, update_task(nodes, update))
