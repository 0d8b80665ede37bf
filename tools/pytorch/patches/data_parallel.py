"""The copies between devices behind `torch.nn.DataParallel`, which torch has only for CUDA."""

from collections.abc import Sequence
from typing import Any

import torch

from ....scheduler.stdlib.patching import Patch, replacing
from ..backend.private import Stream
from ..npu import streams

Tensors = Sequence[torch.Tensor]


def _device(index: int | None) -> torch.device:
    return torch.device("cpu") if index == -1 else torch.device("npu", index)


def _broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> Tensors:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_out(tensor: torch.Tensor, out: Tensors) -> Tensors:
    return _copy_each([tensor] * len(out), out)


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> Any:
    return [[tensor.detach().to(_device(index)) for tensor in tensors] for index in devices]


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int,
    on_streams: Sequence[Stream | None] | None,
) -> Tensors:  # fmt: skip
    chunks = (
        tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    )
    copies = []
    for chunk, index, stream in zip(
        chunks, devices, on_streams or [None] * len(devices), strict=False
    ):
        with streams.stream(stream):
            copies.append(chunk.to(_device(index)))
    return copies


def _scatter_out(tensor: torch.Tensor, out: Tensors, dim: int, on_streams: Any) -> Tensors:
    return _copy_each(tensor.split([each.size(dim) for each in out], dim), out)


def _gather(tensors: Tensors, dim: int, destination: int | None) -> torch.Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Tensors, out: torch.Tensor, dim: int) -> torch.Tensor:
    _copy_each(tensors, out.split([each.size(dim) for each in tensors], dim))
    return out


def _copy_each(sources: Tensors, targets: Tensors) -> Tensors:
    for source, target in zip(sources, targets, strict=True):
        if source.shape != target.shape:
            raise RuntimeError(f"expected an output of shape {source.shape}, found {target.shape}")
        target.copy_(source)
    return targets


def patches() -> list[Patch]:
    functions = (
        _broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather,
        _gather_out,
    )  # fmt: skip
    return [(torch._C, function.__name__, replacing(function)) for function in functions]
