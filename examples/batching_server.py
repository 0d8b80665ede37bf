"""A batching HTTP server under uvicorn, on loopback, with clients that hang up in mid-request.

Needs `pip install uvicorn`. The simulation follows the wall clock, so clients see its latency.
"""

import asyncio
import json
import socket

import numpy as np
import uvicorn

import npuloop as npu
from npuloop import ops

WIDTH, MOST_IN_A_BATCH, MODEL_US = 4, 8, 50_000


class Batcher:
    """Only this task touches the staging memory, so a request that is cancelled cannot."""

    def __init__(self) -> None:
        self.requests = asyncio.Queue[tuple[list[float], asyncio.Future[list[float]]]]()
        self.running = asyncio.Event()
        self.batches = self.abandoned = 0

    async def run(self) -> None:
        dev = npu.get_device()
        stream = dev.stream("model")
        staging = npu.pinned_empty((MOST_IN_A_BATCH, WIDTH), np.float32)
        x = dev.empty(staging.shape, np.float32)
        while True:
            batch = [await self.requests.get()]
            while len(batch) < MOST_IN_A_BATCH and not self.requests.empty():
                batch.append(self.requests.get_nowait())
            rows = len(batch)
            staging.numpy()[:rows] = [row for row, _ in batch]
            stream.memcpy(x[:rows], staging[:rows])
            stream.task("model", MODEL_US, reads=[x[:rows]])
            self.running.set()
            results = await stream.download(ops.mul(x[:rows], 2, stream=stream))
            self.batches += 1
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result.tolist())

    async def __call__(self, scope, receive, send) -> None:
        request = await receive()
        answer = asyncio.get_running_loop().create_future()
        self.requests.put_nowait((json.loads(request["body"]), answer))
        hung_up = asyncio.ensure_future(receive())
        await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        hung_up.cancel()
        if answer.cancel():
            self.abandoned += 1
            return
        body = json.dumps(answer.result()).encode()
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


async def client(port: int, number: int, hang_up_at: asyncio.Event | None) -> bool:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps([number] * WIDTH)
    head = f"POST / HTTP/1.1\r\nHost: npu\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    try:
        if hang_up_at:
            await hang_up_at.wait()
            return False
        reply = await reader.read()
        return json.loads(reply.partition(b"\r\n\r\n")[2]) == [2 * number] * WIDTH
    finally:
        writer.close()


async def main() -> None:
    sim, batcher = npu.Simulation(), Batcher()
    server = uvicorn.Server(uvicorn.Config(batcher, lifespan="off", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        async with sim.paced(), asyncio.TaskGroup() as group:
            batching = group.create_task(batcher.run())
            group.create_task(server.serve([listener]))
            right = await asyncio.gather(
                *(client(port, n, batcher.running if n % 4 == 0 else None) for n in range(24))
            )
            server.should_exit = True
            batching.cancel()
    print(f"{sum(right)} right answers in {batcher.batches} batches", end="; ")
    print(f"{batcher.abandoned} clients hung up; {len(sim.findings)} findings")


if __name__ == "__main__":
    asyncio.run(main())
