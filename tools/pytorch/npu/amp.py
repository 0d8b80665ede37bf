"""Mixed precision: `torch.npu.amp`, and the switches of autocast."""

import functools
from typing import Any

import torch

from . import devices

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")
is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = functools.partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = functools.partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = functools.partial(torch.set_autocast_dtype, "npu")


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


def amp_definitely_not_available() -> bool:
    return not devices.is_available()


class autocast(torch.amp.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """torch's scaler. If it is not `dynamic`, the scale is fixed, and no step is skipped."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        is_on = enabled and devices.is_available()
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, is_on)
        self._dynamic = dynamic

    def _maybe_opt_step(self, optimizer: Any, own_state: Any, *args: Any, **named: Any) -> Any:
        """Unlike torch, torch_npu skips the step if any optimizer has had an overflow so far."""
        states = self._per_optimizer_states.values() if self._dynamic else ()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        return None if any(flag.item() for flag in flags) else optimizer.step(*args, **named)

    def update(self, new_scale: Any = None) -> None:
        if new_scale is None and self.is_enabled() and not self._dynamic:
            new_scale = self._scale
        super().update(new_scale)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self.is_enabled() else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    return not torch.as_tensor(grad).float().sum().isfinite().item()
