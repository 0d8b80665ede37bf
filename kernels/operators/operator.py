"""The callable operator, and the decorators with which a program declares its own."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor
from ..definitions.elementwise import ElementwiseDefinition
from ..definitions.problem import (
    BaseOperator,
    Definition,
    Planner,
    Problem,
    Rule,
    Tiling,
    definition_of,
)
from ..definitions.spec import Spec
from .eager import call_operator
from .executor import Executor, plan_launch
from .signatures import public_docstring, public_signature

_Result = TypeVar("_Result", covariant=True)


class Plan(NamedTuple):
    """The result of an operator's `plan`.

    Attributes:
        workspace_size: The bytes of workspace that a launch needs, which may be 0.
        executor: The operator with its tensors bound, ready to launch.
    """

    workspace_size: int
    executor: Executor


class Operator(BaseOperator, Generic[_Result]):
    """An operator. A call queues one kernel, and returns the output tensors at once.

    An operator takes the arguments of its numpy function, with a `Tensor` for each array, and the
    keywords `out`, `stream` and `tiling`. `help()` on an operator shows its own signature.
    """

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.__name__ = definition.name
        self.__signature__ = public_signature(definition)
        self.__doc__ = public_docstring(definition)

    def __call__(
        self, *args: Any, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None, **named: Any,
    ) -> _Result:  # fmt: skip
        result: _Result = call_operator(self, args, named, out, stream, tiling)
        return result

    def plan(
        self, *args: Any, out: Tensor | Sequence[Tensor] | None = None,
        tiling: Tiling | None = None, **named: Any,
    ) -> Plan:  # fmt: skip
        """Do the first phase of a launch, as aclnn's `GetWorkspaceSize` does. Nothing is queued.

        Args:
            *args: The operator's positional arguments.
            out: The tensor to write, or one for each output. By default, new ones are allocated.
            tiling: A layout by which to time the operator, in place of the vendor's kernel.
            **named: The operator's keyword arguments.

        Returns:
            The size of the workspace, and the executor that does the second phase.

        Raises:
            ArgumentError: The arguments do not suit the operator, or no engine runs it.
            OutOfMemoryError: The device has no room for an output.
        """
        executor = plan_launch(self, args, named, out, tiling)
        return Plan(executor.workspace_size, executor)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this method, `help()` takes an operator for a function and shows its signature.
        return self

    def __repr__(self) -> str:
        return f"<Operator {self.name}({', '.join(definition_of(self).signature.parameters)})>"


Decorator = Callable[[Callable[..., Any]], Operator[_Result]]


@overload
def operator(rule: Callable[[Problem], Spec], plan: Planner | None = None) -> Decorator[Tensor]: ...
@overload
def operator(
    rule: Callable[[Problem], tuple[Spec, ...]], plan: Planner | None = None
) -> Decorator[tuple[Tensor, ...]]: ...
def operator(rule: Rule, plan: Planner | None = None) -> Decorator[Any]:
    """Make a decorator that turns a numpy function into an operator.

    The function gets a read-only array for each tensor, with half precision widened to float32.
    It returns an array for each output.

    Args:
        rule: A function that takes a `Problem`, and returns the `Spec` of the output or a tuple of
            them. It raises ValueError to refuse the call, which the caller gets as `ArgumentError`.
        plan: A function that takes the `Problem`, and returns its `StagePlan`; see `vector_plan`.
            With no plan, the operator runs on the AI CPU.

    Returns:
        The decorator.
    """
    return lambda function: Operator(Definition(function, rule, plan))


def elementwise(function: Callable[..., Any]) -> Operator[Tensor]:
    """Turn a numpy function into an element-wise operator, whose operands broadcast.

    The dtype of the result and the vector instructions are found from the function itself.

    Args:
        function: The numpy function. It must depend on its arguments alone, because it is also
            called on sample arrays and on symbolic values.

    Returns:
        The operator.
    """
    return Operator(ElementwiseDefinition(function, "promoted"))
