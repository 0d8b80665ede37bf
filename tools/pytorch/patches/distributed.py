"""Fits torch's own users of collectives to the NPU: DDP, object collectives and `mp.spawn`."""

import os
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ....scheduler.api.context import SPAWNED_VARIABLE, launcher
from ....scheduler.check.findings import allow
from ....scheduler.stdlib.patching import Patch, replacing, wrapping
from ..backend import private_c10d
from ..backend.state import current_state
from ..distributed import backend, store

_OBJECT_COLLECTIVES = (
    "all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list",
    "send_object_list", "recv_object_list",
)  # fmt: skip


def _start_processes(
    original: Any, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **named: Any
) -> Any:
    """Each child of `mp.spawn` sees a device for every child, as each rank of torchrun does."""
    command = launcher.get()
    defaults = command.defaults if command else {}
    with (
        mock.patch.dict(os.environ, {SPAWNED_VARIABLE: str(nprocs)}),
        mock.patch.dict(defaults, {"devices": defaults.get("devices", nprocs)}),
    ):
        return original(fn, args, nprocs, *more, **named)


def _without_advice(original: Any, *args: Any, **named: Any) -> Any:
    """The program cannot change how torch uploads its own bookkeeping."""
    with allow("pageable-copy", "lost-overlap"):
        return original(*args, **named)


def _before_ddp_forward(original: Any, model: Any, *args: Any, **named: Any) -> Any:
    if model.device_type == "npu" and (model.find_unused_parameters or model.static_graph):
        current_state().backward_pins_memory = True
    return original(model, *args, **named)


def _register_built_in_hook(original: Any, model: Any, kind: Any) -> None:
    """The hook in C++ would use its result with no wait, since it sees no stream."""
    if model.device_type == "npu" and kind == dist.BuiltinCommHookType.FP16_COMPRESS:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
    else:
        original(model, kind)


def patches() -> list[Patch]:
    spawners = torch.multiprocessing, private_c10d.spawn
    return [
        *backend.patches(),
        *store.patches(),
        *[(each, "start_processes", wrapping(_start_processes)) for each in spawners],
        *[(dist, name, wrapping(_without_advice)) for name in _OBJECT_COLLECTIVES],
        (dist, "_verify_params_across_processes", wrapping(_without_advice)),
        (dist.Reducer, "_rebuild_buckets", wrapping(_without_advice)),
        (DistributedDataParallel, "_pre_forward", wrapping(_before_ddp_forward)),
        (DistributedDataParallel, "_register_builtin_comm_hook", wrapping(_register_built_in_hook)),
        # It would only warn that it has no timer for this device.
        (dist.Logger, "set_runtime_stats_and_log", replacing(lambda logger: None)),
    ]
