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
        self._has_patched = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if not _is_torch_npu(name) or not importlib.util.find_spec("torch"):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(_FRONT_END).populate(module)
        self.patch_torch()

    def patch_torch(self) -> None:
        """Apply the front end's patches once. They are undone when the hook is removed."""
        if not self._has_patched:
            self._has_patched = True
            self._scope.enter_context(sys.modules[_FRONT_END].patched_torch())


def _is_torch_npu(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torch_npu"


@contextlib.contextmanager
def torch_npu_import_hook() -> Iterator[None]:
    """Within this scope, `import torch_npu` gives our front end.

    A real torch_npu that is already imported is left alone, because torch has room for only one
    such backend.
    """
    if "torch_npu" in sys.modules:
        yield
        return
    with contextlib.ExitStack() as scope:
        finder = _Finder(scope)
        sys.meta_path.insert(0, finder)
        try:
            if _FRONT_END in sys.modules:
                finder.patch_torch()
            yield
        finally:
            sys.meta_path.remove(finder)
            for name in [name for name in sys.modules if _is_torch_npu(name)]:
                del sys.modules[name]
