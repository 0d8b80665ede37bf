"""Every use of torch's private interfaces, tested on the versions in `versions.py`."""

import contextlib
import ctypes
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import _device, _pytree, backend_registration

from ....device.errors import NpuError
from ....scheduler.trace.model import Site
from .versions import SUPPORTED, is_supported

aten = torch.ops.aten
Op: TypeAlias = torch._ops.OpOverload
Generator: TypeAlias = torch._C.Generator
Stream: TypeAlias = torch._C.Stream
Event: TypeAlias = torch._C.Event
DeviceContext = _device.DeviceContext
_C: Any = torch._C
DEVICE_TYPE = int(_C._autograd.DeviceType.PrivateUse1)
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
# Shorter names for traces and findings.
_DISPLAY_NAMES = {
    "_local_scalar_dense": "item",
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
}
pytree = _pytree
_ENGINE_ARGUMENTS = "grad_tensors", "keep_graph", "create_graph", "inputs"
_libraries: list[torch.library.Library] = []
"""Kept alive here, because torch drops a registration together with its library."""


class Argument(NamedTuple):
    """One parameter of an ATen operator."""

    name: str
    is_written: bool
    is_out: bool
    is_tensor: bool


class Schema(NamedTuple):
    """The parts of an ATen operator's schema that the front end needs."""

    namespace: str
    name: str
    arguments: list[Argument]
    returns: list[int | None]
    """For each result, the position of the argument that it aliases, or None if it is new."""
    defaults: dict[str, Any]
    keywords: list[str]
    """The arguments that can be given only by name."""
    text: str
    """The arguments and the results, as torch writes them."""


@functools.cache
def schema_of(op: Op) -> Schema:
    schema = op._schema
    namespace, _, name = schema.name.partition("::")
    arguments = [
        Argument(
            each.name,
            is_written=bool(each.alias_info and each.alias_info.is_write),
            is_out=each.is_out,
            is_tensor=str(each.type) == "Tensor",
        )
        for each in schema.arguments
    ]
    alias_sets = [each.alias_info and each.alias_info.before_set for each in schema.arguments]
    returns = [
        alias_sets.index(each.alias_info.before_set) if each.alias_info else None
        for each in schema.returns
    ]
    defaults = {
        each.name: each.default_value for each in schema.arguments if each.has_default_value()
    }
    # torch writes the short form `Tensor!` in a way that it cannot read back.
    text = re.sub(r"\(\$\d+! -> \)", "!", str(schema)[str(schema).index("(") :])
    keywords = [each.name for each in schema.arguments if each.kwarg_only]
    shown = _DISPLAY_NAMES.get(name, name)
    return Schema(namespace, shown, arguments, returns, defaults, keywords, text)


def returns_only_tensors(op: Op) -> bool:
    return all("Tensor" in str(each.type) for each in op._schema.returns)


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def find_operator(name: str) -> Op | None:
    """Return the operator with a name such as "aten::add.Tensor", if there is one."""
    namespace, _, rest = name.strip().partition("::")
    unqualified, _, overload = rest.partition(".")
    try:
        _C._dispatch_find_schema_or_throw(f"{namespace}::{unqualified}", overload)
    except RuntimeError:
        return None
    return getattr(getattr(getattr(torch.ops, namespace), unqualified), overload or "default")


def register_backend(
    module: ModuleType, launch: Callable[..., Any], kernels: dict[Op, Callable[..., Any]]
) -> None:
    """Make "npu" a device, with `module` as `torch.npu`.

    The operators in `kernels` have functions of their own, and the rest go to `launch`. An operator
    that has a CPU kernel is launched as one task, even if torch could decompose it.
    """
    if not is_supported(torch.__version__):
        raise NpuError(f"the torch front end needs torch {SUPPORTED}, found {torch.__version__}")
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")

    fallbacks = torch.library.Library("_", "IMPL")
    _libraries.append(fallbacks)
    fallbacks.fallback(launch, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op, function in kernels.items():
        library.impl(op, function, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # their fallbacks would make a copy in order to copy
        library.impl(COPY_FROM, torch.library.fallthrough_kernel, key)
    registered = {op.name() for op in kernels}
    for name in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and name not in registered and _is_explicit_composite(name):
            library.impl(name, functools.partial(_launch_by_name, launch, name), "PrivateUse1")


def _is_explicit_composite(name: str) -> bool:
    """Whether torch has a generic kernel for an operator, which it would prefer to our fallback."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return any(has_kernel(name, key) for key in keys)


def enclose_backward(scope: Callable[..., contextlib.AbstractContextManager[None]]) -> None:
    """Run each backward pass on its caller's thread, under `scope(outputs, gradients, inputs)`.

    It would otherwise run on one of torch's own threads, which knows no simulation.
    """
    autograd: Any = torch.autograd
    run_engine = autograd._engine_run_backward

    def run(outputs: Any, *args: Any, **named: Any) -> Any:
        given = dict(zip(_ENGINE_ARGUMENTS, args, strict=False)) | named
        with (
            torch.autograd.set_multithreading_enabled(False),
            scope(outputs, given["grad_tensors"], given.get("inputs") or ()),
        ):
            return run_engine(outputs, *args, **named)

    autograd._engine_run_backward = run


def is_in_torch(site: Site, *package: str) -> bool:
    """Return whether a line belongs to one of torch's packages."""
    return site.file.startswith(os.path.join(*torch.__path__, *package, ""))


def node_number(node: Any) -> int | None:
    """Return the place of an autograd node among its thread's. `AccumulateGrad` has none."""
    number: int = node._sequence_nr()
    return None if number == 2**64 - 1 else number


next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
running_node = _C._current_autograd_node


def is_plain_npu_tensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has device memory of its own, as a wrapper subclass has not."""
    is_wrapper = _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
    return tensor.device.type == "npu" and _C._has_storage(tensor) and not is_wrapper


def register_autocast(op: Op, function: Callable[..., Any]) -> None:
    """Have autocast call `function` in place of `op`, with autocast turned off meanwhile."""
    keys = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)

    def kernel(*args: Any, **named: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(keys):
            return function(*args, **named)

    _libraries[-1].impl(op, kernel, "AutocastPrivateUse1")


@contextlib.contextmanager
def pinning_for_cpp(pin_like: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Within this scope, torch's C++ code can allocate pinned tensors. It slows the CPU's own."""
    op = aten.empty_strided.default
    original, library = torch.library.get_kernel(op, "CPU"), torch.library.Library("aten", "IMPL")

    def empty_strided(keys: Any, *args: Any, pin_memory: bool = False, **named: Any) -> Any:
        pageable = original.call_boxed(keys, *args, **named)
        return pin_like(pageable) if pin_memory else pageable

    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        library.impl(op, empty_strided, "CPU", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def serve_storages(allocate: Callable[[Any, int], Any], methods: dict[str, Any]) -> None:
    """Have `allocate(device, nbytes)` make bare NPU storages, and replace some of their methods."""

    def new(kind: type, *args: Any, **named: Any) -> Any:
        if named.get("device") is None or torch.device(named["device"]).type != "npu":
            return _C.StorageBase.__new__(kind, *args, **named)
        on_host = _C.StorageBase.__new__(kind, *args) if args and type(args[0]) is not int else None
        if on_host is None:
            return allocate(named["device"], *args or [0])
        return allocate(named["device"], len(on_host)).copy_(on_host)

    torch.UntypedStorage.__new__ = new
    for name, method in methods.items():
        replace_for_npu(torch.UntypedStorage, name, method)


def replace_for_npu(owner: type, name: str, method: Callable[..., Any]) -> None:
    """Replace a method of tensors or of storages, for those that are on an NPU."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def choose(self: Any, *args: Any, **named: Any) -> Any:
        return (method if self.device.type == "npu" else original)(self, *args, **named)

    setattr(owner, name, choose)


def legacy_storage_class(name: str, dtype: torch.dtype) -> type:
    """Make a class such as `torch.npu.FloatStorage`. Its module's name gives its device."""
    body = {"__module__": "torch.npu", "dtype": dtype, "_dtype": dtype}
    return type(name, (torch.storage._LegacyStorage,), body)


def override_composite(op: Op, function: Callable[..., Any]) -> None:
    """Replace `op` for NPU tensors, above autograd too. Call `register_backend` first."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _libraries[-1].impl(op, function, key)


def _launch_by_name(launch: Callable[..., Any], name: str, /, *args: Any, **named: Any) -> Any:
    return launch(op_named(name), *args, **named)


@functools.cache
def op_named(name: str) -> Any:
    """Return an ATen operator, given a name such as "sum.dim_IntList"."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def redispatch_to_cpu(op: Op, /, *args: Any, **named: Any) -> Any:
    """Run the CPU's kernel on NPU tensors. The kernel must touch only their metadata."""
    return op._handle.redispatch_boxed(_CPU, *args, **named)


def device_storage(device: int, address: int, nbytes: int) -> Any:
    """Make a storage whose pointer is a simulated address, which nothing ever dereferences."""
    return _C._construct_storage_from_data_pointer(address, _npu(device), nbytes)


@functools.cache
def _npu(index: int) -> torch.device:
    return torch.device("npu", index)


def repoint_storage(storage: Any, address: int, nbytes: int) -> None:
    """Give an NPU storage another address and size, which all its tensors then see."""
    if hasattr(storage, "_swap_data_ptr_"):
        for size in (0, nbytes):  # One side of a swap must be empty.
            storage._swap_data_ptr_(device_storage(storage.device.index, address, size))
        return
    for word, value in zip(_storage_words(), (address, nbytes), strict=True):
        ctypes.c_int64.from_address(storage._cdata + 8 * word).value = value


@functools.cache
def _storage_words() -> tuple[int, int]:
    """Older versions cannot swap. Find the words of a C++ storage's address and size."""
    address, nbytes = 0x1234_5678_9A00, 0x7654_3210
    probe = device_storage(0, address, nbytes)
    words = list((ctypes.c_int64 * 8).from_address(probe._cdata))
    return words.index(address), words.index(nbytes)


def address_of(generator: Any) -> int:
    """Return the address of the C++ object behind a generator."""
    return generator._cdata


def tensor_on_storage(storage: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    """Make a plain tensor that starts at the beginning of an NPU storage."""
    if not storage.device.index:
        return set_storage(_C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)
    # torch makes empty tensors only on device 0. A wrapper subclass can be on any device, and its
    # alias is a plain tensor on the same one.
    wrapper = torch.Tensor._make_wrapper_subclass(
        _Wrapper, (0,), dtype=dtype, device=storage.device
    )
    with no_dispatch():
        return set_storage(aten.alias(wrapper), storage, 0, shape, strides)


def set_storage(
    tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any
) -> torch.Tensor:
    """Make `tensor` a view of `storage`, and return it."""
    _SET._handle.redispatch_boxed(_CPU, tensor, storage, offset, shape, strides)
    return tensor


class _Wrapper(torch.Tensor):
    """A subclass that exists only so that `tensor_on_storage` can choose a device."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **named: Any) -> Any:
        return NotImplemented


def as_subclass(kind: type, tensor: torch.Tensor) -> Any:
    """Return a tensor of the subclass `kind` on the same memory."""
    with no_subclass_dispatch():
        return torch.Tensor._make_subclass(kind, tensor)


no_function_modes = _C.DisableTorchFunction
"""A scope in which `__torch_function__` is not called, for modes or for subclasses."""
with_function_modes = _C._EnableTorchFunction
"""A scope that undoes `no_function_modes`."""
no_subclass_dispatch = _C._DisableTorchDispatch
"""A scope in which `__torch_dispatch__` is not called."""
no_torch_function = _C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that wants none."""


@contextlib.contextmanager
def no_dispatch() -> Iterator[None]:
    """Turn off torch's modes, subclasses, autocast and autograd, so that kernels run directly.

    A task runs in the middle of whichever call advances the clock, and must not inherit its modes.
    """
    with (
        _C.DisableTorchFunction(),
        no_subclass_dispatch(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def resolve_conj_and_neg(src: torch.Tensor, dst: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the two ends of an equivalent copy, with no conjugate or negative flag on either.

    torch may only flag a view as conjugated or negated, and the view's bytes do not show that.
    """
    if dst.is_neg():
        src, dst = torch._neg_view(src), torch._neg_view(dst)
    if dst.is_conj():
        src, dst = src.conj(), dst.conj()
    if src.is_neg():
        src = -torch._neg_view(src)
    if src.is_conj():
        src = src.conj().conj_physical()
    return src, dst


def with_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    """Flag a new tensor as a conjugate or a negative view of its bytes."""
    _C._set_conj(tensor, is_conj)
    _C._set_neg(tensor, is_neg)
    return tensor


is_view: Callable[[torch.Tensor], bool] = torch.Tensor._is_view


def metadata_twin(tensor: torch.Tensor) -> torch.Tensor:
    """Return another object for the same tensor."""
    with no_dispatch():
        return aten.alias(tensor)


def call_generic_kernel(op: Op, /, *args: Any, **named: Any) -> Any:
    """Run the kernel that torch has for any device, which calls other operators."""
    return op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **named)


def has_meta(op: Op) -> bool:
    """`custom_op` gives each operator a meta kernel, which raises if the program has given none."""
    custom = torch._library.custom_ops._maybe_get_opdef(op)
    return custom is None or custom._abstract_fn is not None


@contextlib.contextmanager
def function_mode(mode: Any) -> Iterator[None]:
    """Make a `TorchFunctionMode` active in the calling thread, unless it is so already.

    Other modes may begin or end inside the scope, and outlast it.
    """
    modes = torch.overrides._get_current_function_mode_stack
    if mode in modes():
        yield
        return
    _C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        popped = [_C._pop_torch_function_stack() for _ in modes()]
        for other in reversed(popped):
            if other is not mode:
                _C._push_on_torch_function_stack(other)


def default_device(function: Any) -> torch.device | None:
    """Return the device that `torch.set_default_device` gives a call, if it is a factory's."""
    if not (_C._len_torch_function_stack() and function in _device._device_constructors()):
        return None
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def fused_attention(*args: Any, **named: Any) -> Any:
    """Call the operator of the CPU's fused attention, and return only its main output."""
    return aten._scaled_dot_product_flash_attention_for_cpu(*args, **named)[0]


_SET = aten.set_.source_Storage_storage_offset
ITEM = aten._local_scalar_dense.default
COPY_FROM = aten._copy_from.default
TO_COPY = aten._to_copy.default
LSTM_CELL = aten._thnn_fused_lstm_cell.default
GRU_CELL = aten._thnn_fused_gru_cell.default
HAS_COMPATIBLE_SHALLOW_COPY_TYPE = aten._has_compatible_shallow_copy_type.default
METADATA_OPS = (
    aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default,
    aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default,
    aten.set_.source_Tensor, aten.set_.source_Storage,
)  # fmt: skip
"""The operators whose CPU kernels touch only a tensor's metadata, and so suit any device."""
