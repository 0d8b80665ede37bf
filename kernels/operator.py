"""What every operator shares: checking its operands, making its output, and queuing its task."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..device.chip import Chip
from ..device.dtypes import BLOCKED_FORMATS, Array, DataType
from ..device.errors import ArgumentError, Code, expect, whole_number
from ..device.layout import Shape
from ..device.memory import View
from ..device.stages import Pipeline, StagePlan
from ..scheduler.api import get_device
from ..scheduler.stream import Stream
from ..scheduler.task import Task
from ..scheduler.tensor import Tensor, allocate, view_on
from ..scheduler.transfers import to_element

Operand = Tensor | float
FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BF16)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How an operator is laid out on the cores. It changes the time, never the values."""

    cores: int | None = None
    """The most cores to use."""
    tile: int | None = None
    """The elements in one tile of an element-wise operator. By default, as many as fit in UB."""
    buffers: int = 2
    """With one buffer, a load cannot overlap the compute before it."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name == "buffers":
                whole_number(value, f"Tiling {name}", 1)


@dataclass(frozen=True)
class Problem:
    """All that an operator's time depends on. A scalar operand has no entry in `shapes`."""

    chip: Chip
    shapes: tuple[Shape, ...]
    dtype: DataType
    attributes: tuple[Any, ...]
    tiling: Tiling


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    shape: Callable[..., Shape]
    """The output's shape from those of the tensor operands. Raises ValueError if there is none."""
    values: Callable[..., Array]
    """The result in float32, from the operands in float32 and then the attributes."""
    plan: Callable[[Problem, Shape], StagePlan]

    def launch(
        self,
        operands: tuple[Operand, ...],
        attributes: tuple[Any, ...],
        out: Tensor | None,
        stream: Stream | None,
        tiling: Tiling | None,
    ) -> Tensor:
        call = f"ops.{self.name}"
        stream = choose_stream(stream, operands, call)
        device, host = stream.device, stream._host
        inputs = [_input(stream, operand, call) for operand in operands]
        reads = tuple([view for view in inputs if isinstance(view, View)])
        dtype = _common_dtype(reads, call)
        shapes = tuple([view.layout.shape for view in reads])
        expect(tiling := tiling or _DEFAULT_TILING, Tiling, f"{call} tiling")
        try:
            shape, pipeline = _solve(self, Problem(host.chip, shapes, dtype, attributes, tiling))
        except ValueError as error:
            raise ArgumentError(f"{call}: {error}", Code.OPERATOR_PARAM_INVALID) from None

        def spend(cached: bool = False) -> None:
            host.call(call, host.chip.operator_call_ns)

        with host.lock:
            if out is None:
                # No malloc is charged: frameworks draw outputs from a cache, within the launch.
                out = allocate(host, device, shape, dtype, None, spend, patient=True)
            else:
                _check_output(_tensor(stream, out, call), shape, dtype, call)
                spend()
            compute = functools.partial(self._compute, inputs, attributes, out._view)
            task = Task(
                self.name,
                "kernel",
                pipeline.cost,
                reads,
                (out._view,),
                stages=pipeline.on_all_cores,
            )
            task.run = compute if host.values else None
            stream._worker.submit(task)
        return out

    def _compute(self, inputs: list[View | Array], attributes: tuple[Any, ...], out: View) -> None:
        # Always through float32, as the chip accumulates; numpy's float16 is also far slower.
        with np.errstate(all="ignore"):
            arrays = [
                each.array().astype(np.float32, copy=False) if isinstance(each, View) else each
                for each in inputs
            ]
            result = self.values(*arrays, *attributes)
            out.array(overwrite=True)[...] = result


_DEFAULT_TILING = Tiling()


@functools.lru_cache(maxsize=4096)
def _solve(operator: Operator, problem: Problem) -> tuple[Shape, Pipeline]:
    shape = operator.shape(*problem.shapes)
    return shape, Pipeline(problem.chip, operator.plan(problem, shape))


def item_bytes(problem: Problem) -> int:
    return problem.dtype.stored_bytes


def scalar(value: Any, call: str) -> Array:
    return to_element(value, np.dtype(np.float32), call)


def choose_stream(stream: Stream | None, operands: tuple[object, ...], call: str) -> Stream:
    if stream is None:
        devices = (each.device for each in operands if isinstance(each, Tensor) and each.device)
        stream = (next(devices, None) or get_device()).default_stream
    expect(stream, Stream, f"{call} stream")
    stream._check(call)
    return stream


def _input(stream: Stream, operand: Operand, call: str) -> View | Array:
    if isinstance(operand, int | float | np.generic):
        return scalar(operand, call)
    return _tensor(stream, operand, call)


def _tensor(stream: Stream, tensor: Tensor, call: str) -> View:
    view = view_on(stream.device, tensor, call, pinned=False)
    if tensor.format in BLOCKED_FORMATS:
        raise ArgumentError(
            f"{call}: expected a plain format such as ND, found {tensor!r}", Code.NOT_SUPPORTED
        )
    return view


def _common_dtype(views: tuple[View, ...], call: str) -> DataType:
    if not views:
        raise ArgumentError(f"{call}: expected a tensor, found only numbers", Code.INVALID_PARAM)
    dtype = views[0].dtype
    if dtype not in FLOATS or any(view.dtype is not dtype for view in views):
        raise ArgumentError(
            f"{call}: expected operands of one dtype, float32, float16 or bfloat16, "
            f"found {' and '.join(str(view.dtype) for view in views)}",
            Code.OPERATOR_PARAM_INVALID,
        )
    return dtype


def _check_output(out: View, shape: Shape, dtype: DataType, call: str) -> None:
    if (out.layout.shape, out.dtype) != (shape, dtype):
        raise ArgumentError(
            f"{call}: expected out to be {dtype}{list(shape)}, "
            f"found {out.dtype}{list(out.layout.shape)}",
            Code.OPERATOR_PARAM_INVALID,
        )
