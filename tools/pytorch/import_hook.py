"""Makes `import torch_npu` find our front end, but only during a run or a test.

Importing this module must not import torch: the command line and the pytest plugin always load it.
"""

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
    """Finds and loads `torch_npu` and every module below it."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if not _is_torch_npu(name) or not importlib.util.find_spec("torch"):
            return None
        if name != "torch_npu" and not sys.modules[_FRONT_END].has_module(name):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """Put the front end's module in place of the blank one that Python has made."""
        front_end = importlib.import_module(_FRONT_END)
        sys.modules[module.__name__] = front_end.module_named(module.__name__)
        front_end.on_import(module.__name__, self._scope)


def _is_torch_npu(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torch_npu"


@contextlib.contextmanager
def torch_npu_import_hook() -> Iterator[None]:
    """Within this scope, `import torch_npu` gives our front end.

    A real torch_npu that is already imported is left alone, because torch has room for only one
    such backend. So is ours, if an outer scope has it.
    """
    if "torch_npu" in sys.modules or any(isinstance(each, _Finder) for each in sys.meta_path):
        yield
        return
    with contextlib.ExitStack() as scope:
        finder = _Finder(scope)
        sys.meta_path.insert(0, finder)
        try:
            if _FRONT_END in sys.modules:
                importlib.import_module("torch_npu")
            yield
        finally:
            sys.meta_path.remove(finder)
            for name in [name for name in sys.modules if _is_torch_npu(name)]:
                del sys.modules[name]
