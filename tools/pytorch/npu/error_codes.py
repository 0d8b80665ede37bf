"""`torch_npu.utils._error_code`, with which projects that build on torch_npu end their messages."""

import functools
from enum import IntEnum


class ErrCode(IntEnum):
    SUCCESS = 0
    PARAM = 1
    TYPE = 2
    VALUE = 3
    PTR = 4
    INTERNAL = 5
    MEMORY = 6
    NOT_SUPPORT = 7
    NOT_FOUND = 8
    UNAVAIL = 9
    SYSCALL = 10
    TIMEOUT = 11
    PERMISSION = 12
    ACL = 100
    HCCL = 200
    GE = 300


def _suffix(part: int, code: ErrCode) -> str:
    return f"\n[ERROR] ERR{part:02}{code:03} {code.name}"


pta_error, ops_error, dist_error, graph_error, prof_error = (
    functools.partial(_suffix, part) for part in range(5)
)
