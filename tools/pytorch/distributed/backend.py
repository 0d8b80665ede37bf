"""Registers the backend "hccl", and sends each call of `torch.distributed` to its group."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ....scheduler.stdlib.patching import Patch, replacing, wrapping
from ..backend import private_c10d
from ..backend.private_c10d import c10d
from ..backend.settings import settings
from ..npu import devices
from . import membership as job
from .gloo import GlooGroup
from .hccl import HcclGroup
from .membership import current_membership
from .requests import OPERATORS, requests_of
from .vendor import ProcessGroupHCCL, expect_hccl_group, hccl_group_of, is_hccl_available
from .work import wait_all


def register_backend() -> None:
    """Call this once in a process; it cannot be undone."""

    def create(options: Any, _: object) -> Any:
        return private_c10d.placeholder_backend(options.group_rank, options.group_size)

    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["npu"])


@functools.cache
def _serve_operators() -> None:
    kernels: dict[str, private_c10d.Kernel] = {"PrivateUse1": _on_npu, "CPU": _on_cpu}
    private_c10d.serve_operators([*OPERATORS, "monitored_barrier_"], kernels)


def _on_npu(name: str, arguments: dict[str, Any], run_original: Callable[[], Any]) -> Any:
    group = arguments["process_group"]
    if not hccl_group_of(group) and "hccl" not in dist.get_backend_config(group):
        return run_original()
    device = next(iter(arguments.get("device_ids", ())), None)
    if device is None and group.bound_device_id:
        device = group.bound_device_id.index
    return expect_hccl_group(group).run(requests_of(name, arguments), device)


def _on_cpu(name: str, arguments: dict[str, Any], run_original: Callable[[], Any]) -> Any:
    group, membership = arguments["process_group"], current_membership()
    if not (gloo := membership and membership.gloo.get(group.group_name)):
        is_for_npu = name == "barrier" and hccl_group_of(group)
        return _on_npu(name, arguments, run_original) if is_for_npu else run_original()
    if name == "monitored_barrier_":  # It names the missing ranks itself, after a real timeout.
        gloo.meet("gloo::monitored_barrier", "barrier", is_soft=True).wait()
        return None if gloo.has_stand_ins else run_original()
    is_async = arguments.get("async_op", True)
    return gloo.run(requests_of(name, arguments), arguments.get("tag", 0), is_async, run_original)


def _new_group(original: Any, *args: Any, **named: Any) -> Any:
    """torch makes every process group through this function, on its members and on other ranks."""
    call = inspect.signature(original).bind(*args, **named)
    given = call.arguments
    if settings.cuda_means_npu:
        given["backend"] = dist.Backend(_for_npu(given["backend"]))
    backends = set(dist.BackendConfig(given["backend"]).get_device_backend_map().values())
    members, membership = given["global_ranks_in_group"], current_membership()
    if (
        not members
        and backends & {"hccl", "gloo"}
        and (devices.is_initialized() or "hccl" in backends)
    ):
        _serve_operators()
        membership = job.join(given["store"], given["group_rank"], given["group_size"])
    if not membership or (members and membership.rank.number not in members):
        return original(*call.args, **call.kwargs)
    rank, key = membership.rank, given["group_name"]
    name = f"group {key}" if members else "the default group"
    members = members or range(rank.job.size)
    if "hccl" in backends:
        membership.hccl[key] = HcclGroup(rank, members, key, name, given["store"])
    if "gloo" in backends:
        membership.gloo[key] = GlooGroup(rank, members, key, name)
        membership.gloo[key].meet("new_group", "new_group").wait()
    with private_c10d.gloo_of_one_rank(not set(members).issubset(rank.job.ranks)):
        group, store = original(*call.args, **call.kwargs)
    if group.name() == "undefined":  # torch chooses no default among "cpu:gloo,npu:hccl".
        private_c10d.make_default_backend_custom(group)
    return group, store


def _for_npu(backend: str) -> str:
    return backend.replace("nccl", "hccl").replace("cuda", "npu")


def _destroy_group(original: Any, group: Any = None) -> None:
    if membership := current_membership():
        if group is None or group is dist.group.WORLD:
            job.leave(membership)
        elif isinstance(group, dist.ProcessGroup):
            membership.hccl.pop(group.group_name, None)
    original(group)


def _get_backend(original: Any, group: Any, device: Any) -> Any:
    kind = torch.device(device).type
    is_npu = kind == "npu" or (kind == "cuda" and settings.cuda_means_npu)
    return ProcessGroupHCCL(group) if is_npu and hccl_group_of(group) else original(group, device)


def _start_coalescing(original: Any, group: Any, device: Any) -> Any:
    hccl = torch.device(device).type == "npu" and hccl_group_of(group)
    return hccl.start_coalescing() if hccl else original(group, device)


def _end_coalescing(original: Any, group: Any, device: Any) -> Any:
    hccl = torch.device(device).type == "npu" and hccl_group_of(group)
    return hccl.end_coalescing() if hccl else original(group, device)


def patches() -> list[Patch]:
    group = dist.ProcessGroup
    return [
        (c10d, "_new_process_group_helper", wrapping(_new_group)),
        *[(each, "destroy_process_group", wrapping(_destroy_group)) for each in (dist, c10d)],
        (dist, "is_hccl_available", replacing(is_hccl_available)),
        (group, "_get_backend", wrapping(_get_backend)),
        (group, "_start_coalescing", wrapping(_start_coalescing)),
        (group, "_end_coalescing", wrapping(_end_coalescing)),
        (torch.futures, "wait_all", replacing(wait_all)),
    ]
