"""The built-in engines: cube, vector and AI CPU, and a stub for tests."""

from collections.abc import Mapping

from ...device.cost import Cost
from ...device.dtypes import BLOCKED_FORMATS, DataType, Format
from ...device.stages import StagePlan
from ...device.units import to_ns
from ..definitions.problem import Problem, definition_of
from ..definitions.spec import FLOATS, Spec
from ..fusion.editing import GraphOptimizer
from ..fusion.optimizer import Fusion
from .contract import Engine, KernelStore

_VECTOR_DTYPES = {*FLOATS, *map(DataType, ("bool", "int8", "uint8", "int16", "int32", "int64"))}
_AICPU_DTYPES = _VECTOR_DTYPES | set(
    map(DataType, ("uint16", "uint32", "uint64", "float64", "complex64", "complex128"))
)


def _unsupported(specs: list[Spec], dtypes: set[DataType], allows_nz: bool = False) -> str | None:
    """Return why a store with these dtypes cannot take the tensors, or None if it can."""
    for spec in specs:
        if spec.dtype not in dtypes:
            return f"has no kernel for {spec.dtype}"
        if spec.format in BLOCKED_FORMATS and not (allows_nz and spec.format is Format.FRACTAL_NZ):
            return f"needs a plain format such as ND, found {spec.format.name}"
    return None


class _AiCoreStore(KernelStore):
    """The store of the "cube" or the "vector" unit. It runs operators planned for that unit."""

    def __init__(self, unit: str) -> None:
        self._unit = unit

    def refusal(self, problem: Problem) -> str | None:
        if not definition_of(problem.operator).planner or self.plan(problem).unit != self._unit:
            return "has no kernel of that name"
        tensors = [*problem.inputs, *problem.outputs]
        if self._unit == "vector":
            return _unsupported(tensors, _VECTOR_DTYPES)
        operand_dtypes = {*FLOATS, DataType.INT8} if "scale" in problem.arguments else set(FLOATS)
        return _unsupported(tensors[:2], operand_dtypes, allows_nz=True) or _unsupported(
            tensors[2:], _AICPU_DTYPES
        )

    def plan(self, problem: Problem) -> StagePlan:
        return problem.stages


class _AiCpuStore(KernelStore):
    """The slow fallback, which needs no stage plan."""

    def refusal(self, problem: Problem) -> str | None:
        if definition_of(problem.operator).is_opaque:
            return "has no kernel of that name"
        return _unsupported([*problem.inputs, *problem.outputs], _AICPU_DTYPES)

    def plan(self, problem: Problem) -> Cost:  # type: ignore[override]
        """Charge one scalar step for each lane of each cycle that the AI cores would have spent."""
        chip = problem.chip
        tensors = (*problem.inputs, *problem.outputs)
        steps = sum(spec.size for spec in tensors)
        moved_bytes = sum(spec.nbytes for spec in tensors)
        if definition_of(problem.operator).planner:
            plan = problem.stages
            lanes = chip.cube_block**3 if plan.unit == "cube" else chip.vector_bytes // 4
            moved_bytes = plan.read_bytes + plan.written_bytes
            steps = (
                round(plan.cycles * plan.steps * plan.tiles * plan.cores * lanes) + moved_bytes // 8
            )
        busy_ns = round(steps * chip.aicpu_step_ns)
        cores = min(busy_ns // (chip.aicpu_start_ns + 1) + 1, chip.aicpu_cores)
        return Cost(
            chip.aicpu_start_ns + busy_ns // cores, "uncalibrated", "aicpu", cores, moved_bytes
        )


class _SingleStoreEngine(Engine):
    def __init__(self, name: str, cost: int, store: KernelStore) -> None:
        self.name = name
        self.cost = cost
        self._store = store

    def kernel_stores(self) -> Mapping[str, KernelStore]:
        """Return the engine's only store, under the engine's name."""
        return {self.name: self._store}


class _VectorEngine(_SingleStoreEngine):
    def graph_optimizers(self) -> Mapping[str, GraphOptimizer]:
        return {"fusion": Fusion()}


def built_in_engines() -> list[Engine]:
    """Make the engines that every simulation starts with. Their costs are the vendor's."""
    return [
        _SingleStoreEngine("cube", 1, _AiCoreStore("cube")),
        _VectorEngine("vector", 2, _AiCoreStore("vector")),
        _SingleStoreEngine("aicpu", 3, _AiCpuStore()),
    ]


class _FixedDurationStore(KernelStore):
    def __init__(self, us: float | Mapping[str, float]) -> None:
        self._us = us

    def refusal(self, problem: Problem) -> str | None:
        listed = not isinstance(self._us, Mapping) or problem.operator.name in self._us
        return None if listed else "was given no duration for it"

    def plan(self, problem: Problem) -> float:
        return self._us[problem.operator.name] if isinstance(self._us, Mapping) else self._us


class StubEngine(_SingleStoreEngine):
    """An engine that gives operators fixed durations. Their values are still computed.

    Its name is "stub" and its cost is 0, so it is tried before the built-in engines.

    Args:
        us: One duration in microseconds for every operator, or a mapping from the names of
            operators to durations. An operator that the mapping lacks goes to the next engine.

    Raises:
        ArgumentError: A duration is not a number, or is negative or too long.
    """

    def __init__(self, us: float | Mapping[str, float]) -> None:
        for each in us.values() if isinstance(us, Mapping) else [us]:
            to_ns(each, "StubEngine")
        super().__init__("stub", 0, _FixedDurationStore(us))
