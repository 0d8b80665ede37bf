"""The options of `torch.npu`. Those that choose among the chip's kernels are only remembered."""

import contextlib
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import torch

from ....device.errors import known_words
from ..backend.settings import SyncDebugMode, settings
from ..backend.unmodelled import not_modelled

_NEED_THE_CHIP = {"mdldumpswitch", "mdldumpconfigpath", "autotune", "autotunegraphdumppath"}
_CHOICES = {
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
    "ACL_OP_DEBUG_LEVEL": [str(level) for level in range(5)],
    "ACL_AICORE_NUM": [str(cores) for cores in range(1, 33)],
}
CANN_VERSION = "8.5.0"
"""The release whose runtime is modelled. Libraries choose their code by it."""


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"set_option: expected a dict, found {type(option).__name__}")
    if unmodelled := _NEED_THE_CHIP.intersection(option):
        raise not_modelled(f"the option {min(unmodelled)}")
    for name in _CHOICES.keys() & option.keys():
        known_words(str(option[name]), _CHOICES[name], name)
    settings.options |= {name: str(value) for name, value in option.items()}


class _Switch:
    """An option that is "enable" or "disable", as a boolean attribute."""

    def __init__(self, option: str, default: bool) -> None:
        self._option = option
        self._default = "enable" if default else "disable"

    def get(self) -> bool:
        return settings.options.get(self._option, self._default) == "enable"

    def set(self, is_on: bool) -> None:
        settings.options[self._option] = "enable" if is_on else "disable"

    def __get__(self, *owner: object) -> bool:
        return self.get()

    def __set__(self, owner: object, is_on: bool) -> None:
        self.set(is_on)


class CubeMathType(IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = USE_FP32_ADD = 4


class _Config:
    allow_internal_format = _Switch("ALLOW_INTERNAL_FORMAT", default=False)


class _Matmul:
    allow_hf32 = _Switch("ALLOW_MATMUL_HF32", default=False)
    cube_math_type: CubeMathType | None = None


class _Conv:
    allow_hf32 = _Switch("ALLOW_CONV_HF32", default=True)


class _Aclnn(_Conv):
    def version(self) -> None:
        """torch_npu does not tell this either."""

    @contextlib.contextmanager
    def flags(self, allow_hf32: bool = True) -> Iterator[None]:
        before = self.allow_hf32
        self.allow_hf32 = allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = before


config, matmul, conv, aclnn = _Config(), _Matmul(), _Conv(), _Aclnn()
_jit_compile = _Switch("jitCompile", default=False)
_nd_matmul = _Switch("MM_BMM_ND_ENABLE", default=True)
_compatible_impl = _Switch("TORCH_NPU_USE_COMPATIBLE_IMPL", default=False)
get_mm_bmm_format_nd = _nd_matmul.get
use_compatible_impl, are_compatible_impl_enabled = _compatible_impl.set, _compatible_impl.get


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _nd_matmul.set(is_nd)


def set_compile_mode(jit_compile: bool = False) -> None:
    _jit_compile.set(jit_compile)


def is_jit_compile_false() -> bool:
    return not _jit_compile.get()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Make each call that blocks on a stream warn or raise."""
    is_name = isinstance(debug_mode, str)
    choices = {mode.name.lower() if is_name else mode.value: mode for mode in SyncDebugMode}
    if debug_mode not in choices:
        expected = "`default`, `warn`, `error`" if is_name else "0,1,2"
        raise RuntimeError(
            f"invalid value of debug_mode, expected one of {expected}, found {debug_mode!r}"
        )
    settings.sync_debug_mode = choices[debug_mode]


def get_sync_debug_mode() -> int:
    return int(settings.sync_debug_mode)


def get_cann_version(module: str = "CANN") -> str:
    return CANN_VERSION if module == "CANN" else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    ours, asked = (
        [int(n) for n in re.findall(r"\d+", each)[:2]] for each in (CANN_VERSION, version)
    )
    return ours >= asked


class _SwitchDeterminism(torch.autograd.Function):
    """The backward pass meets this point from the other side, and so switches back."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, is_on: bool) -> torch.Tensor:
        context.is_on = is_on
        torch.use_deterministic_algorithms(is_on)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        torch.use_deterministic_algorithms(not context.is_on)
        return gradient, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _SwitchDeterminism.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _SwitchDeterminism.apply(tensor, False)


# As in torch_npu, these are torch's own flags.
flash_sdp_enabled = torch.backends.cuda.flash_sdp_enabled
enable_flash_sdp = torch.backends.cuda.enable_flash_sdp
mem_efficient_sdp_enabled = torch.backends.cuda.mem_efficient_sdp_enabled
enable_mem_efficient_sdp = torch.backends.cuda.enable_mem_efficient_sdp
math_sdp_enabled = torch.backends.cuda.math_sdp_enabled
enable_math_sdp = torch.backends.cuda.enable_math_sdp
preferred_linalg_library = torch.backends.cuda.preferred_linalg_library
sdp_kernel = torch.backends.cuda.sdp_kernel
