"""A model in half precision ends in NaN. Its dumps name the operator where that began."""

import tempfile
from pathlib import Path

import numpy as np

import npuloop as npu
from npuloop import ops

LAYERS, WIDTH, PLANTED = 8, 64, 4


def forward(dtype, folder):
    random = np.random.default_rng(0)
    with npu.Simulation(dump=folder):
        dev = npu.get_device()
        x = dev.tensor(random.normal(size=(16, WIDTH)).astype(dtype))
        for layer in range(LAYERS):
            weight = random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
            weight *= 30_000 if layer == PLANTED else 1  # which the norm would undo
            hidden = ops.matmul(x, dev.tensor(weight.astype(dtype)))
            x = ops.rms_norm(ops.gelu(hidden))
        dev.synchronize()
        return x.numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        single, half = Path(scratch, "single"), Path(scratch, "half")
        for dtype, folder in ((np.float32, single), (np.float16, half)):
            print(f"{dtype.__name__}: {np.isnan(forward(dtype, folder)).sum()} NaNs in the result")
        print(npu.compare_dumps(half))  # as `npuloop dump compare HALF` does
        print(npu.compare_dumps(single, half))
