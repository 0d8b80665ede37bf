"""The backward pass of a fused operator. It keeps no tensor alive that the vendor's does not."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operators.arguments import collect


class Gradient(NamedTuple):
    saves: Callable[..., Sequence[Any]]
    """Gets the results and then the arguments. Returns the tensors and other values to keep."""
    backward: Callable[..., Sequence[Tensor | None]]
    """Gets the gradient of the first result and then those values. Returns the gradients of the
    first arguments."""

    def around(self, function: Callable[..., Any], *args: Any) -> Any:
        if torch.is_grad_enabled() and any(each.requires_grad for each in collect(args)):
            return _Differentiable.apply(function, self, *args)
        return function(*args)


def arguments(results: Any, *args: Any) -> Sequence[Any]:
    """Save the arguments, and no result."""
    return args


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Callable[..., Any], gradient: Gradient, *args: Any) -> Any:
        results = function(*args)
        saved = gradient.saves(results, *args)
        context.gradient = gradient
        context.others = [None if torch.is_tensor(each) else each for each in saved]
        context.save_for_backward(*(each if torch.is_tensor(each) else None for each in saved))
        if type(results) is tuple:
            context.mark_non_differentiable(*results[1:])
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: Tensor | None, *_: Any) -> Any:
        pairs = zip(context.saved_tensors, context.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        found = [] if grad is None else context.gradient.backward(grad, *saved)
        return None, None, *found, *[None] * (len(context.needs_input_grad) - 2 - len(found))
