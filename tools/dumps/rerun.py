"""Runs a task that faulted again, alone, from its exception dump."""

import inspect
from typing import Any

from ... import ops
from ...device.chip import built_in_name
from ...device.dtypes import Array
from ...device.errors import DumpError
from ...kernels import library
from ...kernels.operators.operator import Operator
from ...kernels.operators.problem import Tiling
from ...kernels.recipes import from_text
from ...kernels.tile.launch import Kernel
from ...scheduler.api.functions import get_device
from ...scheduler.api.simulation import Simulation
from ...scheduler.api.tensor import Tensor
from ...scheduler.debug.dumps.format import DumpFile
from .reading import Source, read_dumps


def rerun(source: Source, function: Any = None, **options: Any) -> list[Array]:
    """Raises as the task did, or gives its outputs: for a kernel, all its tensors.

    `source` is the file, or a folder or sink whose latest fault is taken. A dump holds no code, so
    pass as `function` any operator, kernel or `run` function of your own, or its corrected version.
    """
    if not (
        faults := [each for each in read_dumps(source) if each.is_fault or each.path == str(source)]
    ):
        raise DumpError(f"expected an exception dump in {source}, found none")
    file = faults[-1].read()
    if "argument_bytes" not in file.attributes or not (file.inputs or file.outputs):
        raise DumpError(f"{faults[-1].path} is not one of npuloop's exception dumps, with tensors")
    options.setdefault("chip", built_in_name(file.attributes.get("chip", "")) or "910B2")
    with Simulation(**options):
        device = get_device()
        tensors = [device.tensor(each.array, f"input{n}") for n, each in enumerate(file.inputs)]
        results = _launch(file, function or _built_in(file), tensors)
        device.synchronize()
        return [each.numpy() for each in results]


def _built_in(file: DumpFile) -> Any:
    about = file.attributes
    found = getattr(library if "unit" in about else ops, about.get("type", ""), None)
    if not (about.get("built_in") and isinstance(found, Operator | Kernel)):
        raise DumpError(f"{about.get('type')!r} is not a built-in: call rerun(path, its_function)")
    return found


def _launch(file: DumpFile, function: Any, tensors: list[Tensor]) -> list[Tensor]:
    about, device = file.attributes, get_device()
    if "arguments" not in about:
        outputs = [device.tensor(each.array, f"output{n}") for n, each in enumerate(file.outputs)]
        device.default_stream.task(about.get("type", "task"), 0, tensors, outputs, function)
        return outputs
    if not isinstance(function, kind := Kernel if "unit" in about else Operator):
        raise DumpError(f"expected the {kind.__name__} {about.get('type')!r}, found {function!r}")
    try:
        arguments = from_text(about["arguments"], tensors)
        if isinstance(function, Kernel):
            (args, options), blocks = arguments, int(about["block_dim"])
        else:
            bound = inspect.BoundArguments(function.__signature__, arguments)
            tiling = from_text(about["tiling"], ())
            args, options = bound.args, bound.kwargs | {"tiling": tiling and Tiling(**tiling)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DumpError(f"cannot call {about.get('type')!r} again: {error}") from None
    if isinstance(function, Kernel):
        function[blocks](*args, **options)
        return tensors
    result = function(*args, **options)
    return list(result) if isinstance(result, tuple) else [result]
