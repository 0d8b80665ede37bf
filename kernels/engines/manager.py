"""A simulation's engines: their life cycle, and which of them runs each operator."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import copysign, prod
from typing import Any, NamedTuple

from ...device.chip import Chip, Factors
from ...device.cores import Stage
from ...device.cost import Basis, Cost
from ...device.errors import ArgumentError, Code, NpuError, expect, known_words, whole_number
from ...device.l2 import COLD, L2, Access, L2State
from ...device.memory import View
from ...device.stages import Pipeline, StagePlan
from ...device.units import to_ns
from ...scheduler.api.simulation import EngineSettings
from ...scheduler.host.runtime import Runtime
from ..definitions.problem import BaseOperator, Problem, Tiling, definition_of, make_problem
from ..definitions.spec import Spec
from ..fusion.editing import GraphOptimizer
from ..lifecycle import LifeCycle
from .built_in import built_in_engines
from .contract import Engine, KernelStore

_DEFAULT_FACTORS = Factors()
"""The factors of an operator that the chip's profile has no measurements for."""
_LEAST_TRACKED_BYTES = 2**18
"""A smaller kernel's time is its start, whatever L2 holds."""


class Solution(NamedTuple):
    """A problem with the cost of the kernel that an engine chose for it."""

    problem: Problem
    cost: Cost
    stages: Callable[[], Iterable[Stage]] | None = None
    """Lists the work of each pipe, for the trace. None if the engine gave no stage plan."""
    workspace_bytes: int = 0
    with_l2: "Callable[[L2State], Solution] | None" = None
    """Gives the solution for what L2 holds. It is None if that makes no difference."""


class Engines:
    """The started engines of one simulation, and a cache of their solutions."""

    def __init__(
        self, chip: Chip, given: Sequence[Engine], options: Mapping[str, Any],
        closing: contextlib.ExitStack,
    ) -> None:  # fmt: skip
        """Start the built-in, installed and `given` engines. `closing` finalizes them.

        Every engine takes each step of the life cycle before any takes the next. An engine replaces
        a built-in or installed one of its name. Among equal costs, the one given first wins.
        """
        for engine in given:
            expect(engine, Engine, "engines")
        by_name = {each.name: each for each in (*built_in_engines(), *_installed_engines())}
        given_names = [each.name for each in given]
        names = [*by_name, *given_names]
        excluded = known_words(options.get("exclude_engines") or (), names, "exclude_engines")
        others = [each for each in by_name.values() if each.name not in given_names]
        engines = sorted((*given, *others), key=lambda engine: engine.cost)
        self.chip = chip
        self._excluded = excluded
        self._caches: dict[int, L2] = {}
        self._solve = functools.lru_cache(maxsize=4096, typed=True)(self._solve_uncached)
        self._stores: list[tuple[Engine, KernelStore]] = []
        self.optimizers: list[GraphOptimizer] = []
        with contextlib.ExitStack() as undo:
            # The stacks unwind in reverse: stores are finalized, then optimizers, then engines.
            engine_ends = undo.enter_context(contextlib.ExitStack())
            optimizer_ends = undo.enter_context(contextlib.ExitStack())
            store_ends = undo.enter_context(contextlib.ExitStack())
            for engine in engines:
                _initialize(engine, engine.name, options, engine_ends)
            stores = [(e, *each) for e in engines for each in e.kernel_stores().items()]
            optimizers = [(e, *each) for e in engines for each in e.graph_optimizers().items()]
            for engine, name, store in stores:
                _initialize(store, name, options, store_ends)
                self._stores.append((engine, store))
            for engine, name, optimizer in optimizers:
                _initialize(optimizer, name, options, optimizer_ends)
                if engine.name not in excluded:
                    self.optimizers.append(optimizer)
            closing.push(undo.pop_all())

    def solve(
        self, operator: BaseOperator, values: Sequence[Any], names: tuple[str, ...] = (),
        outputs: tuple[Spec, ...] = (), tiling: Tiling | None = None,
    ) -> Solution:  # fmt: skip
        """Check a call, and price it on the first engine that takes it.

        Args:
            operator: The operator that is called.
            values: The arguments, made `plain`, with a `Spec` for each tensor.
            names: The keywords of the last arguments in `values`.
            outputs: The tensors that the caller gave as `out`, if any.
            tiling: The caller's `tiling`, if any.

        Raises:
            ArgumentError: The arguments do not suit the operator, or no engine runs it.
        """
        # The signs are part of the key, because the cache would take -0.0 for 0.0.
        signs = 0 in values and tuple([copysign(1, v) for v in values if type(v) is float])
        try:
            return self._solve(operator, outputs, tiling, names, signs, *values)
        except ValueError as error:
            if getattr(error, "code", None) == Code.NOT_SUPPORTED:
                raise
            raise definition_of(operator).error(error) from None

    def _solve_uncached(
        self, operator: BaseOperator, outputs: tuple[Spec, ...], tiling: Tiling | None,
        names: tuple[str, ...], signs: object, *values: Any,
    ) -> Solution:  # fmt: skip
        count = len(values) - len(names)
        named = dict(zip(names, values[count:], strict=True))
        problem = make_problem(operator, self.chip, values[:count], named, outputs, tiling)
        reasons = []
        for engine, store in self._stores:
            reason = "is excluded" if engine.name in self._excluded else store.refusal(problem)
            if reason is None:
                return self.priced(problem, store.plan(problem))
            reasons.append(f"{engine.name} {reason}")
        raise ArgumentError(f"no engine runs {problem}: {'; '.join(reasons)}", Code.NOT_SUPPORTED)

    def priced(self, problem: Problem, plan: StagePlan | Cost | float) -> Solution:
        """Turn a store's plan, which may be a duration in microseconds, into a solution."""
        chip = self.chip
        definition = definition_of(problem.operator)
        if isinstance(plan, Cost):
            return Solution(problem, plan)
        if not isinstance(plan, StagePlan):
            return Solution(problem, Cost(to_ns(plan, "an engine's plan"), "given"))
        cores = chip.cube_cores if plan.unit == "cube" else chip.vector_cores
        whole_number(plan.cores, f"the {plan.unit} cores of its plan", 1, cores)
        is_vendor_kernel = (
            definition.built_in
            and not problem.tiling
            and bool(definition.planner)
            and plan is problem.stages
        )
        measured_as = definition.timed_as if definition.is_only_timed else definition.name
        own = chip.operators.get(measured_as) if is_vendor_kernel else None
        factors = own or (chip.operators.get(definition.timed_as) if is_vendor_kernel else None)
        basis: Basis = (
            "modelled" if own and own.rows else "extrapolated" if factors else "uncalibrated"
        )
        if definition.is_only_timed and definition.name == "estimate":
            basis = "estimated"
        factors = None if problem.tiling else factors or _DEFAULT_FACTORS
        stage_plan = plan

        def solution(l2: L2State) -> Solution:
            pipeline = Pipeline(chip, stage_plan, factors, l2)
            cost = Cost(
                round(pipeline.ns), basis, stage_plan.unit, stage_plan.cores, pipeline.memory_bytes
            )
            return Solution(problem, cost, pipeline.on_all_cores, stage_plan.workspace_bytes)

        is_large = plan.read_bytes + plan.written_bytes >= _LEAST_TRACKED_BYTES
        tracks_l2 = is_large and factors and chip.version > 1
        return solution(COLD)._replace(with_l2=functools.cache(solution) if tracks_l2 else None)

    def pass_through_l2(
        self, device: int, reads: Sequence[View], writes: Sequence[View]
    ) -> L2State:
        """Return what a kernel finds in the device's L2, and leave its own tensors there."""
        if device not in self._caches:
            self._caches[device] = L2(self.chip)
        return self._caches[device].touch(_accesses(reads), _accesses(writes))


def _accesses(views: Sequence[View]) -> list[Access]:
    """A tensor is known by its address, so one that reuses a pool's block finds that in L2."""
    accesses: list[Access] = []
    for view in views:
        buffer, layout, dtype = view.buffer, view.layout, view.dtype
        nbytes = prod(layout.shape) * dtype.bits // 8
        address = buffer.address + layout.offset * dtype.stored_bytes
        accesses.append((address, nbytes if nbytes < buffer.nbytes else buffer.nbytes))
    return accesses


def engines_of(runtime: Runtime) -> Engines:
    """Return a simulation's engines, and start them if this is their first use."""
    if not (engines := runtime.slots.get(Engines)):
        runtime.expect_callable("an operator")
        given = runtime.slots[EngineSettings]
        engines = Engines(runtime.chip, given.engines, given.options, runtime.at_exit)
        runtime.slots[Engines] = engines
    return engines


def _initialize(
    part: LifeCycle, name: str, options: Mapping[str, Any], ends: contextlib.ExitStack
) -> None:
    try:
        part.initialize(options)
    except Exception as error:
        raise NpuError(f"{name!r} failed to initialize: {error!r}", Code.INTERNAL) from error
    ends.callback(part.finalize)


def _installed_engines() -> list[Engine]:
    """Make the engines that installed packages publish as entry points."""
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
    from importlib.metadata import entry_points  # imported late, because it is slow to import

    return entry_points(group="npuloop.engines")
