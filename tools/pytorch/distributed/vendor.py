"""The names that torch_npu adds to `torch.distributed`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ....device.errors import NpuError
from ..backend import private_c10d
from . import requests
from .hccl import HcclGroup
from .membership import current_membership
from .work import Work

COMMUNICATOR_PREFIX = "group_name_"
_make_hccl_premul_sum = private_c10d.make_premul_sum
_verify_params_across_processes = private_c10d.verify_params_across_processes


def is_available() -> bool:
    return True


is_hccl_available = _is_support_hccl_comm_name = is_available


def hccl_group_of(group: Any) -> HcclGroup | None:
    membership = current_membership()
    return membership.hccl.get(group.group_name) if membership else None


def expect_hccl_group(group: Any) -> HcclGroup:
    if not (found := hccl_group_of(group or dist.group.WORLD)):
        raise NpuError(
            'expected a group with the backend "hccl" that this simulation has made, and has not '
            "destroyed"
        )
    return found


class ProcessGroupHCCL:
    """What `group._get_backend` returns for the NPU. Its collectives are the group's."""

    @dataclass
    class Options:
        """None of these changes the simulation."""

        is_high_priority_stream: bool = False
        hccl_config: dict[str, Any] = field(default_factory=dict)
        global_ranks_in_group: list[int] = field(default_factory=list)
        group_id: str = ""

    supports_coalescing = True
    supports_splitting = supports_shrinking = False

    def __init__(self, group: Any) -> None:
        self._group = group
        self.options = self.Options(group_id=group.group_name)

    def name(self) -> str:
        return "hccl"

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        return f"{COMMUNICATOR_PREFIX}{self._group.group_name}"

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor, input: torch.Tensor, input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False,
) -> Work | None:  # fmt: skip
    if (rank := dist.get_rank(group)) < 0:
        return None
    shares = requests.split_sizes(input, input_split_sizes, dist.get_world_size(group))
    request = requests.reduce_scatter(output, [input], requests.reduction_name(op), rank, shares)
    return _run(group, request, async_op)


def all_gather_into_tensor_uneven(
    output: torch.Tensor, input: torch.Tensor, output_split_sizes: Sequence[int] | None = None,
    group: Any = None, async_op: bool = False,
) -> Work | None:  # fmt: skip
    if (rank := dist.get_rank(group)) < 0:
        return None
    shares = requests.split_sizes(output, output_split_sizes, dist.get_world_size(group))
    return _run(group, requests.all_gather(output, input, rank, shares), async_op)


def _run(group: Any, request: requests.Request, async_op: bool) -> Work | None:
    work = expect_hccl_group(group).run([request])
    if async_op:
        return work
    work.wait()
    return None
