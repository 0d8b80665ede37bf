"""Installs the patches."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ....scheduler.stdlib.patching import Patch, Patches, replacing, wrapping
from ..operators import autocast, pinned
from . import data_parallel, distributed, function_mode, generic


def _clear_autocast_cache(original: Any) -> None:
    autocast.forget_casts()
    original()


def _patches() -> list[Patch]:
    return [
        (torch.Tensor, "pin_memory", replacing(pinned.pin_memory)),
        (torch.Tensor, "is_pinned", replacing(pinned.is_pinned)),
        (torch, "clear_autocast_cache", wrapping(_clear_autocast_cache)),
        *generic.patches(),
        *distributed.patches(),
        *data_parallel.patches(),
        *function_mode.patches(),
    ]


_PATCHES = Patches(_patches)


@contextlib.contextmanager
def patched_torch() -> Iterator[None]:
    with _PATCHES.installed(), function_mode.active():
        yield
