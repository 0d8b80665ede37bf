"""Continuous batching: a request joins the batch when there is room, and leaves when it is done."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import numpy as np

import npuloop as npu

from ....device.units import ceil_div
from .shard import Shard


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    final_length: int
    blocks: list[int] = field(default_factory=list)
    answers: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    has_client: bool = True


class Engine:
    """One event loop drives all the ranks. `frees_early` plants a bug."""

    def __init__(self, shards: Sequence[Shard], frees_early: bool) -> None:
        self._shards = shards
        self._limits = shards[0].limits
        self._frees_early = frees_early
        self._waiting = deque[Request]()
        self._running: list[Request] = []
        self._has_news = asyncio.Event()
        self._free_blocks = asyncio.LifoQueue[int]()
        self._free(range(self._limits.blocks))

    async def generate(self, prompt: Sequence[int], count: int) -> AsyncIterator[int]:
        """Yield `count` tokens. A client that is cancelled gives up its place."""
        self._waiting.append(request := Request(list(prompt), len(prompt) + count))
        self._has_news.set()
        try:
            for _ in range(count):
                yield await request.answers.get()
        finally:
            request.has_client = False

    async def run(self) -> None:
        """Serve until cancelled."""
        async with asyncio.TaskGroup() as offloads:
            while True:
                self._has_news.clear()
                if request := self._admit():
                    await self._prefill(request)
                elif self._running:
                    await self._decode()
                else:
                    await self._has_news.wait()
                for request in list(self._running):
                    if len(request.tokens) == request.final_length:
                        offloads.create_task(self._offload(request.blocks))
                    elif request.has_client:
                        continue
                    else:
                        self._free(request.blocks)
                    self._running.remove(request)

    def _admit(self) -> Request | None:
        """A request gets all its blocks at once, so none is ever pre-empted."""
        while self._waiting and not self._waiting[0].has_client:
            self._waiting.popleft()
        if not self._waiting or len(self._running) == self._limits.batch:
            return None
        needed = ceil_div(self._waiting[0].final_length - 1, self._limits.block_size)
        if needed > self._free_blocks.qsize():
            return None
        self._running.append(request := self._waiting.popleft())
        request.blocks = [self._free_blocks.get_nowait() for _ in range(needed)]
        return request

    async def _prefill(self, request: Request) -> None:
        with npu.annotate("prefill"):
            length = len(request.tokens)
            inputs = self._describe([(request, at) for at in range(length)], length, [request], 1)
            await self._answer([request], [shard.prefill(*inputs) for shard in self._shards])

    async def _decode(self) -> None:
        with npu.annotate("decode"):
            batch, size = self._running, self._limits.batch
            inputs = self._describe(
                [(each, len(each.tokens) - 1) for each in batch], size, batch, size
            )
            lengths = [len(each.tokens) for each in batch]
            await self._answer(batch, [shard.decode(*inputs, lengths) for shard in self._shards])

    def _describe(
        self, tokens: list[tuple[Request, int]], columns: int, batch: list[Request], rows: int
    ) -> tuple[npu.Tensor, npu.Tensor]:
        """Return the inputs of a step in pinned memory. Padding has the slot -1."""
        size = self._limits.block_size
        per_token = np.tile(np.array([[0], [0], [-1]], np.int32), columns)
        for column, (request, at) in enumerate(tokens):
            slot = request.blocks[at // size] * size + at % size
            per_token[:, column] = request.tokens[at], at, slot
        block_table = np.zeros((rows, self._shards[0].config.context // size), np.int32)
        for row, request in enumerate(batch):
            block_table[row, : len(request.blocks)] = request.blocks
        return npu.pinned(per_token), npu.pinned(block_table)

    async def _answer(self, batch: list[Request], next_tokens: list[npu.Tensor]) -> None:
        """All the ranks have the same tokens, so the first one's are read."""
        with npu.allow("unknown-value"):  # No request here ends because of its tokens.
            tokens = await self._shards[0].stream.download(next_tokens[0])
        for request, token in zip(batch, tokens.tolist(), strict=False):
            request.tokens.append(token)
            request.answers.put_nowait(token)

    async def _offload(self, blocks: list[int]) -> None:
        """Save a finished request's cache on the host, as a prefix cache would."""
        ends = [shard.offload(blocks) for shard in self._shards]
        for end in [] if self._frees_early else ends:
            await end
        self._free(blocks)

    def _free(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._free_blocks.put_nowait(block)
        self._has_news.set()
