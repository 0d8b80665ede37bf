"""A DDP job that hangs, because one rank has a batch more than the other.

npuloop run --nproc 2 examples/uneven_batches.py
npuloop run --nproc 2 examples/uneven_batches.py -- --fixed
"""

import os
import sys

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
torch.manual_seed(0)
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).npu())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = torch.randn(7, 32, 64)[rank::size]

with model.join(enable="--fixed" in sys.argv):
    for batch in batches:
        loss = model(batch.npu()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"rank {rank}: {len(batches)} batches, and a last loss of {loss.item():.2f}")
dist.destroy_process_group()
