"""What a stream does about infinities and NaNs in the outputs of its kernels."""

from typing import TYPE_CHECKING

import numpy as np

from ...device.dtypes import DataType
from ..core.task import Task

if TYPE_CHECKING:
    from ..core.resources import Hardware

_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BF16)


def watch(task: Task, hardware: "Hardware", where: str, detects: bool, saturates: bool) -> None:
    if task.kind != "kernel" or not (compute := task.run):
        return
    outputs, culprit = task.writes, f"{task.name} at {where}"

    def run() -> None:
        compute()
        for view in outputs:
            if view.dtype not in _FLOATS or np.isfinite(array := view.array()).all():
                continue
            if detects:
                hardware.overflow = hardware.overflow or culprit
            if saturates and view.dtype is DataType.FLOAT16:  # float32 ignores the mode
                np.nan_to_num(array, copy=False)

    task.run = run
