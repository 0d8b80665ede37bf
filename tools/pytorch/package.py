"""The `torch_npu` package. Importing this module makes "npu" a device of torch, permanently."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from .backend.unmodelled import fallback_getattr
from .npu import module as npu
from .npu.streams import record_stream
from .operators import pinned
from .registration import register_device

register_device()


def populate(module: ModuleType) -> None:
    """Define the names of `torch_npu`, or of a module below it, as that module is imported."""
    namespace = vars(module)
    if module.__name__.startswith("torch_npu.npu"):
        namespace.update(
            {name: each for name, each in vars(npu).items() if not name.startswith("_")}
        )
    namespace["__getattr__"] = fallback_getattr(module.__name__)
    if module.__name__ == "torch_npu":
        # torch calls `_autoload` if a real torch_npu is installed. Ours has nothing to do.
        namespace.update(npu=npu, __version__=torch.__version__, _autoload=tuple)


@contextlib.contextmanager
def patched_torch() -> Iterator[None]:
    """Apply the patches that last for one run, as they would disturb other tests in the process."""
    methods: dict[str, Any] = {
        "pin_memory": pinned.pin_memory,
        "is_pinned": pinned.is_pinned,
        "record_stream": record_stream,
    }
    start = threading.Thread.start

    def start_in_this_run(thread: threading.Thread) -> None:
        """Give a new thread the current simulation: a torch program cannot call `sim.attach`."""
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)  # type: ignore[method-assign]
        start(thread)

    with (
        mock.patch.multiple(torch.Tensor, **methods),
        mock.patch.object(threading.Thread, "start", start_in_this_run),
        pinned.PinMemoryMode(),
    ):
        yield
