"""Computes an operator's values with torch's CPU kernel, when its task ends."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ....device.dtypes import Array
from ....device.known import is_known
from ....device.memory import View
from ....scheduler.core.task import Computation, Task
from ..backend import private
from ..backend.generator import Seeds, seeded_cpu_generator
from ..backend.memory import cpu_alias, view_of
from ..backend.private import Op, no_dispatch, schema_of
from .arguments import call_kernel, map_arguments, map_nested, new_results
from .records import Arguments, Record

_MAX_SHADOW_ELEMENTS = 2**24


class Operand(NamedTuple):
    """A tensor as a task holds it. As on the chip, that is an address, and keeps nothing alive."""

    view: View
    is_conj: bool
    is_neg: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Operand | torch.Tensor":
        """A scalar on the host is passed by value."""
        if tensor.is_cpu:
            return tensor.clone()
        return Operand(view_of(tensor), tensor.is_conj(), tensor.is_neg())

    def on_cpu(self) -> torch.Tensor:
        tensor = cpu_alias(self.view)
        if self.is_conj or self.is_neg:
            return private.with_flags(tensor, self.is_conj, self.is_neg)
        return tensor


class Slot(NamedTuple):
    """Stands for a tensor among the arguments of all the calls that have one signature."""

    number: int
    is_conj: bool
    is_neg: bool


class Compute(Computation):
    """The body of an operator's task. `tensors` has the view, or the scalar, for each `Slot`."""

    __slots__ = ("_outputs", "_seeds", "_template", "_tensors", "op", "record")

    def __init__(
        self, op: Op, record: Record, template: Arguments, tensors: list[View | torch.Tensor],
        outputs: list[View | None], seeds: Seeds | None,
    ) -> None:  # fmt: skip
        self.op = op
        self.record = record
        self._template = template
        self._tensors = tensors
        self._outputs = outputs
        self._seeds = seeds

    def operands(self) -> Arguments:
        """Return the arguments, with an `Operand` for each tensor on the device."""

        def operand(slot: Slot) -> Operand | torch.Tensor:
            held = self._tensors[slot.number]
            return Operand(held, slot.is_conj, slot.is_neg) if isinstance(held, View) else held

        return map_arguments(self._template, operand, Slot)

    def traced_inputs(self, task: Task) -> Sequence[View]:
        return task.reads if self.record.is_logical else super().traced_inputs(task)

    def skip(self) -> None:
        if self._seeds:  # A graph queues a seed for each replay.
            self._seeds()

    def compute(self, task: Task) -> None:
        seed = None if self._seeds is None else self._seeds()
        with no_dispatch(), seeded_cpu_generator(seed):
            values = map_arguments(self.operands(), Operand.on_cpu, Operand)
            results = new_results(self.op, call_kernel(self.op, values, "cpu"))
            for view, value in zip(self._outputs, results, strict=True):
                if view is not None:
                    self._store(view, value)

    def _store(self, view: View, value: torch.Tensor | None) -> None:
        target = cpu_alias(view, overwrite=True)
        if value is None:  # The call did not ask for this gradient.
            target.zero_()
        elif (value.shape, value.dtype) == (target.shape, target.dtype):
            target.copy_(value)
        else:
            raise NotImplementedError(
                f"{self.op} is not modelled for these arguments: torch's meta kernel gave "
                f"{target.dtype}{list(target.shape)}, and its CPU kernel "
                f"{value.dtype}{list(value.shape)}"
            )


class PlainMove(NamedTuple):
    """A copy, which may broadcast or cast."""

    sources: Sequence[View]
    target: View

    def follow(self, marked: Sequence[Array | bool]) -> list[tuple[View, Array | bool]]:
        (mask,) = marked
        if isinstance(mask, bool):
            return [(self.target, mask)]
        return [(self.target, np.broadcast_to(mask, self.target.layout.shape))]


class OperatorMove(NamedTuple):
    """Finds where an operator puts some elements, by running it on tensors of ones and zeros."""

    sources: Sequence[View]
    target: View
    body: Compute
    has_values: bool

    def follow(self, marked: Sequence[Array | bool]) -> list[tuple[View, Array | bool]]:
        """If that cannot be worked out, the elements go nowhere, and so count as written."""
        if max(view.layout.size for view in (*self.sources, self.target)) > _MAX_SHADOW_ELEMENTS:
            return []
        masks = {_place(view): mask for view, mask in zip(self.sources, marked, strict=True)}
        op, record = self.body.op, self.body.record
        parameters = schema_of(op).arguments
        written = {each.name for each in parameters if each.is_written}

        def shadow(name: str, operand: Any) -> Any:
            if isinstance(operand, torch.Tensor):
                return torch.zeros(operand.shape)
            is_replaced = name in written and (record.overwrites or name != "self")
            mask = False if is_replaced else masks.get(_place(operand.view), False)
            return torch.tensor(np.broadcast_to(mask, operand.view.layout.shape), dtype=torch.float)

        def real(operand: Operand) -> torch.Tensor:
            if not (self.has_values or is_known(operand.view)):
                raise LookupError
            return operand.on_cpu()

        with no_dispatch(), contextlib.suppress(RuntimeError, LookupError):
            values = {}
            for name, value in self.body.operands().items():
                if name not in (*record.moves, *written):
                    values[name] = map_nested(value, real, Operand)
                elif isinstance(value, int | float | complex):
                    values[name] = 0
                else:
                    kinds = Operand, torch.Tensor
                    values[name] = map_nested(value, lambda each: shadow(name, each), kinds)  # noqa: B023
            return [(self.target, call_kernel(op, values, "cpu").numpy() != 0)]
        return []


def _place(view: View) -> object:
    return view.buffer, view.layout
