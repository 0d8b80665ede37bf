"""The engines that ship: cube, vector and AI CPU, and a stub for tests."""

from collections.abc import Mapping

from ...device.cost import Cost
from ...device.dtypes import BLOCKED_FORMATS, DataType, Format
from ...device.stages import StagePlan
from ...device.units import to_ns
from ..operators.problem import FLOATS, Problem, Spec
from .contract import Engine, GraphOptimizer, KernelStore

_ON_VECTOR = {*FLOATS, *map(DataType, ("bool", "int8", "uint8", "int16", "int32", "int64"))}
_ON_AICPU = _ON_VECTOR | set(
    map(DataType, ("uint16", "uint32", "uint64", "float64", "complex64", "complex128"))
)


def _unsupported(specs: list[Spec], dtypes: set[DataType], nz: bool = False) -> str | None:
    for spec in specs:
        if spec.dtype not in dtypes:
            return f"has no kernel for {spec.dtype}"
        if spec.format in BLOCKED_FORMATS and not (nz and spec.format is Format.FRACTAL_NZ):
            return f"needs a plain format such as ND, found {spec.format.name}"
    return None


class _Cores(KernelStore):
    """Runs the operators whose own stage plan is for its unit."""

    def __init__(self, unit: str) -> None:
        self._unit = unit

    def refusal(self, problem: Problem) -> str | None:
        if not problem.operator.planner or self.plan(problem).unit != self._unit:
            return "has no kernel of that name"
        tensors = [*problem.inputs, *problem.outputs]
        if self._unit == "vector":
            return _unsupported(tensors, _ON_VECTOR)
        multiplies = {*FLOATS, DataType.INT8} if "scale" in problem.arguments else set(FLOATS)
        return _unsupported(tensors[:2], multiplies, True) or _unsupported(tensors[2:], _ON_AICPU)

    def plan(self, problem: Problem) -> StagePlan:
        return problem.stages


class _AiCpu(KernelStore):
    def refusal(self, problem: Problem) -> str | None:
        if problem.operator._opaque:
            return "has no kernel of that name"
        return _unsupported([*problem.inputs, *problem.outputs], _ON_AICPU)

    def plan(self, problem: Problem) -> Cost:  # type: ignore[override]
        """It takes a step for each lane of each cycle that the other cores would have spent."""
        chip, tensors = problem.chip, (*problem.inputs, *problem.outputs)
        steps, moved = sum(spec.size for spec in tensors), sum(spec.nbytes for spec in tensors)
        if problem.operator.planner:
            plan = problem.stages
            lanes = chip.cube_block**3 if plan.unit == "cube" else chip.vector_bytes // 4
            moved = plan.read_bytes + plan.written_bytes
            steps = round(plan.cycles * plan.steps * plan.tiles * plan.cores * lanes) + moved // 8
        busy_ns = round(steps * chip.aicpu_step_ns)
        cores = min(busy_ns // (chip.aicpu_start_ns + 1) + 1, chip.aicpu_cores)
        return Cost(chip.aicpu_start_ns + busy_ns // cores, "uncalibrated", "aicpu", cores, moved)


class _Simple(Engine):
    def __init__(self, name: str, cost: int, store: KernelStore) -> None:
        self.name, self.cost, self._store = name, cost, store

    def kernel_stores(self) -> Mapping[str, KernelStore]:
        return {self.name: self._store}


class _Vector(_Simple):
    def graph_optimizers(self) -> Mapping[str, GraphOptimizer]:
        from ..fusion.optimizer import Fusion  # which needs the operators, as they need engines

        return {"fusion": Fusion()}


def built_in_engines() -> list[Engine]:
    """The costs are the vendor's."""
    return [
        _Simple("cube", 1, _Cores("cube")),
        _Vector("vector", 2, _Cores("vector")),
        _Simple("aicpu", 3, _AiCpu()),
    ]


class _Durations(KernelStore):
    def __init__(self, us: float | Mapping[str, float]) -> None:
        self._us = us

    def refusal(self, problem: Problem) -> str | None:
        listed = not isinstance(self._us, Mapping) or problem.operator.name in self._us
        return None if listed else "was given no duration for it"

    def plan(self, problem: Problem) -> float:
        return self._us[problem.operator.name] if isinstance(self._us, Mapping) else self._us


class StubEngine(_Simple):
    """Takes every operator at one duration in microseconds, or those that a mapping names."""

    def __init__(self, us: float | Mapping[str, float]) -> None:
        for each in us.values() if isinstance(us, Mapping) else [us]:
            to_ns(each, "StubEngine")
        super().__init__("stub", 0, _Durations(us))
