"""Capture `(a + 1.1 * b) * b` together with its uploads, and replay it with new inputs."""

import numpy as np

import npuloop as npu
from npuloop import ops

SIZE = 4096


async def main() -> None:
    dev = npu.get_device()
    stream = dev.stream("graph")
    host_a, host_b = (npu.pinned_empty(SIZE, np.float32, name) for name in ("host_a", "host_b"))
    a, b = (dev.empty(SIZE, np.float32, name) for name in "ab")

    with stream.capture() as graph:
        stream.memcpy(a, host_a)
        stream.memcpy(b, host_b)
        result = ops.mul(ops.add(a, b, alpha=1.1, stream=stream), b, stream=stream)

    random = np.random.default_rng(0)
    for replay in range(4):
        new_a, new_b = random.standard_normal((2, SIZE), np.float32)
        host_a.numpy()[:], host_b.numpy()[:] = new_a, new_b
        stream.replay(graph)
        answer = await stream.download(result)  # after which the inputs are free to change
        np.testing.assert_allclose(answer, (new_a + 1.1 * new_b) * new_b, rtol=1e-5, atol=1e-6)
        print(f"replay {replay} matches numpy")


if __name__ == "__main__":
    npu.run(main, strict=True)
