"""What an operator's task holds: its problem, and the memory that it reads and writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from ...device.dtypes import Array
from ...device.memory import View
from ...scheduler.core.task import Computation, Task
from ..recipes import to_text
from .arguments import map_values
from .problem import Problem, definition_of, evaluator_of
from .spec import Spec


class Call(Struct, Computation, frozen=True):
    """A problem that is bound to device memory. It is the body and the invocation of a task."""

    problem: Problem
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    def recipe(self) -> dict[str, str]:
        """Return the attributes of an exception dump, from which `rerun` makes this call again."""
        problem = self.problem
        definition = definition_of(problem.operator)
        arguments = to_text(problem.arguments, lambda each: isinstance(each, Spec), self.inputs)
        tiling = vars(problem.tiling) if problem.tiling else None
        recipe = {"arguments": arguments, "tiling": to_text(tiling, callable, ())}
        if definition.planner:
            recipe["block_dim"] = str(problem.stages.cores)
            recipe["tiling_data"] = str(problem.stages)
        recipe["built_in"] = "yes" if definition.built_in else ""
        return recipe

    def traced_inputs(self, task: Task) -> Sequence[View]:
        definition = definition_of(self.problem.operator)
        if not definition.moves_only:
            return ()
        by_name = self._arguments()
        indices = [by_name.get(name) for name in definition.indices]
        return [view for view in task.reads if view not in indices]

    def accesses(self) -> tuple[tuple[View, ...], tuple[View, ...]]:
        """Return what the task reads and writes."""
        definition = definition_of(self.problem.operator)
        if not definition.selects:
            return () if definition.reads_nothing else self.inputs, self.outputs
        by_name = self._arguments()
        views = {name: each for name, each in by_name.items() if isinstance(each, View)}
        for name in views.keys() & definition.selects:
            views[name] = definition.selects[name].of(views[name], by_name)
        writes = tuple([views.pop(name) for name in definition.updates])
        return tuple(views.values()), writes or self.outputs

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments by name, with a `View` for each tensor."""
        views = iter(self.inputs)
        return map_values(Spec, self.problem.arguments, lambda _: next(views))

    @np.errstate(all="ignore")
    def compute(self, task: Task) -> None:
        """Read the inputs, run the operator's numpy function, and write the outputs."""
        problem, outputs = self.problem, self.outputs
        definition = definition_of(problem.operator)
        arrays = list(map(View.array if definition.built_in else _read_only, self.inputs))
        if outputs[0].buffer.storage and definition.compute_in_place(problem, arrays, outputs[0]):
            return
        results = evaluator_of(problem)(arrays)
        if definition.updates:
            return
        results = tuple(map(_detached, results)) if isinstance(results, tuple) else (results,)
        for out, result in zip(outputs, results, strict=True):
            if definition.built_in:
                out.take(result)
            elif (found := None if result is None else np.shape(result)) == out.layout.shape:
                out.array(overwrite=True)[...] = result
            else:
                raise ValueError(f"expected it to return shape {out.layout.shape}, found {found}")


def _detached(result: Any) -> Any:
    """Copy a result that may be a view of an input: writing an earlier output could change it."""
    return result.copy() if isinstance(result, np.ndarray) and not result.flags.owndata else result


def _read_only(view: View) -> Array:
    array = view.array()
    array.flags.writeable = False  # the race checker would not see a write to an input
    return array
