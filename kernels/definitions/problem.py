"""An operator's `Definition`, and the `Problem` that it makes of the arguments of one call."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.dtypes import Array, DataType, fixed_width
from ...device.errors import ArgumentError, Code, expect, whole_number
from ...device.layout import to_shape
from ...device.memory import View
from ...device.selection import Selector
from ...device.stages import StagePlan
from ...scheduler.api.tensor import Tensor
from .arguments import check_argument, find_values, map_values, plain
from .spec import Spec, compute_type


@dataclass(frozen=True)
class Tiling:
    """A layout by which an operator is timed as a plain tile kernel. The values never change.

    Pass it as an operator's `tiling`, in place of the vendor's measured kernel.

    Attributes:
        cores: The most cores to use. None allows all of them.
        tile: The elements in one tile on a vector core. None takes as many as fit in UB.
        buffers: The buffers of each operand. With one, a load cannot overlap the compute before it.

    Raises:
        ArgumentError: A value is not a whole number of 1 or more.
    """

    cores: int | None = None
    tile: int | None = None
    buffers: int = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name == "buffers":
                whole_number(value, f"Tiling {name}", 1)


class BaseOperator:
    """An operator as engines and graph optimizers see it. Its subclass `Operator` launches it.

    Attributes:
        name: The name of the operator, and of its tasks in a trace.
        function: The numpy function that computes the values.
        built_in: Whether the operator is one of `npuloop.ops`.
    """

    def __init__(self, definition: "Definition") -> None:
        self._definition = definition
        self.name = definition.name
        self.function = definition.function
        self.built_in = definition.built_in


def definition_of(operator: BaseOperator) -> "Definition":
    return operator._definition


@dataclass(eq=False)
class Problem:
    """One call of an operator without its data: all that its outputs and its time depend on.

    `problem["x"]` is the argument of that name.

    Attributes:
        operator: The operator that is called.
        chip: The profile of the chip.
        arguments: Every argument by name, defaults included, with a `Spec` for each tensor.
        tiling: The `tiling` that the caller gave, if any.
        outputs: The `Spec` of each output. While the operator's rule runs, this holds only the
            outputs that the caller gave as `out`.
    """

    operator: BaseOperator
    chip: Chip
    arguments: dict[str, Any]
    tiling: Tiling | None = None
    outputs: tuple[Spec, ...] = ()

    @functools.cached_property
    def stages(self) -> StagePlan:
        """The operator's own stage plan. Only an operator that was declared with a plan has one."""
        planner = definition_of(self.operator).planner
        assert planner
        plan = planner(self)
        expect(plan, StagePlan, "the result of its plan")
        return plan

    @functools.cached_property
    def detail(self) -> str:
        """The inputs and outputs as a trace shows them, such as `float16[8] -> float16[8]`."""
        return " -> ".join("; ".join(map(str, specs)) for specs in (self.inputs, self.outputs))

    @functools.cached_property
    def _evaluate(self) -> "Evaluate":
        return definition_of(self.operator).prepare(self)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def inputs(self) -> list[Spec]:
        """The `Spec` of each tensor among the arguments, in the order of the parameters."""
        return find_values(Spec, self.arguments)

    def axis(self, dim: int, spec: Spec) -> int:
        """Check an axis of a tensor, and count it from the front.

        Args:
            dim: The axis. A negative one counts from the end.
            spec: The tensor.

        Returns:
            The same axis, as a number from 0.

        Raises:
            ValueError: The tensor has no such axis.
        """
        rank = len(spec.shape)
        if not -rank <= dim < rank:
            raise ValueError(f"expected an axis of {spec}, found {dim}")
        return dim % rank

    def __str__(self) -> str:
        return f"{self.operator.name} of {', '.join(map(str, self.inputs)) or 'no tensor'}"


Rule = Callable[[Problem], Spec | tuple[Spec, ...]]
"""A function that infers an operator's outputs. It raises ValueError for wrong arguments."""
Planner = Callable[[Problem], StagePlan]
"""A function that describes an operator's work on the cores."""
Evaluate = Callable[[Sequence[Array]], Any]
"""A function that takes an array for each of a problem's inputs, and returns the outputs."""
evaluator_of: Callable[[Problem], Evaluate] = attrgetter("_evaluate")


class Definition:
    """How an operator checks its arguments, infers its outputs and computes its values.

    Attributes:
        function: The numpy function, which takes an array for each tensor.
        signature: The signature of that function, so without `out`, `stream` and `tiling`.
        planner: None for an operator that has no kernel on the cube or vector cores.
        moves_only: The operator does no arithmetic, so half precision is not widened for it.
        reads_nothing: The operator only writes, and its first tensor is its default output.
        selects: For each tensor of which only some elements are touched, what selects them. The
            function gets such a tensor as it is, and widens the part that it uses.
        indices: The arguments that say where elements go or come from.
        updates: The arguments that the function writes in place, and does not read. They are the
            operator's outputs.
        timed_as: The operator whose measured factors apply to this one's stage plan.
        built_in: The catalogue declared the operator. Its annotations and the shapes of its results
            are trusted, and the chip's profile may hold measured factors for it.
        call_name: The name of the host call, in traces and error messages.
    """

    is_opaque = False
    """Whether nothing but the operator's name is known."""
    is_only_timed = False
    """Whether it has a time but no values. It is then measured under the name `timed_as`."""

    def __init__(
        self, function: Callable[..., Any], rule: Rule, planner: Planner | None, *,
        moves_only: bool = False, reads_nothing: bool = False, built_in: bool = False,
        selects: Mapping[str, Selector] | None = None, indices: tuple[str, ...] = (),
        updates: tuple[str, ...] = (), timed_as: str = "",
    ) -> None:  # fmt: skip
        self.name = function.__name__
        self.function = function
        self.signature = inspect.signature(function)
        self.rule = rule
        self.planner = planner
        self.moves_only = moves_only
        self.reads_nothing = reads_nothing
        self.selects = selects or {}
        self.indices = {*indices, *(name for each in self.selects.values() for name in each.by)}
        self.updates = updates
        self.timed_as = timed_as or self.name
        self.built_in = built_in
        self.call_name = f"ops.{self.name}"

    def bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Return every argument by name, in the order of the parameters, or raise ValueError."""
        try:
            bound = self.signature.bind(*args, **named)
        except TypeError as error:
            expected = ", ".join(self.signature.parameters)
            raise ValueError(f"{error}; it takes {expected}, out and stream") from None
        bound.apply_defaults()
        if find_values(Tensor, bound.arguments) or find_values(np.ndarray, bound.arguments):
            raise ValueError("expected its tensors to be passed, found one as a default")
        return {name: plain(value) for name, value in bound.arguments.items()}

    def unbind(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split arguments by name into the positional and the keyword arguments of a call."""
        bound = inspect.BoundArguments(self.signature, arguments)
        return bound.args, bound.kwargs

    def in_parameter_order(self, named: dict[str, Any]) -> dict[str, Any]:
        """Sort keyword arguments, so that a task's inputs line up with its problem's inputs."""
        parameters = self.signature.parameters
        return {name: named[name] for name in parameters if name in named} | named

    def check_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return bound arguments as their annotated types, or raise ValueError."""
        return {
            name: check_argument(name, value, self._annotations.get(name, Any))
            for name, value in arguments.items()
        }

    def infer_outputs(self, problem: Problem) -> tuple[Spec, ...]:
        """Apply the rule, and check any outputs that the caller gave. Raises ValueError."""
        given = problem.outputs
        inferred = self.rule(problem)
        specs = inferred if isinstance(inferred, tuple) else (inferred,)
        for spec in specs:
            expect(spec, Spec, f"the result of {self.name}'s rule")
        expected = tuple(Spec(to_shape(spec.shape), fixed_width(spec.dtype)) for spec in specs)
        if given and expected != tuple(Spec(spec.shape, spec.dtype) for spec in given):
            wanted, found = (" and ".join(map(str, each)) for each in (expected, given))
            raise ValueError(f"expected out to be {wanted}, found {found}")
        return given or expected

    def prepare(self, problem: Problem) -> Evaluate:
        """Work out once how the function is called for a problem."""
        function, arguments = self.function, self.arguments_for_values(problem)
        inputs = [
            (name, spec)
            for name in arguments
            for spec in find_values(Spec, {name: arguments[name]})
        ]
        casts = [
            (number, dtype.stored)
            for number, (name, spec) in enumerate(inputs)
            if (dtype := self.work_type(problem, name, spec)) is not spec.dtype
        ]
        args, named = self.unbind(arguments)
        rest = args[len(inputs) :]
        tensors_lead = sum(isinstance(each, Spec) for each in args[: len(inputs)]) == len(inputs)

        def evaluate(arrays: Sequence[Array]) -> Any:
            if casts:
                arrays = list(arrays)
                for number, dtype in casts:
                    arrays[number] = arrays[number].astype(dtype)
            if tensors_lead:
                return function(*arrays, *rest, **named)
            left = iter(arrays)
            positional, keywords = self.unbind(map_values(Spec, arguments, lambda _: next(left)))
            return function(*positional, **keywords)

        return evaluate

    def arguments_for_values(self, problem: Problem) -> dict[str, Any]:
        return problem.arguments

    def work_type(self, problem: Problem, name: str, spec: Spec) -> DataType:
        """Return the dtype in which the function gets a tensor of the argument `name`."""
        return spec.dtype if self.moves_only or name in self.selects else compute_type(spec.dtype)

    def compute_in_place(self, problem: Problem, arrays: Sequence[Array], out: View) -> bool:
        """Write the result straight into `out`, which saves a copy, and return whether it did.

        `out` already has storage. A subclass does so where one numpy call gives the result.
        """
        return False

    def error(self, why: object) -> ArgumentError:
        """Make the error that refuses a call of this operator."""
        return ArgumentError(f"{self.call_name}: {why}", Code.OPERATOR_PARAM_INVALID)

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        """Only a built-in's annotations are trusted to mean what `check_argument` expects."""
        return typing.get_type_hints(self.function) if self.built_in else {}


def make_problem(
    operator: BaseOperator, chip: Chip, args: Sequence[Any], named: dict[str, Any],
    outputs: tuple[Spec, ...], tiling: Tiling | None,
) -> Problem:  # fmt: skip
    """Check a call that has a `Spec` for each tensor, and infer its outputs. Raises ValueError.

    `outputs` describes the tensors that the caller gave as `out`, if any.
    """
    definition = definition_of(operator)
    arguments = definition.check_arguments(definition.bind(args, named))
    problem = Problem(operator, chip, arguments, tiling, outputs)
    problem.outputs = definition.infer_outputs(problem)
    return problem
