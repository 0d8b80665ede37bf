"""The device's random numbers. A task's seed is fixed when it is queued, not when it runs."""

import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from ....device.errors import NpuError
from . import private

_OFFSET_STEP = 4
"""Each random operator moves the offset on by this much. The chip's offsets are multiples of 4."""
Seeds = Callable[[], int]
"""Gives an operator its seed, each time that it runs."""


@dataclass
class _Position:
    """A place in a sequence of random numbers."""

    seed: int = 0
    offset: int = 0


class Generator(private.Generator):
    """`torch.Generator("npu")`. To torch's C++ code it is a generator of the CPU."""

    _by_address: ClassVar[Any] = weakref.WeakValueDictionary()

    def __new__(cls, device: torch.device) -> Self:
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._position = _Position()
        self._by_address[private.address_of(self)] = self

    @classmethod
    def behind(cls, generator: Any) -> "Generator | None":
        """The dispatcher hands a kernel a new Python object for the same generator."""
        return cls._by_address.get(private.address_of(generator))

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> Self:
        self._position.seed = int(seed) % 2**64
        self._position.offset = 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._position.seed

    def get_offset(self) -> int:
        return self._position.offset

    def set_offset(self, offset: int) -> Self:
        if offset % _OFFSET_STEP:
            raise RuntimeError(f"offset must be a multiple of {_OFFSET_STEP}, but got {offset}")
        self._position.offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        numbers = [self._position.seed, self._position.offset]
        return torch.tensor(numbers, dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, new_state: torch.Tensor) -> Self:
        if new_state.dtype is not torch.uint8 or new_state.numel() != 16:
            found = f"{new_state.numel()} of {new_state.dtype}"
            raise RuntimeError(f"expected an RNG state of 16 bytes, found {found}")
        seed, offset = new_state.clone().view(torch.uint64).tolist()
        return self.manual_seed(seed).set_offset(offset)

    def clone_state(self) -> "Generator":
        return self._on(replace(self._position))

    def graphsafe_get_state(self) -> "Generator":
        """Return a generator that shares this one's position."""
        return self._on(self._position)

    def graphsafe_set_state(self, other: "Generator") -> Self:
        self._position = other._position
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)

    def _on(self, position: _Position) -> "Generator":
        generator = Generator(self._device)
        generator._position = position
        return generator


class _Defaults:
    """These belong to the process, as in torch: a program may seed them before its run begins."""

    generators: ClassVar[dict[int, Generator]] = {}
    seed = 0
    """The seed of a default generator that has not been made yet."""


def default_generator(device: int) -> Generator:
    if device not in _Defaults.generators:
        generator = Generator(torch.device("npu", device))
        _Defaults.generators[device] = generator.manual_seed(_Defaults.seed)
    return _Defaults.generators[device]


def seed_default_generators(seed: int) -> None:
    _Defaults.seed = seed
    for generator in _Defaults.generators.values():
        generator.manual_seed(seed)


def restart_default_generators() -> None:
    """A new simulation draws the same numbers, whatever ran before it."""
    for generator in _Defaults.generators.values():
        generator.set_offset(0)


class Draws:
    """The random operators of a graph. Each replay gives them the seeds that eager calls would."""

    def __init__(self) -> None:
        self._operators: list[tuple[_Position, deque[int]]] = []

    def add(self, generator: Generator) -> Seeds:
        self._operators.append((generator._position, seeds := deque[int]()))
        return seeds.popleft

    @contextlib.contextmanager
    def replaying(self, computes_values: bool) -> Iterator[None]:
        """Enclose the call that queues a replay. If it fails, no number has been drawn."""
        offsets = [(position, position.offset) for position, _ in self._operators]
        queues = [seeds for _, seeds in self._operators] if computes_values else []
        drawn = [_advance(position) for position, _ in self._operators]
        for seeds, seed in zip(queues, drawn, strict=False):
            seeds.append(seed)
        try:
            yield
        except NpuError:
            for position, offset in offsets:
                position.offset = offset
            for seeds in queues:
                seeds.pop()
            raise


def draw(generator: Generator) -> Seeds:
    """Fix the seed of a random operator that is being queued."""
    seed = _advance(generator._position)
    return lambda: seed


def _advance(position: _Position) -> int:
    position.offset += _OFFSET_STEP
    return hash((position.seed % 2**63, position.offset // _OFFSET_STEP)) % 2**62


@contextlib.contextmanager
def seeded_cpu_generator(seed: int | None) -> Iterator[None]:
    """Seed the CPU's generator for a random operator, and restore the generator afterwards.

    The CPU's kernels draw from that generator, but the host's own random numbers must not change.
    """
    if seed is None:
        yield
        return
    saved = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(saved)
