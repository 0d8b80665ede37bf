"""Does a 7B Llama fit under FSDP2, and how much of its communication is exposed?

    npuloop run --no-values --nproc 8 examples/fsdp_llama.py -o job.npt
    npuloop run --no-values --nproc 1024 --ranks 0 examples/fsdp_llama.py

Only the report at the end knows of npuloop. An argument gives another number of layers.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

import npuloop as npu

LAYERS = int(sys.argv[1]) if sys.argv[1:] else 32
WIDTH, HEADS, HIDDEN, VOCABULARY, TOKENS = 4096, 32, 11008, 32000, 2048
STEPS = 2  # The first also makes the state of the optimizer.


def rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * angles[0] + torch.cat([-second, first], -1) * angles[1]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        heads = scaled_dot_product_attention(
            rotate(q, angles), rotate(k, angles), v, is_causal=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(silu(gate) * up)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x))


torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
with torch.device("meta"):
    model = Llama()
for module in (*model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="npu")
with torch.no_grad():
    for parameter in model.parameters():
        parameter.to_local().normal_(std=0.02)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
tokens = torch.randint(VOCABULARY, (1, TOKENS), device="npu")
angles = torch.ones(2, TOKENS, WIDTH // HEADS, device="npu")

sim = npu.current()
for _ in range(STEPS):
    start_ns = sim.now_ns
    cross_entropy(model(tokens, angles).flatten(0, 1).float(), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.npu.synchronize()

if dist.get_rank() == 0:
    trace = sim.trace
    collectives = trace.select(kind="collective")
    exposed_ns = collectives.busy_ns * (1 - collectives.overlap(trace.select(kind="kernel")))
    print(
        f"{dist.get_world_size()} ranks: {torch.npu.max_memory_reserved() / 2**30:.1f} GiB at the "
        f"peak. A step takes {(sim.now_ns - start_ns) / 1e6:.0f} simulated ms, of which "
        f"{exposed_ns / STEPS / 1e6:.0f} are exposed communication.",
        *trace.notes,
    )
dist.destroy_process_group()
