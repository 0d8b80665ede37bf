"""Declaring an operator, and calling it."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

import msgspec
import numpy as np

from ...device.chip import Chip
from ...device.dtypes import Array, DataType, fixed_width
from ...device.errors import ArgumentError, Code, expect
from ...device.layout import to_shape
from ...device.memory import View
from ...device.stages import StagePlan
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor
from .executor import Executor
from .problem import HALVES, Problem, Spec, Tiling, of_type, plain, swapped

Operand = Array | float
"""A tensor or a number."""
Rule = Callable[[Problem], Spec | tuple[Spec, ...]]
Planner = Callable[[Problem], StagePlan]
Reads = Literal["all", "indexed", "nothing"]
"""Of its first tensor. "indexed" is the slices along `dim` that its second tensor names."""
_Result = TypeVar("_Result")


class Plan(NamedTuple):
    workspace_size: int
    """In bytes."""
    executor: Executor


class Operator(Generic[_Result]):
    """It takes its function's arguments, with tensors for arrays, and `out`, `stream`, `tiling`."""

    _opaque = False
    """Whether only its name is known."""

    def __init__(
        self, function: Callable[..., Any], rule: Rule, plan: Planner | None, moves: bool = False,
        reads: Reads = "all",
    ) -> None:  # fmt: skip
        """One that only `moves` elements gets half-precision arrays as they are."""
        self.name, self.__doc__ = function.__name__, function.__doc__
        self.function, self.rule, self.planner = function, rule, plan
        self.moves, self.reads = moves, reads
        self.built_in = function.__module__.startswith(
            __package__.rpartition(".")[0] + ".catalogue"
        )
        self.__signature__ = inspect.signature(function)
        self._call = f"ops.{self.name}"

    def __call__(
        self, *args: Any, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None, **named: Any,
    ) -> _Result:  # fmt: skip
        result: _Result = Executor._at_once(self, args, named, out, stream, tiling)
        return result

    def plan(
        self, *args: Any, out: Tensor | Sequence[Tensor] | None = None,
        tiling: Tiling | None = None, **named: Any,
    ) -> Plan:  # fmt: skip
        """The first phase of a launch: it checks the arguments and queues nothing."""
        executor = Executor._planned(self, args, named, out, tiling)
        return Plan(executor.workspace_size, executor)

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name, in the order of the parameters."""
        try:
            bound = self.__signature__.bind(*args, **named)
        except TypeError as error:
            expected = ", ".join(self.__signature__.parameters)
            raise ValueError(f"{error}; it takes {expected}, out and stream") from None
        bound.apply_defaults()
        if of_type(Tensor, bound.arguments) or of_type(np.ndarray, bound.arguments):
            raise ValueError("expected its tensors to be passed, found one as a default")
        return {name: plain(value) for name, value in bound.arguments.items()}

    def _in_order(self, named: dict[str, Any]) -> dict[str, Any]:
        """As its parameters are, so that a task's inputs line up with its problem's."""
        parameters = self.__signature__.parameters
        return {name: named[name] for name in parameters if name in named} | named

    def _problem(
        self, chip: Chip, arguments: dict[str, Any], given: tuple[Spec, ...], tiling: Tiling | None
    ) -> Problem:
        """Check the arguments, which have a `Spec` for each tensor. Raises ValueError."""
        checked = {
            name: _checked(name, value, self._annotations.get(name, Any))
            for name, value in arguments.items()
        }
        problem = Problem(self, chip, checked, tiling, given)
        outputs = self.rule(problem)
        for spec in (specs := outputs if isinstance(outputs, tuple) else (outputs,)):
            expect(spec, Spec, f"the result of {self.name}'s rule")
        expected = tuple(Spec(to_shape(spec.shape), fixed_width(spec.dtype)) for spec in specs)
        if given and expected != tuple(Spec(spec.shape, spec.dtype) for spec in given):
            wanted, found = (" and ".join(map(str, each)) for each in (expected, given))
            raise ValueError(f"expected out to be {wanted}, found {found}")
        problem.outputs = given or expected
        return problem

    def _values(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        """The outputs, from arguments that have an array for each tensor."""
        if not self.moves:
            arguments = swapped(np.ndarray, arguments, _widen)
        bound = inspect.BoundArguments(self.__signature__, arguments)
        return self.function(*bound.args, **bound.kwargs)

    def _in_place(self, problem: Problem, arguments: dict[str, Any], out: View) -> bool:
        """Write straight into memory that is in use, if one numpy call can. It saves a copy."""
        return False

    def _error(self, why: object) -> ArgumentError:
        return ArgumentError(f"{self._call}: {why}", Code.OPERATOR_PARAM_INVALID)

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        """Only ours are trusted to mean what `_checked` takes them to."""
        return typing.get_type_hints(self.function) if self.built_in else {}

    def __repr__(self) -> str:
        return f"<Operator {self.name}({', '.join(self.__signature__.parameters)})>"


_Declare = Callable[[Callable[..., Any]], Operator[_Result]]


@overload
def operator(rule: Callable[[Problem], Spec], plan: Planner | None = None) -> _Declare[Tensor]: ...
@overload
def operator(
    rule: Callable[[Problem], tuple[Spec, ...]], plan: Planner | None = None
) -> _Declare[tuple[Tensor, ...]]: ...
def operator(rule: Rule, plan: Planner | None = None) -> _Declare[Any]:
    """Make a numpy function into an operator. `rule` gives its outputs' `Spec`s, or raises
    ValueError. `plan` gives its `StagePlan`; with none, it runs on the AI CPU."""
    return functools.partial(Operator, rule=rule, plan=plan)


def mover(rule: Rule, plan: Planner, reads: Reads = "all") -> _Declare[Tensor]:
    return functools.partial(Operator, rule=rule, plan=plan, moves=True, reads=reads)


def _widen(array: Array) -> Array:
    return array.astype(np.float32) if DataType(array.dtype) in HALVES else array


_MANY = Sequence[Array]
_TENSORS: dict[Any, tuple[str, tuple[type, ...]]] = {
    Array: ("a Tensor", (Spec,)),
    Array | None: ("a Tensor or None", (Spec, type(None))),
    Operand: ("a Tensor or a number", (Spec, int, float)),
}


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if annotation == _MANY and type(value) is tuple and value:
        return tuple(_checked(name, each, Array) for each in value)
    if annotation is DataType:
        return fixed_width(value)
    if annotation in _TENSORS or annotation == _MANY:
        expected, kinds = _TENSORS.get(annotation, ("a list of Tensors", ()))
        if not isinstance(value, kinds):
            raise ValueError(f"expected {name} to be {expected}, found {value!r}")
        return value
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        choices = (
            typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()
        )
        why = f"expected {' or '.join(map(repr, choices))}" if choices else error
        raise ValueError(f"{name}={value!r}: {why}") from None
