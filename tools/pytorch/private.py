"""Every use of torch's private interfaces. They were tried on the versions that the extra pins."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import backend_registration

from ...device.errors import NpuError
from .unmodelled import Unmodelled

SUPPORTED = ("2.13",)
aten = torch.ops.aten
Op: TypeAlias = torch._ops.OpOverload
_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_RENAMED = {
    "_local_scalar_dense": "item",
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
}
_libraries: list[torch.library.Library] = []
"""A registration lasts as long as its library."""


class Argument(NamedTuple):
    name: str
    is_written: bool
    is_out: bool
    is_tensor: bool


class Schema(NamedTuple):
    name: str
    arguments: list[Argument]
    returns: list[int | None]
    """For each result, which argument it is, if it is one."""


@functools.cache
def schema_of(op: Op) -> Schema:
    schema = op._schema
    sets = [each.alias_info and each.alias_info.before_set for each in schema.arguments]
    return Schema(
        _RENAMED.get(name := schema.name.partition("::")[2], name),
        [
            Argument(
                a.name,
                bool(a.alias_info and a.alias_info.is_write),
                a.is_out,
                str(a.type) == "Tensor",
            )
            for a in schema.arguments
        ],
        [sets.index(r.alias_info.before_set) if r.alias_info else None for r in schema.returns],
    )


def install(
    module: ModuleType, launch: Callable[..., Any], special: dict[Op, Callable[..., Any]]
) -> None:
    """Make "npu" a device. What has a CPU kernel is one task, even if it could be decomposed."""
    if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
        raise NpuError(
            f"the torch front end needs torch {' or '.join(SUPPORTED)}, found {torch.__version__}"
        )
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    _libraries.append(rest := torch.library.Library("_", "IMPL"))
    rest.fallback(launch, "PrivateUse1")
    rest.fallback(Unmodelled('torch.autocast("npu")'), "AutocastPrivateUse1")
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for op, function in special.items():
        library.impl(op, function, "PrivateUse1")
    for flag in ("Conjugate", "Negative"):  # whose fallbacks would make a copy to do a copy
        library.impl(COPY, torch.library.fallthrough_kernel, flag)
    taken = {op.name() for op in special}
    for name in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
        composite = has("CompositeExplicitAutograd") or has(
            "CompositeExplicitAutogradNonFunctional"
        )
        if name.startswith("aten::") and name not in taken and composite:
            library.impl(name, functools.partial(_by_name, launch, name), "PrivateUse1")
    # Backward would otherwise run on a thread of torch's own, which knows no simulation.
    autograd: Any = torch.autograd
    single = torch.autograd.set_multithreading_enabled(False)
    torch.autograd.set_multithreading_enabled(True)
    autograd._engine_run_backward = single(autograd._engine_run_backward)


def allocate_storages_with(allocate: Callable[[Any, int], Any]) -> None:
    """Copying and loading ask for bare storages, and torch would call an allocator that is null."""

    def new(kind: type, *args: Any, **named: Any) -> Any:
        if named.get("device") is not None and torch.device(named["device"]).type == "npu":
            return allocate(named["device"], *args or [0])
        return _C.StorageBase.__new__(kind, *args, **named)

    torch.UntypedStorage.__new__ = new


def override_composite(op: Op, function: Callable[..., Any]) -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _libraries[-1].impl(op, function, key)


def _by_name(launch: Callable[..., Any], name: str, /, *args: Any, **named: Any) -> Any:
    return launch(_op(name), *args, **named)


@functools.cache
def _op(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def as_on_cpu(op: Op, /, *args: Any, **named: Any) -> Any:
    """For kernels that only rearrange a tensor's description, and so suit any device."""
    return op.redispatch(_CPU, *args, **named)


def device_storage(device: int, address: int, nbytes: int) -> Any:
    """Its pointer is a simulated address, which nothing follows."""
    return _C._construct_storage_from_data_pointer(address, torch.device("npu", device), nbytes)


def over(storage: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    if not storage.device.index:
        return point(_C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)
    # torch makes empty tensors only on device 0, but a wrapper can be anywhere, and so its alias.
    wrapper = torch.Tensor._make_wrapper_subclass(
        _Wrapper, (0,), dtype=dtype, device=storage.device
    )
    with apart():
        return point(aten.alias(wrapper), storage, 0, shape, strides)


def point(
    tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any
) -> torch.Tensor:
    as_on_cpu(aten.set_.source_Storage_storage_offset, tensor, storage, offset, shape, strides)
    return tensor


class _Wrapper(torch.Tensor):
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **named: Any) -> Any:
        return NotImplemented


def as_subclass(kind: type, tensor: torch.Tensor) -> Any:
    with below_subclasses():
        return torch.Tensor._make_subclass(kind, tensor)


below_subclasses = _C._DisableTorchDispatch
no_torch_function = _C._disabled_torch_function_impl


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A task runs in the middle of whichever call advances the clock, so it sheds its modes."""
    with (
        _C.DisableTorchFunction(),
        below_subclasses(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def without_flags(src: torch.Tensor, dst: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A view may only be flagged as conjugated or negated, which its bytes do not show."""
    if dst.is_neg():
        src, dst = torch._neg_view(src), torch._neg_view(dst)
    if dst.is_conj():
        src, dst = src.conj(), dst.conj()
    if src.is_neg():
        src = -torch._neg_view(src)
    return src.conj().conj_physical() if src.is_conj() else src, dst


def fused_attention(*args: Any, **named: Any) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu(*args, **named)[0]


ITEM, COPY, TO = aten._local_scalar_dense.default, aten._copy_from.default, aten._to_copy.default
LSTM_CELL, GRU_CELL = aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default
CAN_TAKE_DATA = aten._has_compatible_shallow_copy_type.default
PAD_CIRCULAR = aten._pad_circular.default
DESCRIPTIONS = (
    aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default,
    aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default,
    aten.set_.source_Tensor, aten.set_.source_Storage_storage_offset, aten.set_.source_Storage,
)  # fmt: skip
