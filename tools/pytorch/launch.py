"""An ATen operator as a task: meta kernels give its shapes, and torch's CPU kernel its values."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...device.errors import NpuError
from ...device.memory import Indexed, View
from ...kernels.engines.manager import Solution
from ...kernels.operators.problem import Spec
from ...scheduler.api.stream import Stream
from ...scheduler.core.task import Task
from . import copies, generator, private
from .accesses import Accesses, accesses, by_name, mapped
from .costs import price
from .memory import TORCH_TYPES, data_type, live, new_tensor, view_of
from .state import State, state

_MOST_PLANS = 8192
_DECIDED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Described(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Described":
        return _Described(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, data_type(self.dtype), self.strides)


class _Plan(NamedTuple):
    results: Any
    """As the operator returns them, with a `_Described` for each tensor."""
    written: list[_Described]
    """What the arguments that it writes must be resized to."""
    solution: Solution


def launch(op: private.Op, /, *args: Any, **named: Any) -> Any:
    owner, schema = state(), private.schema_of(op)
    arguments = by_name(op, args, named)
    device = _device_of(schema.name, arguments)
    if not isinstance(arguments.get("generator"), torch.Generator | None) or op.is_view:
        raise NpuError(f"{op} is not modelled on the NPU")
    if isinstance(arguments.get("indices"), list):  # which torch lets be on the host
        moved = mapped(arguments["indices"], lambda t: t.to(torch.device("npu", device)))
        arguments["indices"] = moved
    with owner.host.lock:
        stream, call = owner.stream(device), f"aten::{schema.name}"
        if _needs_the_host(op, arguments):
            return _on_the_host(owner, stream, op, arguments)
        found = accesses(op, arguments)
        plan = _planned(owner, op, arguments, found)
        owner.call(call, owner.host.chip.operator_call_ns)
        for tensor, wanted in zip(found.writes, plan.written, strict=True):
            if tuple(tensor.shape) != wanted.shape:
                copies.resize(tensor, wanted.shape)
        return _queue(owner, stream, op, arguments, found, plan)


def _device_of(name: str, arguments: dict[str, Any]) -> int:
    tensors: list[torch.Tensor] = []
    mapped(
        [value for key, value in arguments.items() if key != "indices" or type(value) is not list],
        tensors.append,
    )
    places = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(places) > 1 or any(place.type != "npu" for place in places):
        found = " and ".join(sorted(map(str, places))) + " and an NPU" * (len(places) == 1)
        raise RuntimeError(
            f"{name}: expected all tensors to be on the same device, but found {found}"
        )
    return places.pop().index if places else copies.index_of(arguments.get("device"))


def _needs_the_host(op: private.Op, arguments: dict[str, Any]) -> bool:
    if not _DECIDED_BY_VALUES.intersection(op.tags) or arguments.get("output_size") is not None:
        return False
    if isinstance(indices := arguments.get("indices"), list):
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)
    return True


def _call(op: private.Op, arguments: dict[str, Any], device: str) -> Any:
    placed = {"device": torch.device(device), "pin_memory": None} if arguments.get("device") else {}
    # A number that C++ passed as a tensor arrives as a number, which another overload takes.
    tensors = (
        arguments.get(each.name) for each in private.schema_of(op).arguments if each.is_tensor
    )
    call = (
        op.overloadpacket
        if any(isinstance(each, int | float | complex) for each in tensors)
        else op
    )
    with private.apart():
        return call(**arguments | placed)


def _changed(arguments: dict[str, Any], change: Any, kind: type = torch.Tensor) -> dict[str, Any]:
    return {name: mapped(value, change, kind) for name, value in arguments.items()}


def _planned(owner: State, op: private.Op, arguments: dict[str, Any], found: Accesses) -> _Plan:
    """A meta kernel takes longer than all the rest, so plans are kept by signature."""
    key = op, _hashable(list(arguments.items()))
    if key not in owner.plans:
        if len(owner.plans) >= _MOST_PLANS:
            owner.plans.clear()
        results, written = _shapes(op, arguments, found)
        specs = _changed(arguments, lambda t: t.item() if t.is_cpu else _Described.of(t).spec)
        specs = {
            name: tuple(value) if type(value) is list else value for name, value in specs.items()
        }
        outputs = [each.spec for each in (*_new(op, results), *written)]
        inputs = [
            _Described.of(t).spec
            for t in found.reads
            if not t.is_cpu and (id(t) not in found.picked)
        ]
        solution = price(owner.host, private.schema_of(op).name, specs, inputs, outputs)
        owner.plans[key] = _Plan(results, written, solution)
    plan: _Plan = owner.plans[key]
    return plan


def _hashable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cpu
    if type(value) is list or type(value) is tuple:
        return tuple([_hashable(each) for each in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _shapes(
    op: private.Op, arguments: dict[str, Any], found: Accesses
) -> tuple[Any, list[_Described]]:
    """With no meta kernel, the CPU's is tried on zeros."""
    for device in ("meta", "cpu"):
        stand_ins: dict[int, torch.Tensor] = {}

        def stand_in(tensor: torch.Tensor, device: str = device, made: Any = stand_ins) -> Any:
            if not tensor.is_cpu and id(tensor) not in made:
                shape, strides, dtype = _Described.of(tensor)
                blank = made[id(tensor)] = torch.empty_strided(
                    shape, strides, dtype=dtype, device=device
                )
                if device == "cpu":
                    blank.untyped_storage().fill_(0)
            return made.get(id(tensor), tensor)

        try:
            with private.apart(), generator.borrowed(op, 0):
                unseeded = {"generator": None} if "generator" in arguments else {}
                results = _call(op, _changed(arguments, stand_in) | unseeded, device)
        except NotImplementedError:
            if device == "cpu":
                raise
        else:
            break
    return mapped(results, _Described.of), [_Described.of(stand_ins[id(t)]) for t in found.writes]


def _parts(op: private.Op, results: Any) -> list[tuple[int | None, Any]]:
    """Each result, and which argument it is, if it is one."""
    returns = private.schema_of(op).returns
    return list(zip(returns, [results] if len(returns) == 1 else results or (), strict=True))


def _new(op: private.Op, results: Any, kind: type = _Described) -> list[Any]:
    new: list[Any] = []
    mapped([result for alias, result in _parts(op, results) if alias is None], new.append, kind)
    return new


def _returned(
    op: private.Op, arguments: dict[str, Any], results: Any, change: Any, kind: type
) -> Any:
    names = private.schema_of(op).arguments
    returned = [
        mapped(result, change, kind) if alias is None else arguments[names[alias].name]
        for alias, result in _parts(op, results)
    ]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _views(tensors: list[torch.Tensor], found: Accesses) -> Iterator[View]:
    for tensor in tensors:
        if not tensor.is_cpu:
            view, picked = view_of(tensor), found.picked.get(id(tensor))
            yield (
                Indexed(view.buffer, view.dtype, view.layout, picked[0], view_of(picked[1]))
                if picked
                else view
            )


def _queue(
    owner: State,
    stream: Stream,
    op: private.Op,
    arguments: dict[str, Any],
    found: Accesses,
    plan: _Plan,
) -> Any:
    name, device = private.schema_of(op).name, stream.device.index
    results = _returned(
        op,
        arguments,
        plan.results,
        lambda each: new_tensor(device, each.shape, each.strides, each.dtype, name),
        _Described,
    )
    outputs = [view_of(tensor) for tensor in _new(op, results, torch.Tensor)]
    # It keeps addresses, as the chip does, so that a pool or a graph sees tensors go.
    held = _changed(arguments, lambda t: t.clone() if t.is_cpu else view_of(t))
    seeds = itertools.count(generator.draw(owner, op, held))

    def run() -> None:
        with private.apart(), generator.borrowed(op, next(seeds)):
            values = _call(op, _changed(held, live, View), "cpu")
            for view, value in zip(outputs, _new(op, values, torch.Tensor), strict=False):
                if value.shape == view.layout.shape:  # a kernel may leave out a by-product
                    live(view, overwrite=True).copy_(value)

    _, cost, stages, _ = plan.solution
    reads, writes = tuple(_views(found.reads, found)), (*outputs, *_views(found.writes, found))
    task = Task(name, "kernel", cost, reads, writes, run if owner.host.values else None)
    task.stages, task.detail = stages, plan.solution.problem.detail
    stream._worker.submit(task)
    return results


def _on_the_host(owner: State, stream: Stream, op: private.Op, arguments: dict[str, Any]) -> Any:
    """The host needs values to go on, so it waits for the stream."""
    name, host, found = private.schema_of(op).name, owner.host, accesses(op, arguments)
    call, outcome = f"aten::{name} (a hidden sync)", list[Any]()
    stream._refuse_if_capturing(call)
    owner.call(call, host.chip.operator_call_ns)
    held = _changed(arguments, lambda t: t if t.is_cpu else view_of(t))
    outs = {each.name for each in private.schema_of(op).arguments if each.is_out}

    def value(view: View) -> torch.Tensor:
        return (
            live(view)
            if host.values
            else torch.zeros(view.layout.shape, dtype=TORCH_TYPES[view.dtype])
        )

    def run() -> None:
        with private.apart():
            values = _changed(held, value, View)
            try:
                outcome.append(
                    _call(op, values | {out: values[out].clone() for out in outs}, "cpu")
                )
            except Exception as error:  # the host's own call fails, not the stream
                outcome.append(error)

    reads = tuple(_views(found.reads, found))
    specs = [Spec(view.layout.shape, view.dtype) for view in reads]
    cost = copies.scalar_cost(host) if op is private.ITEM else price(host, name, {}, specs, []).cost
    copies.wait_for(
        stream, call, Task(name, "copy" if op is private.ITEM else "kernel", cost, reads, (), run)
    )
    if isinstance(results := outcome.pop(), Exception):
        raise results
    for alias, result in _parts(op, results):
        if alias is not None:
            copies.resize(
                target := arguments[private.schema_of(op).arguments[alias].name], result.shape
            )
            copies.deposit(stream, name, target, result)

    def placed(result: torch.Tensor) -> torch.Tensor:
        tensor = new_tensor(stream.device.index, result.shape, result.stride(), result.dtype, name)
        return copies.deposit(stream, name, tensor, result)

    return _returned(op, arguments, results, placed, torch.Tensor)
