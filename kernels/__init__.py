"""What runs on a stream: hand-written kernels, your own operators, engines and graph optimizers."""

from ..device.stages import StagePlan
from . import library
from .engines.built_in import StubEngine
from .engines.contract import Engine, GraphOptimizer, KernelStore
from .fusion.editing import GraphEditor, optimize
from .lowering import lower_copy, lower_tile
from .operators.operator import operator
from .operators.pointwise import elementwise
from .operators.problem import Problem, Spec
from .operators.vector_plan import vector_plan
from .tile.core import Core
from .tile.launch import kernel
from .tune import tune

__all__ = [
    "Core",
    "Engine",
    "GraphEditor",
    "GraphOptimizer",
    "KernelStore",
    "Problem",
    "Spec",
    "StagePlan",
    "StubEngine",
    "elementwise",
    "kernel",
    "library",
    "lower_copy",
    "lower_tile",
    "operator",
    "optimize",
    "tune",
    "vector_plan",
]
