"""One record for each ATen operator: its accesses, shapes, cost and values.

A record holds only what the operator's schema, meta kernel and CPU kernel do not tell. An operator
that has no record, such as `cumsum`, is served by those three alone, and its time is an estimate.
An in-place operator shares the record of its plain form.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .... import ops
from ....device.selection import Selector, along, each_element
from ....kernels.definitions.spec import Spec
from ..backend.private import Op, schema_of
from . import selections, vendor_kernels
from .vendor_kernels import Step

Arguments = dict[str, Any]
NativeCall = tuple[Any, ...]
"""An npuloop operator, followed by its arguments."""


def _none(*_: Any) -> tuple[str, ...]:
    return ()


@dataclass(frozen=True)
class Record:
    """The functions get the call's arguments by name. Defaults are not filled in."""

    # Accesses
    unread: Callable[[Arguments], tuple[str, ...]] = _none
    """The inputs that the call does not read."""
    overwrites: bool = False
    """Whether the in-place form does not read what it writes."""
    also_writes: Callable[[Arguments], tuple[str, ...]] = _none
    """The arguments that the call writes, although the schema does not say so."""
    selects: Mapping[str, Selector] = field(default_factory=dict)
    """The arguments of which only selected elements are touched."""
    scatters: Selector | None = None
    """Selects the only elements of `self` that the in-place form touches."""
    moves: tuple[str, ...] = ()
    """The inputs whose elements are only put somewhere else, so that they may be unwritten."""
    host_reads: Callable[[Arguments], torch.Tensor | None] | None = None
    """Gives a tensor that torch_npu reads on the host before it launches, which blocks."""

    # Values
    is_logical: bool = False
    """Whether it is an "and", an "or" or a "not", so that one element may decide a result alone."""

    # Shapes
    has_true_meta: bool = True
    """If not, the meta kernel describes another device's outputs, and the CPU's is run on zeros."""

    # Cost. These functions get a `Spec` for each tensor, and then that of the first output.
    native: Callable[[Arguments, Spec], NativeCall | None] | None = None
    """Gives the call of an npuloop operator that takes the same time, if there is one."""
    is_always_native: bool = False
    """Whether that call stands even if its first output has another size."""
    us: Callable[[Arguments], float] | None = None
    """Gives a duration that the program has stated."""
    multiplications: Callable[[Arguments, Spec], int] | None = None
    """Counts the work of the cube, for an estimate."""
    timed_as: str = "estimate"
    """The vendor's kernel that gives the time if no npuloop operator does."""
    steps: Callable[[Arguments, list[Spec]], list[Step]] | None = None
    """Gets all the outputs, and gives the kernels that torch_npu runs for the call."""
    promotes: bool = False
    """Whether each input is first cast to the type of the result."""
    reads_in_place: Callable[[Spec], bool] = lambda spec: False
    """Whether the kernel takes an input that is not contiguous without a copy."""


_PLAIN = Record()


OWN_RECORDS: dict[Op, Record] = {}
"""Those of the operators that npuloop defines. Like torch's registry, it serves the process."""


def record_of(op: Op, arguments: Arguments) -> Record:
    schema = schema_of(op)
    if schema.namespace != "aten":
        return OWN_RECORDS.get(op, _PLAIN)
    record = _RECORDS.get(schema.name.removesuffix("_"), _PLAIN)
    if record.moves and (arguments.get("accumulate") or arguments.get("reduce")):
        return replace(record, overwrites=False, moves=())
    if arguments.get("include_self") is False:
        return replace(record, overwrites=True)
    return record


def _elementwise(operator: Any, **fields: Any) -> Record:
    def native(a: Arguments, out: Spec) -> NativeCall:
        return operator, *(a[name] for name in ("condition", "self", "other") if name in a)

    return Record(native=native, **fields)


def _reduction(operator: Any) -> Record:
    return Record(native=lambda a, out: (operator, a["self"], a.get("dim") or None))


def _unless_beta(a: Arguments) -> tuple[str, ...]:
    """A beta of 0 leaves out the addend."""
    return ("self",) if isinstance(a.get("beta"), int | float) and not a["beta"] else ()


def _running_statistics(a: Arguments) -> tuple[str, ...]:
    return ("running_mean", "running_var") if a.get("training", True) else ()


def _mask_of_put(a: Arguments) -> torch.Tensor | None:
    """A mask is turned into indices. With one value, it is that value which is read instead."""
    masks = [i for i in a["indices"] if i is not None and i.dtype in (torch.bool, torch.uint8)]
    is_fill = a["values"].numel() == 1 and len(masks) == 1 and not a.get("accumulate")
    return a["values"] if is_fill else next(iter(masks), None)


def _copy(a: Arguments, out: Spec) -> NativeCall | None:
    if not isinstance(source := a["src"], Spec):
        return ops.fill, out
    return (ops.copy, source) if source.dtype is out.dtype else (ops.cast, source, out.dtype)


def _product(native: Callable[[Arguments, Spec], NativeCall], **fields: Any) -> Record:
    return Record(native=native, reads_in_place=vendor_kernels.is_matrix, **fields)


def _timed_as(kernel: str, names: str) -> dict[str, Record]:
    return dict.fromkeys(names.split(), Record(timed_as=kernel))


_ARITHMETIC = "add", "div", "maximum", "minimum", "mul", "sub"
_FUNCTIONS = (
    "abs",
    "cos",
    "exp",
    "log",
    "mish",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "tanh",
)
FOREACH = tuple(
    f"_foreach_{name}"
    for name in (
        *_ARITHMETIC, "abs", "addcdiv", "addcmul", "exp", "lerp", "neg", "norm", "pow",
        "reciprocal", "sigmoid", "sqrt", "zero",
    )
)  # fmt: skip
"""The operators on lists of tensors that are one kernel."""
_POOLS = "max_pool2d_with_indices", "avg_pool2d"
_LOGICAL = (
    "all", "any", "bitwise_and", "bitwise_not", "bitwise_or", "logical_and", "logical_not",
    "logical_or",
)  # fmt: skip
_DISTRIBUTIONS = (
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "random", "uniform",
)  # fmt: skip
_REARRANGEMENTS = (
    "flip", "roll", "tril", "triu", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle",
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
)  # fmt: skip
_INDEX_PUT = Record(
    overwrites=True,
    scatters=selections.advanced,
    moves=("self", "values"),
    host_reads=_mask_of_put,
)
_EMBEDDING_BAG = Record(selects={"weight": along("indices", 0)}, has_true_meta=False)

_RECORDS: dict[str, Record] = {
    # Element by element
    **{name: _elementwise(getattr(ops, name), promotes=True) for name in _ARITHMETIC},
    **{name: _elementwise(getattr(ops, name)) for name in _FUNCTIONS},
    **_timed_as("elementwise", "addcdiv addcmul lerp neg native_dropout_backward"),
    **_timed_as("elementwise", "threshold_backward leaky_relu_backward"),
    **_timed_as("elementwise", "sigmoid_backward tanh_backward"),
    **_timed_as("activation_grad", "gelu_backward silu_backward mish_backward"),
    "native_dropout": Record(steps=vendor_kernels.dropout),
    "eq": _elementwise(ops.equal),
    "ne": _elementwise(ops.not_equal),
    "lt": _elementwise(ops.less),
    "le": _elementwise(ops.less_equal),
    "gt": _elementwise(ops.greater),
    "ge": _elementwise(ops.greater_equal),
    "where": _elementwise(ops.where, moves=("self", "other")),
    "gelu": Record(native=lambda a, out: (ops.gelu, a["self"], a.get("approximate", "none"))),
    "rrelu_with_noise": Record(unread=lambda a: ("noise",)),
    **{name: Record(is_logical=True) for name in _LOGICAL},
    # Filling
    "fill": Record(overwrites=True, native=lambda a, out: (ops.fill, out)),
    "zero": Record(overwrites=True, native=lambda a, out: (ops.fill, out)),
    **{name: Record(overwrites=True) for name in _DISTRIBUTIONS},
    "normal": Record(overwrites=True, host_reads=lambda a: a.get("std")),
    # Moving
    "copy": Record(overwrites=True, moves=("src",), native=_copy),
    "cat": Record(
        moves=("tensors",),
        native=lambda a, out: (
            (ops.concat, tuple(each for each in a["tensors"] if each.size), a.get("dim", 0))
            if out.size
            else None
        ),
    ),
    **{name: Record(moves=("self", "input")) for name in _REARRANGEMENTS},
    # Gathering
    "index": Record(selects={"self": selections.advanced}, moves=("self",), timed_as="slice"),
    "index_select": Record(
        selects={"self": along("index")},
        moves=("self",),
        native=lambda a, out: (ops.gather, a["self"], a["index"], a["dim"]),
    ),
    "gather": Record(
        selects={"self": each_element("index")},
        moves=("self",),
        native=lambda a, out: (ops.gather_elements, a["self"], a["index"], a["dim"]),
    ),
    "take": Record(selects={"self": selections.flat}, moves=("self",)),
    "masked_select": Record(selects={"self": selections.masked}, moves=("self",)),
    "embedding": Record(
        selects={"weight": along("indices", 0)},
        moves=("weight",),
        native=lambda a, out: (ops.gather, a["weight"], a["indices"], 0),
    ),
    "embedding_dense_backward": Record(steps=vendor_kernels.embedding_backward),
    "_embedding_bag": _EMBEDDING_BAG,
    "_embedding_bag_forward_only": _EMBEDDING_BAG,
    # Scattering
    "index_put": _INDEX_PUT,
    "_index_put_impl": _INDEX_PUT,
    "index_copy": Record(overwrites=True, scatters=along("index"), moves=("self", "source")),
    "index_fill": Record(
        overwrites=True,
        scatters=along("index"),
        moves=("self", "value"),
        host_reads=lambda a: a["value"],
    ),
    "index_add": Record(scatters=along("index")),
    "index_reduce": Record(scatters=along("index")),
    "scatter": Record(
        overwrites=True, scatters=each_element("index"), moves=("self", "src", "value")
    ),
    "scatter_add": Record(scatters=each_element("index")),
    "scatter_reduce": Record(scatters=each_element("index")),
    "put": Record(overwrites=True, scatters=selections.flat, moves=("self", "source")),
    "masked_fill": Record(overwrites=True, scatters=selections.masked, moves=("self", "value")),
    "masked_scatter": Record(overwrites=True, scatters=selections.masked, moves=("self", "source")),
    "embedding_renorm": Record(scatters=along("indices", 0)),
    # Reducing
    "sum": _reduction(ops.reduce_sum),
    "mean": _reduction(ops.reduce_mean),
    "amax": _reduction(ops.reduce_max),
    "argmax": Record(native=lambda a, out: (ops.argmax, a["self"], a.get("dim"))),
    "histc": Record(host_reads=lambda a: a["self"] if a.get("min", 0) == a.get("max", 0) else None),
    "_cummax_helper": Record(overwrites=True),
    "_cummin_helper": Record(overwrites=True),
    # Multiplying
    "mm": _product(lambda a, out: (ops.matmul, a["self"], a["mat2"])),
    "bmm": _product(lambda a, out: (ops.batch_matmul, a["self"], a["mat2"])),
    "addmm": _product(
        lambda a, out: (ops.matmul, a["mat1"], a["mat2"], a["self"]), unread=_unless_beta
    ),
    "baddbmm": _product(
        lambda a, out: (ops.batch_matmul, a["batch1"], a["batch2"], a["self"]), unread=_unless_beta
    ),
    **{name: Record(unread=_unless_beta) for name in ("addbmm", "addmv", "addr")},
    "convolution": Record(steps=vendor_kernels.convolution),
    "convolution_backward": Record(steps=vendor_kernels.convolution_backward),
    **{
        name + end: Record(steps=vendor_kernels.pool)
        for name in _POOLS
        for end in ("", "_backward")
    },
    "_adaptive_avg_pool2d": Record(steps=vendor_kernels.adaptive_pool),
    "_adaptive_avg_pool2d_backward": Record(steps=vendor_kernels.adaptive_pool),
    "attention": Record(
        native=lambda a, out: (
            (
                ops.attention,
                a["query"],
                a["key"],
                a["value"],
                a.get("is_causal", False),
                None,
                "BNSD",
            )
        ),
        multiplications=lambda a, out: 2 * a["query"].size * a["key"].shape[-2],
    ),
    "attention_backward": Record(steps=vendor_kernels.attention_backward),
    # Normalizing
    "_softmax": Record(native=lambda a, out: (ops.softmax, a["self"], a["dim"])),
    "_log_softmax": Record(native=lambda a, out: (ops.softmax, a["self"], a["dim"])),
    **_timed_as("softmax_grad", "_softmax_backward_data _log_softmax_backward_data"),
    **_timed_as("norm_grad", "native_layer_norm_backward"),
    "native_layer_norm": Record(
        has_true_meta=False,
        native=lambda a, out: (ops.layer_norm, a["input"], a["weight"], a["bias"]),
    ),
    "native_group_norm": Record(has_true_meta=False),
    "native_batch_norm": Record(also_writes=_running_statistics, has_true_meta=False),
    "_native_batch_norm_legit": Record(has_true_meta=False),
    "_native_batch_norm_legit_no_training": Record(has_true_meta=False),
    "_batch_norm_with_update": Record(has_true_meta=False),
    "_batch_norm_no_update": Record(has_true_meta=False),
    "batch_norm_update_stats": Record(also_writes=_running_statistics),
    # Optimizing
    **{name: Record(timed_as="foreach", overwrites=name.endswith("zero")) for name in FOREACH},
    **_timed_as("optimizer", "_fused_adam _fused_adamw"),
    "_fused_sgd": Record(
        unread=lambda a: ("momentum_buffer_list",) if a["is_first_step"] else (),
        host_reads=lambda a: a.get("found_inf"),
        timed_as="foreach",
    ),
}
