"""`make_graphed_callables`: one graph for a callable's forward pass, and one for its backward."""

from collections.abc import Callable
from typing import Any

import torch

from ..backend.private import pytree
from . import devices, graphs, streams


class _Graphed:
    """The two graphs of a callable, and the tensors at whose addresses they work."""

    def __init__(self, function: Callable[..., Any], sample: tuple[Any, ...]) -> None:
        self._function = function
        self._sample = sample
        self._arguments = pytree.tree_leaves(sample)
        if not all(map(torch.is_tensor, self._arguments)):
            raise TypeError("make_graphed_callables: expected only tensors in sample_args")
        is_module = isinstance(function, torch.nn.Module)
        self._parameters = list(function.parameters()) if is_module else []  # type: ignore[attr-defined]
        self._forward, self._backward = graphs.NPUGraph(), graphs.NPUGraph()

    def warm_up(self, allows_unused: bool) -> None:
        outputs = pytree.tree_leaves(self._function(*self._sample))
        self._differentiate(outputs, _blank_gradients(outputs), allows_unused)

    def capture_forward(self, pool: Any) -> None:
        with graphs.graph(self._forward, pool):
            self._outputs, self._structure = pytree.tree_flatten(self._function(*self._sample))

    def capture_backward(self, pool: Any, allows_unused: bool) -> None:
        self._incoming = _blank_gradients(self._outputs)
        with graphs.graph(self._backward, pool):
            self._outgoing = self._differentiate(self._outputs, self._incoming, allows_unused)

    def __call__(self, *args: Any) -> Any:
        outputs = _Replay.apply(self, *pytree.tree_leaves(args), *self._parameters)
        return pytree.tree_unflatten(outputs, self._structure)

    def replay_forward(self, inputs: Any) -> tuple[Any, ...]:
        return _replay(self._forward, inputs, self._arguments, self._outputs)

    def replay_backward(self, gradients: Any) -> tuple[Any, ...]:
        return _replay(self._backward, gradients, self._incoming, self._outgoing)

    def _differentiate(self, outputs: list[Any], seeds: list[Any], allows_unused: bool) -> Any:
        """Return a gradient or None for each argument and parameter."""
        inputs = self._arguments + self._parameters
        if not (roots := [each for each in outputs if each.requires_grad]):
            return [None] * len(inputs)
        wanted = [each for each in inputs if each.requires_grad]
        given = [each for each in seeds if each is not None]
        found = iter(torch.autograd.grad(roots, wanted, given, allow_unused=allows_unused))
        return [next(found) if each.requires_grad else None for each in inputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphed: _Graphed, *inputs: Any) -> Any:
        context.graphed = graphed
        return graphed.replay_forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *context.graphed.replay_backward(gradients)


def _blank_gradients(outputs: list[Any]) -> list[Any]:
    return [torch.zeros_like(each) if each.requires_grad else None for each in outputs]


def _replay(graph: graphs.NPUGraph, given: Any, inputs: Any, outputs: Any) -> tuple[Any, ...]:
    for source, target in zip(given, inputs, strict=False):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.detach().copy_(source)
    graph.replay()
    return tuple(None if each is None else each.detach() for each in outputs)


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
) -> Any:
    """The callables share one pool, so they must later run in the order in which they are given."""
    if not isinstance(callables, tuple):
        options = num_warmup_iters, allow_unused_input, pool
        return make_graphed_callables((callables,), (sample_args,), *options)[0]
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables: expected autocast with cache_enabled=False")
    graphed = [_Graphed(*pair) for pair in zip(callables, sample_args, strict=True)]
    devices.synchronize()
    with streams.Stream():
        for each in graphed:
            for _ in range(num_warmup_iters):
                each.warm_up(allow_unused_input)
    pool = graphs.graph_pool_handle() if pool is None else pool
    for each in graphed:
        each.capture_forward(pool)
    for each in reversed(graphed):
        each.capture_backward(pool, allow_unused_input)
    return tuple(map(_in_place_of, callables, graphed))


def _in_place_of(original: Any, graphed: _Graphed) -> Any:
    """A module replays its graphs only in the mode, training or not, of their capture."""
    if not isinstance(original, torch.nn.Module):
        return graphed
    eager, was_training = original.forward, original.training
    original.forward = lambda *args: (graphed if original.training == was_training else eager)(
        *args
    )
    return original
