"""Finds the shapes of an ATen call's results, without running it."""

import functools
from typing import Any, NamedTuple

import torch

from ....kernels.definitions.spec import Spec
from ..backend import private
from ..backend.generator import seeded_cpu_generator
from ..backend.memory import data_type
from ..backend.private import Op, no_dispatch
from .accesses import Accesses
from .arguments import call_kernel, map_arguments, map_nested
from .records import Arguments, Record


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


def infer_outputs(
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
