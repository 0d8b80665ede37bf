"""What runs on a stream: hand-written kernels, your own operators, engines and graph optimizers."""

from ..device.stages import StagePlan
from . import library
from .definitions.problem import Problem
from .definitions.spec import Spec
from .definitions.vector_plan import vector_plan
from .engines.built_in import StubEngine
from .engines.contract import Engine, KernelStore
from .engines.optimize import optimize
from .fusion.editing import GraphEditor, GraphOptimizer
from .lowering import lower_copy, lower_tile
from .operators.operator import elementwise, operator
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
