"""Stand-ins for a project's own operators, whose real kernels only the chip can run."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...device.errors import ArgumentError
from ...device.units import to_ns
from ...kernels.tile.launch import Kernel

_StandIn = TypeVar("_StandIn", bound=Callable[..., Any] | Kernel)


def stand_in(
    operator: str, *, us: float | Callable[..., float] | None = None, blocks: int = 1
) -> Callable[[_StandIn], _StandIn]:
    """Make a decorator that serves one of `torch.ops` on the NPU, for the rest of the process.

    On a function, each call becomes one task on the current stream. The function gets CPU tensors
    when the task ends. The shapes of its results come from the operator's fake implementation, or
    else from running the function on meta tensors. The task reads every tensor, and writes those
    that the schema marks with `!`. It must return only tensors.

    On a tile kernel, each call launches the kernel with the operator's arguments. The kernel then
    decides the time and the accesses, so the operator must write to its arguments and return `()`.

    Args:
        operator: A schema, such as `"ext::scale(Tensor! x, float by) -> ()"`. If the project has
            defined the operator already, its name is enough.
        us: A function's duration in microseconds, or a function that gets the arguments by name,
            with a `Spec` for each tensor, and returns it. None estimates it from the bytes.
        blocks: The blocks on which a tile kernel is launched.

    Returns:
        The decorator, which returns what it is given.

    Raises:
        ArgumentError: The operator is neither a schema nor defined, `us` is no duration, or a tile
            kernel is given a duration or an operator that returns something.
    """
    if not (us is None or callable(us)):
        to_ns(us, "stand_in us")

    def duration(arguments: dict[str, Any]) -> float:
        return us(**arguments) if callable(us) else us or 0

    def decorate(served_by: _StandIn) -> _StandIn:
        # torch is an extra. It comes first, since importing it may load the modules below.
        import torch  # noqa: F401

        from .backend.private import schema_of
        from .fused.declare import define, serve_by_function, serve_on_device
        from .operators.records import Record

        op = define(operator)
        if isinstance(served_by, Kernel):
            if us is not None or schema_of(op).returns:
                why = "a tile kernel takes no `us`, and its operator must return ()"
                raise ArgumentError(f"stand_in: {why}; found {operator!r} with us={us}")
            launch = served_by[blocks]
            serve_on_device(op, lambda *args, **named: launch(*args, **named) and None)
        else:
            serve_by_function(op, served_by, Record(us=None if us is None else duration))
        return served_by

    return decorate
