"""Each kind of parallelism gives the losses of one CPU. The arguments name the kinds to run."""

import os
import sys

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank, size = dist.get_rank(), dist.get_world_size()
STEPS = 3


def new_model(device):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(4)]
    return nn.Sequential(*blocks).to(device)


def batch(step, device):
    data = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
    return data if device == "cpu" else data.pin_memory().to(device, non_blocking=True)


def train(model, device="npu", shard=0, shards=1):
    """Return the loss of the whole batch, to which each rank adds a different part."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5, foreach=False), []
    for step in range(STEPS):
        loss = (model(batch(step, device).chunk(shards)[shard]) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if shards > 1:
        dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses.cpu()


def data_parallel(model):
    return train(model, shard=rank, shards=size)


def ddp():
    return data_parallel(DistributedDataParallel(new_model("npu"), bucket_cap_mb=0.002))


def ddp_unused():
    return data_parallel(DistributedDataParallel(new_model("npu"), find_unused_parameters=True))


def ddp_static():
    options = {"static_graph": True, "gradient_as_bucket_view": True}
    return data_parallel(DistributedDataParallel(new_model("npu"), **options))


def ddp_hook():
    model = DistributedDataParallel(new_model("npu"), bucket_cap_mb=0.002)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return data_parallel(model)


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Linear])
    return data_parallel(FullyShardedDataParallel(new_model("npu"), auto_wrap_policy=policy))


def sharded(model, mesh=None):
    from torch.distributed.fsdp import fully_shard

    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2():
    return data_parallel(sharded(new_model("npu")))


def fsdp2_without_a_wait():
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group

    copy_out = group.foreach_all_gather_copy_out
    group.foreach_all_gather_copy_out = lambda result, *rest: copy_out(
        result._replace(all_gather_event=None), *rest
    )
    return fsdp2()


def split(model, mesh):
    from torch.distributed.tensor import parallel

    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return model


def tensor_parallel():
    return train(split(new_model("npu"), init_device_mesh("npu", (size,))))


def mesh_2d():
    mesh = init_device_mesh("npu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(new_model("npu"), mesh["tp"]), mesh["dp"])
    return train(model, shard=rank // 2, shards=size // 2)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    layers = 4 // size
    model = new_model("npu")[rank * layers : (rank + 1) * layers]
    stage = PipelineStage(model, rank, size, torch.device("npu", torch.npu.current_device()))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), torch.zeros(STEPS, device="npu")
    for step in range(STEPS):
        inputs, parts = [batch(step, "npu")] if rank == 0 else [], []
        schedule.step(*inputs, target=torch.ones(8, 16, device="npu"), losses=parts)
        optimizer.step()
        optimizer.zero_grad()
        if parts:
            losses[step] = torch.stack(parts).detach().mean()
    dist.broadcast(losses, size - 1)
    return losses.cpu()


expected = train(new_model("cpu"), "cpu")
for name in sys.argv[1:]:
    torch.testing.assert_close(globals()[name](), expected, atol=1e-5, rtol=1e-4)
    if rank == 0:
        print(name, "agrees")
dist.destroy_process_group()
