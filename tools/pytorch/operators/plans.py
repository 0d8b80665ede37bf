"""Works out all about an ATen call that its signature decides, and caches that."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....device.selection import Selector
from ....kernels.definitions.spec import Spec
from ....kernels.engines.manager import engines_of
from ..backend import private
from ..backend.memory import Blank
from ..backend.private import Op, schema_of
from ..backend.state import State
from ..backend.unmodelled import not_modelled
from . import vendor_kernels
from .accesses import Accesses, accesses_of
from .arguments import bind, collect, map_arguments, new_results
from .blocking import must_block
from .costs import Kernels, price, price_steps
from .records import Arguments, Record, record_of
from .shapes import TensorMeta, infer_outputs
from .values import Slot

_MAX_PLANS = 8192
_PLAIN_TYPES = frozenset({int, bool, str, type(None), torch.dtype})


class Plan(NamedTuple):
    """A call's tensors are numbered in the order of its arguments. The numbers here are those."""

    op: Op
    record: Record
    call_name: str
    device: int | None
    """The device of the tensors. It is None if they do not tell it."""
    template: Arguments
    """The arguments, with a `Slot` in place of each tensor."""
    operands: list[Blank | None]
    """The description of each tensor, or None for one on the host."""
    reads: list[tuple[int, Selector | None]]
    """The tensors on the device that the call reads, and what selects their elements."""
    writes: list[tuple[int, Selector | None]]
    moved: list[int]
    """The places in `reads` of the tensors whose elements are only moved."""
    read_by_host: int | None
    resized: list[tuple[int, tuple[int, ...]]]
    """The written tensors that must first get another shape."""
    results: Any
    """What the operator returns, with a `TensorMeta` in place of each tensor."""
    blanks: list[Blank | None]
    """The outputs to allocate. One that the operator leaves out is None."""
    returns_one_new_tensor: bool
    is_random: bool
    is_sum: bool
    kernels: Kernels


def plan_for(
    state: State, op: Op, args: tuple[Any, ...], named: Arguments, tensors: list[torch.Tensor]
) -> Plan | None:
    """Return the plan of a call, and put its tensors into `tensors`.

    There is none if the host must wait for the results, or if indices are still on the host.
    """
    key: list[Any] = [op, torch.get_default_dtype(), *named]
    _describe(args, key, tensors)
    if named:
        _describe(named.values(), key, tensors)
    signature = tuple(key)
    plan: Plan | None = state.plans.get(signature)
    if plan is None and (plan := _new_plan(state, op, bind(op, args, named))):
        if len(state.plans) >= _MAX_PLANS:
            state.plans.clear()
        state.plans[signature] = plan
    return plan


def _describe(values: Any, key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Add some arguments to the key of the cache.

    A number's type is part of it, because 1, 1.0 and True are equal but promote differently.
    """
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            key += kind, value
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key += (
                value.shape, value.stride(), value.dtype, value.get_device(), value.is_conj(),
                value.is_neg(), private.is_view(value),
            )  # fmt: skip
        elif kind is list or kind is tuple:
            key += kind, len(value)
            _describe(value, key, tensors)
        elif isinstance(value, private.Generator):
            key.append(private.Generator)
        else:  # The text of a zero has its sign.
            key += kind, repr(value) if kind is complex or value == 0 else value


def common_device(name: str, arguments: Arguments) -> int | None:
    """Return the device of a call's tensors. Scalars and lists of indices may be on the host."""
    tensors = collect(
        [value for key, value in arguments.items() if key != "indices" or type(value) is not list]
    )
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(devices) > 1 or any(device.type != "npu" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        if len(devices) == 1:
            found += " and an NPU"
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but found {found}"
        )
    return devices.pop().index if devices else getattr(arguments.get("device"), "index", None)


def misplaced_indices(arguments: Arguments, device: int | None) -> bool:
    """torch allows a list of indices to be on another device than the tensor that they index."""
    indices = arguments.get("indices")
    return type(indices) is list and any(each.get_device() != device for each in collect(indices))


def _new_plan(state: State, op: Op, given: Arguments) -> Plan | None:
    schema = schema_of(op)
    device = common_device(schema.name, given)
    if op.is_view:
        raise not_modelled(str(op))
    if must_block(op, given) or misplaced_indices(given, device):
        return None
    # Two arguments may be one tensor in this call, but not in the next with the same signature.
    views = set()
    numbers: dict[int, int] = {}

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        twin = private.metadata_twin(tensor)
        if private.is_view(tensor):
            views.add(id(twin))
        numbers[id(twin)] = len(numbers)
        return twin

    arguments = map_arguments(given, distinct)
    record = record_of(op, arguments)
    accesses = accesses_of(op, record, arguments)
    results, written = infer_outputs(op, record, arguments, accesses)
    made = new_results(op, results, TensorMeta)
    outputs = [each.spec for each in (*made, *written) if each]
    reads = [access for access in accesses.reads if not access.tensor.is_cpu]
    needed = record.host_reads(arguments) if record.host_reads else None
    template = map_arguments(arguments, lambda t: Slot(numbers[id(t)], t.is_conj(), t.is_neg()))
    if "generator" in template:
        template["generator"] = None
    return Plan(
        op, record, f"{schema.namespace}::{schema.name}", device, template,
        operands=[
            None if each.is_cpu else Blank.of(*TensorMeta.of(each))
            for each in collect(list(arguments.values()))
        ],
        reads=[(numbers[id(access.tensor)], access.select) for access in reads],
        writes=[(numbers[id(access.tensor)], access.select) for access in accesses.writes],
        moved=[at for at, access in enumerate(reads) if access.argument in record.moves],
        read_by_host=next((numbers[id(each)] for each in collect(needed) if not each.is_cpu), None),
        resized=[
            (numbers[id(access.tensor)], wanted.shape)
            for access, wanted in zip(accesses.writes, written, strict=True)
            if access.tensor.shape != wanted.shape
        ],
        results=results,
        blanks=[each and Blank.of(*each) for each in made],
        returns_one_new_tensor=schema.returns == [None] and type(results) is TensorMeta,
        is_random=torch.Tag.nondeterministic_seeded in op.tags and schema.name != "attention",
        is_sum=op in (private.aten.add.Tensor, private.aten.add_.Tensor),
        kernels=_kernels(state, op, record, arguments, accesses, views, outputs),
    )  # fmt: skip


def _kernels(
    state: State, op: Op, record: Record, arguments: Arguments, accesses: Accesses, views: set[int],
    outputs: list[Spec],
) -> Kernels:  # fmt: skip
    """Price the operator, and the copies and casts that torch_npu puts around it."""
    name = schema_of(op).name
    converts = schema_of(op).namespace == "aten" and name != "copy_"
    reads = [each.tensor for each in accesses.reads if not (each.tensor.is_cpu or each.select)]
    specs = {}
    before = []
    for tensor in reads:
        spec = TensorMeta.of(tensor).spec
        if converts and not (spec.layout.contiguous or record.reads_in_place(spec)):
            # On the chip every result is contiguous, whatever strides torch gives it.
            if id(tensor) in views or not vendor_kernels.order_in_memory(spec):
                before.append(vendor_kernels.made_contiguous(spec))
            spec = vendor_kernels.dense(spec)
        result = outputs[0].dtype if record.promotes and tensor.ndim else spec.dtype
        if spec.dtype is not result and not vendor_kernels.mixes_without_cast(
            name.removesuffix("_"), spec.dtype, result
        ):
            before.append(vendor_kernels.cast(spec, result))
            spec = Spec(spec.shape, result)
        specs[id(tensor)] = spec

    def described(tensor: torch.Tensor) -> Any:
        return tensor.item() if tensor.is_cpu else specs.get(id(tensor), TensorMeta.of(tensor).spec)

    values = map_arguments(arguments, described)
    values = {key: tuple(value) if type(value) is list else value for key, value in values.items()}
    engines = engines_of(state.runtime)
    own = price(engines, name, record, values, list(specs.values()), outputs)
    after = list(_copies_to_views(accesses, views)) if converts else []
    return Kernels(
        price_steps(engines, before) + own.before, own.main, own.after + price_steps(engines, after)
    )


def _copies_to_views(accesses: Accesses, views: set[int]) -> Iterator[vendor_kernels.Step]:
    for access in accesses.writes:
        if id(access.tensor) in views and not (access.select or access.tensor.is_contiguous()):
            yield vendor_kernels.written_to_view(TensorMeta.of(access.tensor).spec)
