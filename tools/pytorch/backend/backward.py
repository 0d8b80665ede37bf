"""Runs each node of a backward pass on the streams of its forward, with the engine's own waits.

torch's engine does this for a device whose guard knows streams, and a Python guard does not. The
rules are the engine's:

- A node runs on the streams that were current when it was made.
- A gradient's consumer waits for its producer, and is recorded as a user of its memory.
- Gradients for one input are added up on the consumer's stream.
- At the end, the caller's stream waits for the streams of the leaves.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....scheduler.api.event import Event
from ....scheduler.api.stream import Stream
from ....scheduler.check.findings import allow
from . import private
from .memory import record_stream
from .state import CurrentStreams, State, SwitchLog, wait_for_stream

Node = Any
_Edge = tuple[Node, int]
"""A node, and the position of one of its inputs."""
_MADE_AT = "npuloop.made_at"
"""An `AccumulateGrad` node has no number. Its metadata gets that of the first node that used it."""


def note_accumulator(view: torch.Tensor) -> None:
    """A program has taken a view of a leaf, as data-parallel wrappers do to keep its node alive."""
    if node := view.grad_fn:
        _note_accumulators(node)


def _note_accumulators(node: Node) -> None:
    for child, _ in node.next_functions:
        if child is not None and private.node_number(child) is None:
            number = private.node_number(node) or 0
            child.metadata[_MADE_AT] = min(child.metadata.get(_MADE_AT, number), number)


def _edge_of(value: Any) -> _Edge:
    edge = torch.autograd.graph.get_gradient_edge(value) if torch.is_tensor(value) else value
    return edge.node, edge.output_nr


@contextlib.contextmanager
def on_forward_streams(
    state: State, outputs: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[Any]
) -> Iterator[None]:
    """Enclose a call of the engine. `inputs` are those of `torch.autograd.grad`, if any."""
    is_valid = all(not torch.is_tensor(each) or each.requires_grad for each in (*outputs, *inputs))
    if not (state.switch_logs and is_valid):
        yield
        return
    backward = _Backward(state, list(map(_edge_of, outputs)), [_edge_of(x)[0] for x in inputs])
    with backward.running(gradients):
        yield


class _Backward:
    def __init__(self, state: State, roots: list[_Edge], inputs: list[Node]) -> None:
        self._state = state
        self._roots = roots
        state.stream()  # In a nested pass, this catches up with the outer one.
        self._caller = state.thread.streams
        self._streams = self._find_streams()
        self._leaves = set(inputs) or {node for node in self._streams if not node.next_functions}
        self._node: Node = None
        """The node whose streams are current."""
        self._waits = defaultdict[Node, list[tuple[Stream, Event]]](list)
        """What each node's stream must wait for before the node runs."""
        self._filled: set[_Edge] = set()
        self._sums: deque[tuple[int, Node]] = deque()
        """The address and the consumer of each gradient that the engine is about to add up."""
        self._leaf_streams: dict[Stream, None] = {}

    @contextlib.contextmanager
    def running(self, gradients: Sequence[Any]) -> Iterator[None]:
        thread = self._state.thread
        with contextlib.ExitStack() as scope:
            scope.callback(setattr, thread, "follow_backward", thread.follow_backward)
            scope.callback(setattr, thread, "stream_for_sum", thread.stream_for_sum)
            thread.follow_backward = thread.stream_for_sum = None
            if all(streams == self._caller for streams in self._streams.values()):
                yield
                return
            scope.callback(self._state.set_streams, self._caller)
            for node in self._streams:
                scope.callback(node.register_prehook(lambda _: self._follow()).remove)
                if edges := node.next_functions:
                    scope.callback(node.register_hook(functools.partial(self._ended, edges)).remove)
            self._pass_on(self._caller, self._roots, gradients)
            self._node = outer = private.running_node()
            thread.follow_backward = functools.partial(self._follow, outer)
            thread.stream_for_sum = self._stream_for_sum
            yield
            self._finish()

    def _find_streams(self) -> dict[Node, CurrentStreams]:
        nodes = dict.fromkeys(node for node, _ in self._roots)
        unvisited = list(nodes)
        while unvisited:
            _note_accumulators(node := unvisited.pop())
            for child, _ in node.next_functions:
                if child is not None and child not in nodes:
                    nodes[child] = None
                    unvisited.append(child)
        return {node: self._streams_of(node) for node in nodes}

    def _streams_of(self, node: Node) -> CurrentStreams:
        """Each thread numbers its own nodes. One that this thread cannot have made is another's."""
        number = private.node_number(node)
        if number is None and (number := node.metadata.get(_MADE_AT)) is None:
            return self._caller
        log: SwitchLog = self._state.thread.switches
        if number >= private.next_node_number():
            log = next((each for each in self._state.switch_logs[::-1] if each is not log), log)
        return log.at(number)

    def _follow(self, outer: Node = None) -> None:
        """Catch up with the engine, which may have begun a node, or run out of nodes."""
        node = private.running_node()
        if node is self._node:
            return
        if node is outer or node is None:  # The engine runs its final callbacks.
            self._finish()
        elif node in self._streams:
            self._node = node
            self._sums.clear()
            self._state.set_streams(self._streams[node])
            self._wait_before(node)

    def _ended(self, edges: Sequence[_Edge], gradients: Sequence[Any], _: object) -> None:
        self._follow()
        self._pass_on(self._streams[self._node], edges, gradients)

    def _pass_on(
        self, producer: CurrentStreams, edges: Sequence[_Edge], gradients: Sequence[Any]
    ) -> None:
        stream_among = self._state.stream_among
        for edge, gradient in zip(edges, gradients, strict=False):
            consumer = edge[0]
            if consumer is None or gradient is None or not private.is_plain_npu_tensor(gradient):
                continue
            device = gradient.device.index
            source, target = (stream_among(s, device) for s in (producer, self._streams[consumer]))
            if source is not target:
                record_stream(gradient, target)
                self._waits[consumer].append((target, source.record()))
            if edge in self._filled:
                self._sums.append((gradient.data_ptr(), consumer))
            self._filled.add(edge)
            if consumer in self._leaves:
                self._leaf_streams[target] = None

    def _stream_for_sum(self, addend: torch.Tensor) -> Stream | None:
        for at, (address, consumer) in enumerate(self._sums):
            if address == addend.data_ptr():
                del self._sums[at]
                self._wait_before(consumer)
                return self._state.stream_among(self._streams[consumer], addend.device.index)
        return None

    def _wait_before(self, node: Node) -> None:
        for stream, event in self._waits.pop(node, ()):
            _quietly(stream.wait, event)

    def _finish(self) -> None:
        thread = self._state.thread
        thread.follow_backward = thread.stream_for_sum = None
        self._state.set_streams(self._caller)
        for node in [each for each in self._waits if each in self._leaves]:
            self._wait_before(node)
        for stream in self._leaf_streams:
            if (
                caller := self._state.stream_among(self._caller, stream.device.index)
            ) is not stream:
                _quietly(wait_for_stream, caller, stream)
        self._leaf_streams.clear()


def _quietly(wait: Callable[..., None], *args: Any) -> None:
    """The program cannot change the engine's waits, so it gets no advice on them."""
    with allow("broad-wait"):
        wait(*args)
