"""The device's random numbers. A task's seed is fixed when it is queued, not when it runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .private import Op
from .state import State, current_state


class _Seed:
    """The seed belongs to the process, as in torch: a program may set it before its run begins."""

    value = 0
    version = 0
    """How often the seed has been set."""


def manual_seed(seed: int) -> None:
    """Set the seed of all devices, and restart their random sequence."""
    _Seed.value = int(seed)
    _Seed.version += 1


def initial_seed() -> int:
    """Return the seed that was set last."""
    return _Seed.value


def get_rng_state(device: Any = None) -> torch.Tensor:
    """Return the seed and the count of draws, so that a checkpointed dropout can repeat itself."""
    numbers = [_Seed.value % 2**63, _draws_since_seeding(current_state())]
    return torch.tensor(numbers, device="cpu").view(torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    """Restore a state that `get_rng_state` returned."""
    seed, draws = new_state.view(torch.int64).tolist()
    manual_seed(seed)
    state = current_state()
    state.seed_version = _Seed.version
    state.draws = draws


def _draws_since_seeding(state: State) -> int:
    return state.draws if state.seed_version == _Seed.version else 0


def next_task_seed(state: State, op: Op, arguments: dict[str, Any]) -> int:
    """Return the seed of a task that is being queued, or 0 if its operator is not random.

    If the call has a generator of its own, that gives the seed, and is taken out of `arguments`.
    """
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return 0
    if generator := arguments.get("generator"):
        arguments["generator"] = None
        return int(torch.randint(2**62, (), generator=generator))
    state.draws = _draws_since_seeding(state) + 1
    state.seed_version = _Seed.version
    return hash((_Seed.value % 2**63, state.draws)) % 2**62


@contextlib.contextmanager
def seeded_cpu_generator(op: Op, seed: int) -> Iterator[None]:
    """Seed the CPU's generator for a random operator, and restore the generator afterwards.

    The CPU's kernels draw from that generator, but the host's own random numbers must not change.
    """
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    saved = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(saved)
