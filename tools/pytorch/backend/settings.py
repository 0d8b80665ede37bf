"""torch_npu's switches. As in torch, they belong to the process, and may be set before a run."""

import warnings
from dataclasses import dataclass, field
from enum import IntEnum


class SyncDebugMode(IntEnum):
    DEFAULT = 0
    WARN = 1
    ERROR = 2


@dataclass
class _Settings:
    options: dict[str, str] = field(default_factory=dict)
    """What `set_option` has been given, under the vendor's names."""
    sync_debug_mode: SyncDebugMode = SyncDebugMode.DEFAULT
    cuda_means_npu: bool = False
    """Whether `transfer_to_npu` has been imported."""


settings = _Settings()


def report_sync() -> None:
    """The host is about to block on a stream. Warn or raise, if `set_sync_debug_mode` says so."""
    what = "called a synchronizing NPU operation"
    if settings.sync_debug_mode is SyncDebugMode.ERROR:
        raise RuntimeError(what)
    if settings.sync_debug_mode is SyncDebugMode.WARN:
        warnings.warn(what, stacklevel=2)
