"""Repeats a task that faulted, from its exception dump."""

from typing import Any

from ... import ops
from ...device.chip import built_in_name
from ...device.dtypes import Array
from ...device.errors import DumpError
from ...kernels import library
from ...kernels.definitions.problem import Tiling, definition_of
from ...kernels.operators.operator import Operator
from ...kernels.recipes import from_text
from ...kernels.tile.launch import Kernel
from ...scheduler.api.functions import get_device
from ...scheduler.api.simulation import Simulation
from ...scheduler.api.tensor import Tensor
from ...scheduler.debug.dumps.format import DumpFile
from .reading import Source, read_dumps


def rerun(source: Source, function: Any = None, **options: Any) -> list[Array]:
    """Run a task that faulted again, alone in a new simulation, from its exception dump.

    If the task fails again, this raises what the task raised.

    Args:
        source: The exception dump, or a folder or a `MemorySink` whose latest fault is taken.
        function: Your own operator, kernel or `run` function, or its corrected version. A dump
            holds no code, so only a built-in can be run without this.
        **options: Options for `Simulation`. The default chip is the dump's if that is a built-in
            one, and otherwise the 910B2.

    Returns:
        The task's outputs. For a kernel, these are all of its tensors.

    Raises:
        DumpError: `source` has no exception dump that npuloop wrote with tensors, or `function` is
            missing, is of the wrong kind, or cannot be called with what the dump holds.
        ArgumentError: `source` is neither a path nor a `MemorySink`, or an option is invalid.
    """
    faults = [each for each in read_dumps(source) if each.is_fault or each.path == str(source)]
    if not faults:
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
    """Return the built-in kernel or operator that a dump names. Only a kernel has a "unit"."""
    attributes = file.attributes
    found = getattr(library if "unit" in attributes else ops, attributes.get("type", ""), None)
    if not (attributes.get("built_in") and isinstance(found, Operator | Kernel)):
        raise DumpError(
            f"{attributes.get('type')!r} is not a built-in: call rerun(path, its_function)"
        )
    return found


def _launch(file: DumpFile, function: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Queue the dumped task on `tensors`, its inputs, and return the tensors of its results."""
    attributes = file.attributes
    device = get_device()
    if "arguments" not in attributes:  # an opaque task, from `stream.task`
        outputs = [device.tensor(each.array, f"output{n}") for n, each in enumerate(file.outputs)]
        device.default_stream.task(attributes.get("type", "task"), 0, tensors, outputs, function)
        return outputs
    kind = Kernel if "unit" in attributes else Operator
    if not isinstance(function, kind):
        raise DumpError(
            f"expected the {kind.__name__} {attributes.get('type')!r}, found {function!r}"
        )
    try:
        arguments = from_text(attributes["arguments"], tensors)
        if isinstance(function, Kernel):
            blocks = int(attributes["block_dim"])
            args, options = arguments
        else:
            args, options = definition_of(function).unbind(arguments)
            tiling = from_text(attributes["tiling"], ())
            options["tiling"] = tiling and Tiling(**tiling)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DumpError(f"cannot call {attributes.get('type')!r} again: {error}") from None
    if isinstance(function, Kernel):
        function[blocks](*args, **options)
        return tensors
    result = function(*args, **options)
    return list(result) if isinstance(result, tuple) else [result]
