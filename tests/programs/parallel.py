"""Trains with the parallelism that its argument names. Nothing is seeded."""

import os
import random
import sys

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

kind, steps = sys.argv[1], int(os.environ.get("STEPS", 3))
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 16))
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
elif kind == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
elif kind == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(
        model, init_device_mesh("cpu", (size,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(steps):
    batch = torch.randn(4, 16) * random.random() + numpy.random.rand() + numpy.random.default_rng().random()
    if kind == "pipeline" and rank > 0:
        dist.recv(batch, rank - 1)
    output = model(batch)
    if kind == "pipeline" and rank < size - 1:
        dist.send(output.detach(), rank + 1)
    loss = output.square().mean()
    loss.backward()  # @backward
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    weight = next(model.parameters())
    shard = list(getattr(weight, "_local_tensor", weight).shape)
    os.write(1, f"rank {rank} step {step} loss {loss.item().hex()} shard {shard}\n".encode())
dist.barrier()
dist.destroy_process_group()
