"""The device's random numbers. A task's seed is fixed when it is queued, whenever it then runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .private import Op
from .state import State, state


class _Seed:
    """torch keeps its seeds for the process, and a program may set one before its run begins."""

    value, times_set = 0, 0


def manual_seed(seed: int) -> None:
    _Seed.value, _Seed.times_set = int(seed), _Seed.times_set + 1


def initial_seed() -> int:
    return _Seed.value


def get_rng_state(device: Any = None) -> torch.Tensor:
    """So that a checkpointed dropout draws the same again."""
    return torch.tensor([_Seed.value % 2**63, _draws(state())], device="cpu").view(torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    seed, draws = new_state.view(torch.int64).tolist()
    manual_seed(seed)
    state().seed, state().draws = _Seed.times_set, draws


def _draws(owner: State) -> int:
    return owner.draws if owner.seed == _Seed.times_set else 0


def draw(owner: State, op: Op, arguments: dict[str, Any]) -> int:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return 0
    if own := arguments.get("generator"):
        arguments["generator"] = None
        return int(torch.randint(2**62, (), generator=own))
    owner.draws, owner.seed = _draws(owner) + 1, _Seed.times_set
    return hash((_Seed.value % 2**63, owner.draws)) % 2**62


@contextlib.contextmanager
def borrowed(op: Op, seed: int) -> Iterator[None]:
    """The CPU's kernels draw from the CPU's generator, which the host must find as it left it."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    kept = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(kept)
