"""The options of a profile."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Any

import torch

ProfilerAction = torch.profiler.ProfilerAction


class ProfilerActivity(Enum):
    CPU = 0
    NPU = CUDA = 1


class ProfilerLevel(StrEnum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics(StrEnum):
    AiCoreNone = "ACL_AICORE_NONE"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"


class ExportType(StrEnum):
    Text = "text"
    Db = "db"


class HostSystem(StrEnum):
    CPU = "cpu"
    MEM = "mem"
    DISK = "disk"
    NETWORK = "network"
    OSRT = "osrt"
    NUMA = "numa"


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return {ExportType.Text}


@dataclass
class _ExperimentalConfig:
    """Every level gives the same files. There are no hardware counters to add to them."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.AiCoreNone
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | Sequence[str] = ExportType.Text
    host_sys: Sequence[str] | None = None
    mstx_domain_include: Sequence[str] | None = None
    mstx_domain_exclude: Sequence[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def shows_domain(self, domain: str) -> bool:
        """Return whether the profile has the ranges of a domain of mstx."""
        if not (self.mstx or self.msprof_tx or self.profiler_level == ProfilerLevel.Level_none):
            return False
        if self.mstx_domain_include:
            return domain in self.mstx_domain_include
        return domain not in (self.mstx_domain_exclude or ())

    def left_out(self) -> list[str]:
        """Return what has been asked for, but is not modelled."""
        asked = {
            "aic_metrics": self.aic_metrics != AiCMetrics.AiCoreNone,
            "the database": ExportType.Db in self.export_type,
            "gc_detect_threshold": self.gc_detect_threshold is not None,
        }
        flags = "l2_cache", "record_op_args", "op_attr", "host_sys", "sys_io", "sys_interconnection"
        return [name for name in asked if asked[name]] + [n for n in flags if getattr(self, n)]


def Schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], Any]:  # fmt: skip
    """torch's schedule, with torch_npu's order of arguments."""
    skips = {"skip_first": skip_first, "skip_first_wait": skip_first_wait}
    with warnings.catch_warnings(action="ignore"):  # torch advises a warm-up, which we need not.
        return torch.profiler.schedule(
            wait=wait, warmup=warmup, active=active, repeat=repeat, **skips
        )


schedule = Schedule
