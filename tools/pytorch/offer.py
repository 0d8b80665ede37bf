"""Makes `import torch_npu` find our front end, for the length of a run or a test and no longer."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_FRONT_END = f"{__package__}.package"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope, self._active = scope, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name.partition(".")[0] != "torch_npu" or not importlib.util.find_spec("torch"):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(_FRONT_END).fill(module)
        self.activate()

    def activate(self) -> None:
        if not self._active:
            self._active = True
            self._scope.enter_context(sys.modules[_FRONT_END].active())


@contextlib.contextmanager
def offered() -> Iterator[None]:
    """A real torch_npu that has been imported already is left alone: torch has room for one."""
    if "torch_npu" in sys.modules:
        yield
        return
    with contextlib.ExitStack() as scope:
        sys.meta_path.insert(0, finder := _Finder(scope))
        try:
            if _FRONT_END in sys.modules:
                finder.activate()
            yield
        finally:
            sys.meta_path.remove(finder)
            for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
                del sys.modules[name]
