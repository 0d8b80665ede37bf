"""Every use of the private interfaces of `torch.distributed`."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch.distributed import distributed_c10d

from ....scheduler.stdlib.patching import stand_in_class
from . import private

_C: Any = torch._C._distributed_c10d
Work: TypeAlias = torch._C._distributed_c10d.Work
c10d: Any = distributed_c10d
spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
rendezvous_handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
make_premul_sum = _C._make_nccl_premul_sum
verify_params_across_processes = _C._verify_params_across_processes
_library = torch.library.Library("c10d", "IMPL")

Kernel = Callable[[str, dict[str, Any], Callable[[], Any]], Any]
"""Serves an operator of c10d, given its name, its arguments, and a function that runs torch's own
kernel. Both return a `Work`."""


def serve_operators(names: list[str], kernels: dict[str, Kernel]) -> None:
    """Put `kernels`, which are by dispatch key, before torch's own. This cannot be undone."""
    for name in names:
        op = getattr(torch.ops.c10d, name).default
        _library.impl(op, functools.partial(_serve, op, kernels), "BackendSelect", with_keyset=True)


def _serve(op: private.Op, kernels: dict[str, Kernel], keys: Any, /, *args: Any) -> Any:
    """A redispatch gives up the GIL. gloo's threads may need it while they hold gloo's lock."""
    keys = keys.remove(torch._C.DispatchKey.BackendSelect)
    if not (kernel := kernels.get(keys.highestPriorityTypeId().name)):
        return op.redispatch(keys, *args)
    schema = private.schema_of(op)
    arguments = dict(zip([each.name for each in schema.arguments], args, strict=False))
    arguments["process_group"] = _C.ProcessGroup.unbox(arguments["process_group"])

    def run_original() -> Any:
        result = op.redispatch(keys, *args)
        if not schema.returns:
            return None
        return Work.unbox(result[1] if len(schema.returns) == 2 else result)

    work = kernel(schema.name, arguments, run_original)
    if not schema.returns:
        return None
    return (args[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()


def placeholder_backend(rank: int, size: int) -> Any:
    """Return a backend that does nothing. torch needs one in C++ for each device of a group."""
    return _C.FakeProcessGroup._create_internal(rank, size)


def make_default_backend_custom(group: Any) -> None:
    group._set_default_backend(_C.ProcessGroup.BackendType.CUSTOM)


def is_held_by_torch(work: Work) -> bool:
    """Return whether C++ code holds a work, whose Python half it does not keep alive.

    A pybind11 object begins with the address of its C++ half. That has its count of references
    after the pointer to its virtual table.
    """
    word = ctypes.sizeof(ctypes.c_void_p)
    address = ctypes.c_void_p.from_address(id(work) + object.__basicsize__).value or 0
    return ctypes.c_uint32.from_address(address + word).value > 1


def source_rank(work: Work) -> int:
    return work._source_rank()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], object]) -> None:
    """Run `callback` when the nodes of the running backward pass are done."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def gloo_of_one_rank(is_alone: bool) -> Iterator[None]:
    """With `is_alone`, a gloo backend that is made in this scope waits for no other rank."""
    real = c10d.ProcessGroupGloo

    def create(store: Any, rank: int, size: int, **named: Any) -> Any:
        return real(_C.HashStore(), 0, 1, **named)

    with mock.patch.object(
        c10d, "ProcessGroupGloo", stand_in_class(real, create) if is_alone else real
    ):
        yield
