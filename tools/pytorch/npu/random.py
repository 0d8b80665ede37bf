"""The calls of `torch.npu` that seed and save the default generators."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..backend.generator import Generator, default_generator, seed_default_generators
from . import devices
from .devices import DeviceLike


class _DefaultGenerators(Sequence[Generator]):
    def __len__(self) -> int:
        return devices.device_count()

    def __getitem__(self, index: Any) -> Any:
        return [default_generator(each) for each in range(len(self))][index]


default_generators = _DefaultGenerators()


def _get_generator(device: DeviceLike) -> Generator:
    return default_generator(devices.device_index(device) if devices.is_initialized() else 0)


def manual_seed(seed: int) -> None:
    _get_generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    seed_default_generators(int(seed))


def seed() -> None:
    _get_generator(None).seed()


def seed_all() -> None:
    seed_default_generators(_get_generator(None).seed())


def initial_seed() -> int:
    return _get_generator(None).initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return _get_generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    _get_generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for device, state in enumerate(new_states):
        set_rng_state(state, device)


def _get_rng_state_offset(device: DeviceLike = "npu") -> int:
    return _get_generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: DeviceLike = "npu") -> None:
    _get_generator(device).set_offset(offset)
