"""A simulation's engines: their life cycle, and which of them runs each operator."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import copysign
from typing import TYPE_CHECKING, Any, NamedTuple

from ...device.chip import Chip, Factors
from ...device.cores import Stage
from ...device.cost import Basis, Cost
from ...device.errors import ArgumentError, Code, NpuError, expect, whole_number
from ...device.stages import Pipeline, StagePlan
from ...device.units import to_ns
from ...scheduler.check.findings import to_kinds
from ...scheduler.host.runtime import Host
from ..operators.problem import Problem, Spec, Tiling
from .built_in import built_in_engines
from .contract import Engine, GraphOptimizer, KernelStore

if TYPE_CHECKING:
    from ..operators.operator import Operator

_TYPICAL = Factors()


class Solution(NamedTuple):
    problem: Problem
    cost: Cost
    stages: Callable[[], Iterable[Stage]] | None = None
    workspace_bytes: int = 0


class Engines:
    def __init__(
        self, chip: Chip, given: Sequence[Engine], options: Mapping[str, Any],
        closing: contextlib.ExitStack,
    ) -> None:  # fmt: skip
        """Each step of the life cycle is taken by every engine before the next. An engine replaces
        an earlier one of its name, and among equal costs the one that was passed first wins."""
        for engine in given:
            expect(engine, Engine, "engines")
        by_name = {each.name: each for each in (*built_in_engines(), *_installed())}
        names = [*by_name, *(each.name for each in given)]
        excluded = to_kinds(options.get("exclude_engines") or (), names, "exclude_engines")
        others = [each for each in by_name.values() if all(each.name != g.name for g in given)]
        engines = sorted((*given, *others), key=lambda engine: engine.cost)
        self._chip, self._excluded = chip, excluded
        self._solve = functools.lru_cache(maxsize=4096, typed=True)(self._solve_anew)
        self._stores: list[tuple[Engine, KernelStore]] = []
        self.optimizers: list[GraphOptimizer] = []
        with contextlib.ExitStack() as undo:
            # They end in the reverse order of these: stores, optimizers, engines.
            ends = [undo.enter_context(contextlib.ExitStack()) for _ in range(3)]
            for engine in engines:
                _start(engine, engine.name, options, ends[0])
            stores = [(e, *each) for e in engines for each in e.kernel_stores().items()]
            optimizers = [(e, *each) for e in engines for each in e.graph_optimizers().items()]
            for engine, name, store in stores:
                _start(store, name, options, ends[2])
                self._stores.append((engine, store))
            for engine, name, optimizer in optimizers:
                _start(optimizer, name, options, ends[1])
                self.optimizers += [optimizer] * (engine.name not in excluded)
            closing.push(undo.pop_all())

    def solve(
        self, operator: "Operator[Any]", values: Sequence[Any], names: tuple[str, ...] = (),
        outputs: tuple[Spec, ...] = (), tiling: Tiling | None = None,
    ) -> Solution:  # fmt: skip
        """`values` are the arguments, made `plain`, of which the last go by `names`.

        `outputs` describes those that the caller has given, if any.
        """
        # The cache would take -0.0 for 0.0.
        signs = 0 in values and tuple([copysign(1, v) for v in values if type(v) is float])
        try:
            return self._solve(operator, outputs, tiling, names, signs, *values)
        except ValueError as error:
            if getattr(error, "code", None) == Code.NOT_SUPPORTED:
                raise
            raise operator._error(error) from None

    def _solve_anew(
        self, operator: "Operator[Any]", outputs: tuple[Spec, ...], tiling: Tiling | None,
        names: tuple[str, ...], signs: object, *values: Any,
    ) -> Solution:  # fmt: skip
        count = len(values) - len(names)
        arguments = operator._bind(values[:count], dict(zip(names, values[count:], strict=True)))
        problem = operator._problem(self._chip, arguments, outputs, tiling)
        reasons = []
        for engine, store in self._stores:
            reason = "is excluded" if engine.name in self._excluded else store.refusal(problem)
            if reason is None:
                return self.priced(problem, store.plan(problem))
            reasons.append(f"{engine.name} {reason}")
        raise ArgumentError(f"no engine runs {problem}: {'; '.join(reasons)}", Code.NOT_SUPPORTED)

    def priced(self, problem: Problem, plan: StagePlan | Cost | float) -> Solution:
        chip, operator = self._chip, problem.operator
        if isinstance(plan, Cost):
            return Solution(problem, plan)
        if not isinstance(plan, StagePlan):
            return Solution(problem, Cost(to_ns(plan, "an engine's plan"), "given"))
        cores = chip.cube_cores if plan.unit == "cube" else chip.vector_cores
        whole_number(plan.cores, f"the {plan.unit} cores of its plan", 1, cores)
        ours = (
            operator.built_in
            and not problem.tiling
            and bool(operator.planner)
            and plan is problem.stages
        )
        factors = chip.operators.get(operator.name) if ours else None
        basis: Basis = (
            "uncalibrated" if factors is None else "modelled" if factors.rows else "extrapolated"
        )
        pipeline = Pipeline(chip, plan, None if problem.tiling else factors or _TYPICAL)
        cost = Cost(round(pipeline.ns), basis, plan.unit, plan.cores, pipeline.memory_bytes)
        return Solution(problem, cost, pipeline.on_all_cores, plan.workspace_bytes)


def engines_of(host: Host) -> Engines:
    if host.engines is None:
        host.admit("an operator")
        host.engines = Engines(host.chip, *host.plugins, host.closing)
    engines: Engines = host.engines
    return engines


def _start(part: Any, name: str, options: Mapping[str, Any], ends: contextlib.ExitStack) -> None:
    try:
        part.initialize(options)
    except Exception as error:
        raise NpuError(f"{name!r} failed to initialize: {error!r}", Code.INTERNAL) from error
    ends.callback(part.finalize)


def _installed() -> list[Engine]:
    engines = []
    for entry in _entry_points():
        try:
            engines.append(engine := entry.load()())
            expect(engine, Engine, "what it gives")
        except Exception as error:
            raise NpuError(f"the engine {entry.value} failed to load: {error!r}") from error
    return engines


@functools.cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points  # which is slow to import

    return entry_points(group="npuloop.engines")
