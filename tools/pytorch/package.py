"""The `torch_npu` package. Importing this makes "npu" a device of torch, for good."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from ...device.errors import expect
from ...scheduler.check.findings import allow
from . import copies, npu, pinned, private, recurrent
from .launch import launch
from .memory import new_storage, ours
from .streams import Stream, index_of
from .unmodelled import missing_from

aten = torch.ops.aten


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """One kernel where the CPU has one. Otherwise it decomposes, and so does its time."""
    tensors = query, key, value
    whole = all(t.ndim == 4 and t.numel() and t.stride(-1) == 1 for t in tensors) and not dropout_p
    agree = whole and key.shape == value.shape and query.shape[::3] == key.shape[::3]
    plain_mask = attn_mask is None or (
        attn_mask.ndim in (2, 4) and not attn_mask.requires_grad and not is_causal
    )
    if not (agree and plain_mask and (enable_gqa or query.shape[1] == key.shape[1])):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten.scaled_dot_product_attention.default.decompose(
            *tensors, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(
            ~attn_mask, -torch.inf
        )
    return private.fused_attention(*tensors, 0.0, is_causal, attn_mask=attn_mask, scale=scale)


def _pad_circular(*args: Any) -> Any:
    """torch copies the corners before it has written them, and then again."""
    with allow("uninitialized"):
        return private.PAD_CIRCULAR.decompose(*args)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    expect(stream, Stream, "record_stream")
    ours(tensor).record_stream(stream._own)


def _to_npu(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **named: Any
) -> Any:
    return tensor.to(torch.device("npu", index_of(device)), non_blocking=non_blocking, **named)


private.install(
    npu,
    launch,
    {
        aten.empty.memory_format: copies.empty,
        aten.empty_strided.default: copies.empty_strided,
        aten.resize_.default: copies.resize,
        private.TO: copies.to_copy,
        private.COPY: copies.copy,
        **{op: functools.partial(private.as_on_cpu, op) for op in private.DESCRIPTIONS},
        **{
            op: functools.partial(launch, op)
            for op in (aten.convolution.default, aten.convolution_backward.default)
        },
    },
)
private.allocate_storages_with(
    lambda device, size: new_storage(index_of(device), (size,), torch.uint8)
)
# Otherwise moving a module would replace its parameters, and part them from ties and optimizers.
private.override_composite(private.CAN_TAKE_DATA, lambda *both: all(map(_is_dense, both)))
private.override_composite(private.LSTM_CELL, recurrent.lstm_cell)
private.override_composite(private.GRU_CELL, recurrent.gru_cell)
private.override_composite(private.PAD_CIRCULAR, _pad_circular)
private.override_composite(aten.scaled_dot_product_attention.default, _attention)
setattr(torch.Tensor, "npu", _to_npu)  # noqa: B010 (torch's own ignores the current device)


def fill(module: ModuleType) -> None:
    names = vars(npu) if module.__name__.startswith("torch_npu.npu") else {}
    vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
    vars(module)["__getattr__"] = missing_from(module.__name__)
    if module.__name__ == "torch_npu":
        vars(module).update(npu=npu, __version__=torch.__version__, _autoload=tuple)


@contextlib.contextmanager
def active() -> Iterator[None]:
    """What would change torch for other tests in the process holds only during a run."""
    methods: dict[str, Any] = {
        "pin_memory": pinned.pin_memory,
        "is_pinned": pinned.is_pinned,
        "record_stream": _record_stream,
    }
    start = threading.Thread.start

    def start_in_this_run(thread: threading.Thread) -> None:
        """A torch program cannot call `sim.attach`."""
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)  # type: ignore[method-assign]
        start(thread)

    with (
        mock.patch.multiple(torch.Tensor, **methods),
        mock.patch.object(threading.Thread, "start", start_in_this_run),
        pinned.PinningFactories(),
    ):
        yield
