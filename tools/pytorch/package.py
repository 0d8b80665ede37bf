"""The `torch_npu` package. Importing this module makes "npu" a device of torch, permanently.

Each module of the package has the names that the vendor's has, and no others. A name comes from
our own modules if they define it, and is a placeholder if they do not.
"""

import contextlib
import functools
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...scheduler.stdlib.patching import Patches
from .backend.settings import settings
from .backend.unmodelled import Unmodelled
from .distributed import vendor
from .fused.names import OPERATORS
from .npu import (
    amp,
    devices,
    error_codes,
    events,
    extension,
    formats,
    graphed_callables,
    graphs,
    legacy,
    memory,
    memory_reports,
    mstx,
    options,
    random,
    streams,
)
from .patches import cuda
from .patches.install import patched_torch
from .profiler import config, profile
from .registration import register_device

_VENDOR = tomllib.loads(Path(__file__).with_name("vendor_names.toml").read_text("utf-8"))
_NAMES = {module: names.split() for module, names in _VENDOR["modules"].items()}
_UNLISTED = [f"torch_npu.{name}" for name in _VENDOR["unlisted"].split()]
_TRANSFER_TO_NPU = "torch_npu.contrib.transfer_to_npu"
_SOURCES = {
    "torch_npu.npu": (
        devices, streams, events, graphs, graphed_callables, memory, memory_reports, random, amp,
        options, legacy, mstx, formats,
    ),
    "torch_npu.profiler": (profile, config),
    "torch_npu.distributed": (vendor,),
    "torch_npu._C._distributed_c10d": (vendor,),
    "torch_npu._C": (extension,),
    "torch_npu.utils._error_code": (error_codes,),
    "torch_npu.utils": (options,),
    "torch_npu": (formats, memory),
}  # fmt: skip
"""For a part of the package, those of our modules that define its names."""
_ABOUT = {"__version__": torch.__version__, "__file__": __file__, "_autoload": tuple}
"""torch calls `_autoload` after it has imported a backend by itself. Ours has nothing to do."""


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def has_module(name: str) -> bool:
    return name in _NAMES or any(_is_within(name, package) for package in _UNLISTED)


@functools.cache
def module_named(name: str) -> ModuleType:
    """Return `torch_npu`, or a module below it."""
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None, is_package=True)
    namespace = vars(module)
    namespace["__path__"] = []
    for child in (*_NAMES, *_UNLISTED):
        parent, _, last = child.rpartition(".")
        if parent == name and child != _TRANSFER_TO_NPU:  # That one acts when it is imported.
            namespace[last] = module_named(child)
    for attribute in _NAMES.get(name, ()):
        namespace[attribute] = _value_of(name, attribute)
    if name == "torch_npu":
        namespace.update(_ABOUT)
    if name not in _NAMES:
        namespace["__getattr__"] = functools.partial(_any_name, name)
    return module


def _value_of(module: str, name: str) -> Any:
    if module == "torch_npu" and name in OPERATORS:
        return OPERATORS[name]
    sources = next(each for package, each in _SOURCES.items() if _is_within(module, package))
    defined = (vars(source)[name] for source in sources if name in vars(source))
    return next(defined, Unmodelled(f"{module}.{name}"))


def _any_name(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _value_of(module, name)


def _modules_within(package: str) -> dict[str, ModuleType]:
    return {name: module_named(name) for name in _NAMES if _is_within(name, package)}


_CUDA_PATCHES = Patches(
    lambda: cuda.patches(module_named("torch_npu.npu"), module_named("torch_npu.profiler"))
)


def on_import(name: str, scope: contextlib.ExitStack) -> None:
    """Do what importing a module does. Closing `scope` undoes it."""
    if name == "torch_npu":
        # If Python imported `torch_npu.npu.mstx`, it would put the module in place of the class.
        sys.modules.update(_modules_within("torch_npu.npu"))
        scope.enter_context(patched_torch())
    if name == _TRANSFER_TO_NPU:
        settings.cuda_means_npu = True
    if settings.cuda_means_npu and name in ("torch_npu", _TRANSFER_TO_NPU):
        scope.enter_context(_CUDA_PATCHES.installed())


register_device(module_named("torch_npu.npu"))
for _name, _module in _modules_within("torch_npu.npu").items():
    sys.modules[_name.replace("torch_npu", "torch", 1)] = _module
