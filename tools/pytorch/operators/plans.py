"""Works out the output shapes and the cost of an ATen call, and caches them by its signature."""

import functools
from typing import Any, NamedTuple

import torch

from ....kernels.definitions.spec import Spec
from ....kernels.engines.manager import Solution
from ..backend import private
from ..backend.generator import seeded_cpu_generator
from ..backend.memory import data_type
from ..backend.private import Op, no_dispatch, schema_of
from ..backend.state import State
from .accesses import Accesses
from .arguments import call_kernel, map_arguments, map_nested, new_results
from .costs import price
from .records import Arguments, Record

_MAX_PLANS = 8192


class TensorMeta(NamedTuple):
    """A tensor's description, without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorMeta":
        return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, data_type(self.dtype), self.strides)


class Plan(NamedTuple):
    """What is known about a call before it runs."""

    results: Any
    """What the operator returns, with a `TensorMeta` in place of each tensor."""
    written: list[TensorMeta]
    """What each argument that the operator writes must be resized to."""
    solution: Solution
    """The cost and the stages of the task."""


def plan_for(
    state: State, op: Op, record: Record, arguments: Arguments, accesses: Accesses
) -> Plan:
    """Return the plan of a call. A meta kernel is slower than all the rest, so plans are cached."""
    key = op, torch.get_default_dtype(), _signature(list(arguments.items()))
    if key not in state.plans:
        if len(state.plans) >= _MAX_PLANS:
            state.plans.clear()
        state.plans[key] = _new_plan(state, op, record, arguments, accesses)
    plan: Plan = state.plans[key]
    return plan


def _signature(value: Any) -> Any:
    """Return a hashable form of an argument, for the key of the cache.

    A scalar's type is part of it, because 1, 1.0 and True are equal but promote differently.
    """
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cpu
    if type(value) is list or type(value) is tuple:
        return tuple([_signature(each) for each in value])
    return None if isinstance(value, private.Generator) else (type(value), value)


def _new_plan(
    state: State, op: Op, record: Record, arguments: Arguments, accesses: Accesses
) -> Plan:
    results, written = _infer_outputs(op, record, arguments, accesses)
    specs = map_arguments(arguments, lambda t: t.item() if t.is_cpu else TensorMeta.of(t).spec)
    specs = {name: tuple(value) if type(value) is list else value for name, value in specs.items()}
    outputs = [each.spec for each in (*new_results(op, results, TensorMeta), *written) if each]
    inputs = [
        TensorMeta.of(access.tensor).spec
        for access in accesses.reads
        if not (access.tensor.is_cpu or access.select)
    ]
    solution = price(state.runtime, schema_of(op).name, record, specs, inputs, outputs)
    return Plan(results, written, solution)


def _infer_outputs(
    op: Op, record: Record, arguments: Arguments, accesses: Accesses
) -> tuple[Any, list[TensorMeta]]:
    """Describe the results and the written arguments, by running the operator's meta kernel.

    If the operator has no true meta kernel, its CPU kernel is run on zeros.
    """
    for device in ("meta", "cpu") if record.has_true_meta and private.has_meta(op) else ("cpu",):
        placeholders: dict[int, torch.Tensor] = {}
        try:
            with no_dispatch(), seeded_cpu_generator(0 if device == "cpu" else None):
                trial = map_arguments(
                    arguments, functools.partial(_placeholder, device, placeholders)
                )
                if "generator" in trial:
                    trial["generator"] = None
                results = call_kernel(op, trial, device)
        except NotImplementedError:
            if device == "cpu":
                raise
        else:
            break
    written = [TensorMeta.of(placeholders[id(access.tensor)]) for access in accesses.writes]
    return map_nested(results, TensorMeta.of), written


def _placeholder(device: str, made: dict[int, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Return a blank tensor on `device` in place of an NPU tensor. `made` keeps them by id."""
    if not tensor.is_cpu and id(tensor) not in made:
        shape, strides, dtype = TensorMeta.of(tensor)
        blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if device == "cpu":
            blank.untyped_storage().fill_(0)
        made[id(tensor)] = blank
    return made.get(id(tensor), tensor)
