"""Installs the stand-ins."""

import contextlib
from collections.abc import Iterator

from . import anyio_pool, clocks, locks, outside, primitives, threads
from .patching import Patches

_ALWAYS = Patches(
    lambda: [
        patch
        for part in (locks, threads, anyio_pool, clocks, primitives, outside)
        for patch in part.patches()
    ]
)
_CLOCKS = Patches(clocks.clock_patches)


@contextlib.contextmanager
def stand_ins(patch_time: bool) -> Iterator[None]:
    with _ALWAYS.installed(), _CLOCKS.installed() if patch_time else contextlib.nullcontext():
        yield
