"""One tensor parallel rank of the model: its share of the weights, and of the paged cache."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import npuloop as npu
from npuloop import ops

from ....device.dtypes import Array
from ..transformer import Config


@dataclass(frozen=True)
class Limits:
    """How many sequences decode together, and the size of the cache."""

    batch: int
    blocks: int
    block_size: int


class Inputs:
    """The tensors that describe some tokens, and that hold their attention."""

    def __init__(self, shard: "Shard", tokens: int, sequences: int) -> None:
        config, dev = shard.config, shard.stream.device
        self.per_token = dev.empty((3, tokens), np.int32, "per_token")
        """The id, the position and the slot of each token."""
        entries = config.context // shard.limits.block_size
        self.block_table = dev.empty((sequences, entries), np.int32, "block_table")
        self.qkv = dev.empty((tokens, 3, *shard.cache.shape[-2:]), config.dtype, "qkv")
        self.attended = dev.empty(self.qkv[:, 0].shape, config.dtype, "attended")


class Shard:
    """Each rank has some of the heads, and some of the MLP's columns."""

    def __init__(
        self, config: Config, weights: dict[str, Array], limits: Limits, group: npu.Group, rank: int
    ) -> None:
        dev, ranks = group.devices[rank], len(group.devices)
        self.config, self.limits, self._group = config, limits, group
        self.stream, self._offloads = dev.stream("compute"), dev.stream("offload")
        self._weights = {}
        for name, whole in weights.items():
            if parts := {"qkv": 3, "up": 2}.get(name):  # Split the columns of each part.
                share = whole.reshape(*whole.shape[:2], parts, ranks, -1)[..., rank, :]
                self._weights[name] = dev.tensor(share, name).reshape(*whole.shape[:2], -1)
            else:
                is_split = name in ("mix", "down")
                self._weights[name] = dev.tensor(
                    np.split(whole, ranks, 1)[rank] if is_split else whole, name
                )
        head = config.heads // ranks, config.width // config.heads
        shape = config.layers, 2, limits.blocks, limits.block_size, *head
        self.cache = dev.empty(shape, config.dtype, "cache")
        self.stream.fill(self.cache, 0)  # An offload also copies the unused end of a block.
        self._batch = Inputs(self, limits.batch, limits.batch)
        self._attentions: list[Any] = []
        """Each layer's attention in the graph, as a task group that can be updated."""
        with self.stream.capture() as self._graph:
            self._next_tokens = self._forward(self._batch, [1], None, slice(None))

    def prefill(self, per_token: npu.Tensor, block_table: npu.Tensor) -> npu.Tensor:
        """Queue one prompt, operator by operator. Return the tensor of its first new token."""
        length = per_token.shape[1]
        inputs = Inputs(self, length, 1)
        self._upload(inputs, per_token, block_table)
        return self._forward(inputs, [length], [length], slice(-1, None))

    def decode(
        self, per_token: npu.Tensor, block_table: npu.Tensor, lengths: list[int]
    ) -> npu.Tensor:
        """Queue one step of the whole batch. Only the lengths cannot come from the device."""
        self._upload(self._batch, per_token, block_table)
        for layer, attention in enumerate(self._attentions):
            with self.stream.update(attention):
                self._attend(layer, self._batch, lengths, None)
        self.stream.replay(self._graph)
        return self._next_tokens

    def offload(self, blocks: Sequence[int]) -> npu.Event:
        """Copy some blocks to the host on the side stream. Return the event of its end."""
        self._offloads.wait(self.stream)
        saved = npu.pinned_empty((len(blocks), *self.cache[:, :, 0].shape), self.cache.dtype)
        for at, block in enumerate(blocks):
            self._offloads.memcpy(saved[at], self.cache[:, :, block])
        return self._offloads.record()

    def _upload(self, inputs: Inputs, per_token: npu.Tensor, block_table: npu.Tensor) -> None:
        self.stream.memcpy(inputs.per_token, per_token)
        self.stream.memcpy(inputs.block_table, block_table)

    def _forward(
        self, inputs: Inputs, lengths: list[int], query_lengths: list[int] | None, sampled: slice
    ) -> npu.Tensor:
        s, w, qkv = self.stream, self._weights, inputs.qkv
        ids, positions, slots = (inputs.per_token[row] for row in range(3))
        x = ops.embedding(w["embedding"], ids, stream=s)
        angles = ops.gather(w["angles"], positions, dim=1, stream=s)[:, :, None, None]
        normed = ops.rms_norm(x, w["norms"][0], stream=s)
        for layer in range(self.config.layers):
            ops.matmul(normed, w["qkv"][layer], out=qkv.reshape(ids.size, -1), stream=s)
            ops.rotary_embedding(qkv[:, :2], angles[0], angles[1], out=qkv[:, :2], stream=s)
            caches = self.cache[layer, 0], self.cache[layer, 1]
            ops.write_paged_cache(qkv[:, 1], qkv[:, 2], *caches, slots, stream=s)
            with s.task_group() if inputs is self._batch else contextlib.nullcontext() as group:
                self._attend(layer, inputs, lengths, query_lengths)
            self._attentions += [group] if group else []
            mixed = ops.matmul(inputs.attended.reshape(ids.size, -1), w["mix"][layer], stream=s)
            self._group.all_reduce(mixed, stream=s)
            normed, x = ops.add_rms_norm(mixed, x, w["norms"][2 * layer + 1], stream=s)
            gated = ops.swiglu(ops.matmul(normed, w["up"][layer], stream=s), stream=s)
            down = ops.matmul(gated, w["down"][layer], stream=s)
            self._group.all_reduce(down, stream=s)
            normed, x = ops.add_rms_norm(down, x, w["norms"][2 * layer + 2], stream=s)
        return ops.argmax(ops.matmul(normed[sampled], w["head"], stream=s), -1, stream=s)

    def _attend(
        self, layer: int, inputs: Inputs, lengths: list[int], query_lengths: list[int] | None
    ) -> None:
        ops.paged_attention(
            inputs.qkv[:, 0], self.cache[layer, 0], self.cache[layer, 1], inputs.block_table,
            lengths, query_lengths, out=inputs.attended, stream=self.stream,
        )  # fmt: skip
