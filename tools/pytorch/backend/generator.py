"""The device's random numbers. A task's seed is fixed when it is queued, not when it runs."""

import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from . import private

_OFFSET_STEP = 4
"""Each random operator moves the offset on by this much. The chip's offsets are multiples of 4."""
Seeds = Callable[[], int]
"""Gives an operator its seed, each time that it runs."""


@dataclass(eq=False)
class _Position:
    """A place in a sequence of random numbers."""

    seed: int = 0
    offset: int = 0
    alive: ClassVar["weakref.WeakSet[_Position]"] = weakref.WeakSet()

    def __post_init__(self) -> None:
        self.alive.add(self)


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
    """The random operators of a graph. Each replay gives them the seeds that eager calls would.

    A capture moves the generators on as eager calls do, so that it can save and restore their
    states. At its end they go back, and each replay then moves them by the same amounts.
    """

    def __init__(self) -> None:
        self._starts: dict[_Position, int] = {}
        """The offset of each generator when the capture began."""
        self._lengths: dict[_Position, int] = {}
        """How far the capture moved each generator that it used."""
        self._operators: list[tuple[_Position, int, deque[int]]] = []
        """For each operator: its generator, its distance from the start, and its next seeds."""

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        self._starts = {position: position.offset for position in _Position.alive}
        try:
            yield
        finally:
            for position in dict.fromkeys(position for position, _, _ in self._operators):
                start = self._starts.get(position, 0)
                self._lengths[position] = max(position.offset - start, 0)
                position.offset = start
            self._starts = {}

    def add(self, generator: Generator) -> Seeds:
        position = generator._position
        position.offset += _OFFSET_STEP
        distance = position.offset - self._starts.get(position, 0)
        self._operators.append((position, distance, seeds := deque[int]()))
        return seeds.popleft

    def replayed(self) -> None:
        """A replay has been queued, and none of its tasks has ended yet."""
        for position, distance, seeds in self._operators:
            seeds.append(_seed_at(position.seed, position.offset + distance))
        for position, length in self._lengths.items():
            position.offset += length


def draw(generator: Generator) -> Seeds:
    """Fix the seed of a random operator that is being queued."""
    position = generator._position
    position.offset += _OFFSET_STEP
    seed = _seed_at(position.seed, position.offset)
    return lambda: seed


def _seed_at(seed: int, offset: int) -> int:
    return hash((seed % 2**63, offset // _OFFSET_STEP)) % 2**62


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
